"""The files behind the `dump_dir` option."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fxpasses import viz
from fxpasses.compiler.report import GraphRecord, Report
from fxpasses.errors import OptionError


def dump(record: GraphRecord, directory: str | os.PathLike[str], more: Mapping[str, str] | None = None) -> Path:
    """Writes one graph's plan, diagram and generated source into a new folder under `directory`, and returns it.

    `more` has the text of further files, by their paths in that folder.
    """
    try:
        folder = _new_folder(Path(directory), record.kind)
        files = {"plan.json": record.plan.to_json(), "plan.txt": f"{record.plan}\n\n{Report((record,))}\n"}
        files |= {f"partitions/{file_name(name)}.txt": code.listing for name, code in record.code.items()}
        files |= {f"kernels/{file_name(kernel.name)}.py": kernel.source for kernel in Report((record,)).kernels}
        for name, text in (files | dict(more or {})).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        try:
            viz.render(record, folder / "diagram.svg")
            viz.render(record, folder / "diagram.html")
        except viz.DiagramError:  # no Graphviz, or too large a layout: neither is a reason to fail a compile
            viz.render(record, folder / "diagram.dot")
    except OSError as error:
        raise OptionError(
            f"Cannot write to dump_dir {os.fspath(directory)!r}: {error.strerror}. Name a folder that you can write to."
        ) from error
    return folder


def _new_folder(parent: Path, kind: str) -> Path:
    """mkdir is atomic, so processes that share `parent`, such as the ranks of one job, never share a folder."""
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(len(list(parent.glob("graph_*"))))
    while True:
        folder = parent / f"graph_{next(numbers):03}_{file_name(kind)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)
