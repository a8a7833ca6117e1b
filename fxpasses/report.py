"""`explain` and its report, and the files behind the `dump_dir` option."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxpasses import viz
from fxpasses.compat.probing import private_apis_for
from fxpasses.errors import FxpassesError, OptionError
from fxpasses.record import GraphRecord, KernelInfo, ProductInfo
from fxpasses.viz.graphs import distinct_kernels, read_graphs
from fxpasses.viz.summary import as_text, headline, summarize

if TYPE_CHECKING:
    from fxpasses.partition.plan import Plan

JSON_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What one call of a model compiled. Print it, or draw it with `fxpasses.render`."""

    graphs: tuple[GraphRecord, ...]  # in the order of compilation: a backward graph follows its forward graph

    @property
    def plans(self) -> list[Plan]:
        return [graph.plan for graph in self.graphs]

    @property
    def kernels(self) -> list[KernelInfo]:
        """Each distinct generated kernel, once."""
        return distinct_kernels(read_graphs(self))

    @property
    def library_calls(self) -> list[str]:
        """The op of each call that is left to ATen inside a partition, as "aten::mm.default", in run order."""
        return [step.name for graph in read_graphs(self) for step in graph.steps if step.kernel is None]

    @property
    def products(self) -> list[ProductInfo]:
        """How each matrix product is computed."""
        return [product for graph in self.graphs for code in graph.code.values() for product in code.products]

    @property
    def seconds(self) -> dict[str, float]:
        """Compile time by phase, summed over the graphs."""
        totals: dict[str, float] = {}
        for graph in self.graphs:
            for phase, seconds in graph.seconds.items():
                totals[phase] = totals.get(phase, 0.0) + seconds
        return totals

    def to_json(self) -> str:
        """What `print` shows, with no list cut short, and every plan."""
        plans = [plan.to_dict() for plan in self.plans]
        data = {"version": JSON_VERSION, **summarize(read_graphs(self)), "seconds": self.seconds, "plans": plans}
        return json.dumps(data, indent=1)

    def __str__(self) -> str:
        blocks = [as_text(summarize(read_graphs(self)))]
        if self.seconds:
            blocks.append("seconds: " + ", ".join(f"{phase} {time:.2f}" for phase, time in self.seconds.items()))
        if any(graph.code and not graph.runs_kernels for graph in self.graphs):
            blocks.append("note: ATen ran the partitions. The kernels and copies are those that a GPU would run.")
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return f"<Report: {headline(summarize(read_graphs(self)))}>"

    def _repr_html_(self) -> str:
        return viz.notebook(self)


def explain(
    model: Callable[..., Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
) -> Callable[..., Report]:
    """Returns a function that compiles `model` for its arguments, calls it once, and returns a `Report`.

    The keywords are `torch.compile`'s. Each call compiles afresh, and leaves other compiled functions as they were.
    """
    if not callable(model):
        remedy = " Pass its .module()." if hasattr(model, "graph_signature") else ""
        raise TypeError(f"explain takes a module or a function, but got a {type(model).__name__}.{remedy}")

    def run(*args: Any, **kwargs: Any) -> Report:
        import torch

        from fxpasses.backend import make_backend
        from fxpasses.codegen.errors import LookupTableError
        from fxpasses.compat.dynamo_backends import BackendCompilerFailed, uncompiled
        from fxpasses.compat.dynamo_cache import leaving_no_trace

        records: list[GraphRecord] = []
        backend = make_backend(records.append)
        original = uncompiled(model)
        settings = None if options is None else dict(options)
        with private_apis_for("`explain`"), leaving_no_trace(backend):
            compiled = torch.compile(
                original, backend=backend, options=settings, mode=mode, dynamic=dynamic, fullgraph=fullgraph
            )
            try:
                compiled(*args, **kwargs)
            except BackendCompilerFailed as error:
                if isinstance(error.inner_exception, FxpassesError | LookupTableError):  # bad input: say just that
                    raise error.inner_exception from None
                raise
        return Report(tuple(records))

    return run


def dump(record: GraphRecord, directory: str | os.PathLike[str]) -> Path:
    """Writes one graph's plan, diagram and generated source into a new folder under `directory`, and returns it."""
    try:
        folder = _new_folder(Path(directory), record.kind)
        files = {"plan.json": record.plan.to_json(), "plan.txt": f"{record.plan}\n\n{Report((record,))}\n"}
        files |= {f"partitions/{_file_name(name)}.txt": code.listing for name, code in record.code.items()}
        files |= {f"kernels/{_file_name(kernel.name)}.py": kernel.source for kernel in Report((record,)).kernels}
        for name, text in files.items():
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
        folder = parent / f"graph_{next(numbers):03}_{_file_name(kind)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)
