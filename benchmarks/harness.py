"""What the benchmarks share: their command line, their tables, and a few measurements."""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from benchmarks.workers import CORES, Failure

DEVICE = "cuda"
WRONG = 3e-2  # a relative error that rounding to bfloat16 does not explain
SLACK = 2  # in a deep model it may: there, the error against float32 can be this many times eager's own
Row = dict[str, Any]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument("--patience", type=float, default=240, help="seconds that one compile may take")
    return parser


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=CORES, help="compiles at a time (default: one a core)")


def names_from(known: Collection[Any]) -> Callable[[str], list[Any]]:
    """An argparse type for a comma-separated list of some of `known`."""

    def parse(text: str) -> list[Any]:
        names, items = text.split(","), {str(item): item for item in known}
        if unknown := [name for name in names if name not in items]:
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)}; choose from {', '.join(items)}")
        return [items[name] for name in names]

    return parse


class Results:
    """A run's rows, saved as they come so that a run cut short still leaves its figures."""

    def __init__(self, path: Path | None) -> None:
        if not torch.cuda.is_available():
            raise SystemExit("This benchmark needs a CUDA device, and none is available.")
        self.path = path
        self.rows: list[Row] = []
        self.exit_status = 0
        self.machine = {"card": torch.cuda.get_device_name(), "torch": version("torch"), "triton": version("triton")}
        print("{card}, torch {torch}, triton {triton}".format(**self.machine), flush=True)

    def add(self, labels: Row, figures: Row | Failure) -> Row:
        if isinstance(figures, Failure):
            print(f"FAILED {' '.join(map(str, labels.values()))}: {figures.summary}", flush=True)
            if not self.exit_status:  # one trace is a lead; dozens would bury the table
                print(figures.trace[-1500:], flush=True)
            self.exit_status = 1
            figures = {"failed": figures.summary, "trace": figures.trace}
        self.rows.append(labels | figures)
        if self.path:
            self.path.write_text(json.dumps(self.machine | {"rows": self.rows}, indent=1))
        return self.rows[-1]


class Table:
    """Prints its header at once and each line when it comes. A column is a title and a format for its cells."""

    def __init__(self, label: str, columns: Sequence[tuple[str, str]], label_width: int = 18) -> None:
        self.columns, self.label_width = columns, label_width
        print()
        self._print(label, [title for title, _ in columns])

    def line(self, label: str, *cells: Any) -> None:
        texts = ["-" if cell is None else format(cell, spec) for cell, (_, spec) in zip(cells, self.columns)]
        self._print(label, texts)

    def _print(self, label: str, texts: list[str]) -> None:
        padded = [text.rjust(max(len(title), 7)) for text, (title, _) in zip(texts, self.columns)]
        print(label.ljust(self.label_width), *padded, sep="  ", flush=True)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def fault(row: Row) -> str | None:
    """Why an entrant's row does not count, if it does not."""
    if "failed" in row:
        return f"crashed: {row['failed']}"
    error = row["error"]
    if error is None or error < WRONG:
        return None
    if not math.isfinite(error):
        return "the result, or eager's, holds a NaN or an infinity"
    if "float32_error" not in row:
        return f"{error:.1e} from eager, with no run in float32: {row.get('float32_failed', 'none was made')}"
    if row["float32_error"] < min(SLACK * row["eager_error"], 1):  # a result of zeros has an error of 1
        return None
    return f"{error:.1e} from eager; {row['float32_error']:.1e} from float32, and eager {row['eager_error']:.1e}"


def reserved_mib() -> float:
    """The GPU memory that this process cannot give back."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def settle_blas_workspaces() -> None:
    """cuBLAS keeps one for each thread. Made later, it could lie in a freed tensor's block and hold on to it."""
    square = torch.ones(16, 16, dtype=torch.float16, device=DEVICE, requires_grad=True)
    with torch.enable_grad():
        torch.addmm(square[0], square, square).sum().backward()


def _in_turns(timer: Callable[..., Any]) -> Callable[..., Any]:
    def locked(*args: Any, **kwargs: Any) -> Any:
        with FileLock(os.environ["TUNING_LOCK"], is_singleton=True):  # re-entrant: what is timed may tune itself
            return timer(*args, **kwargs)

    return locked


@functools.cache
def serialize_our_tuning() -> None:
    from fxpasses.devices.cuda import CudaBackend

    CudaBackend.seconds = _in_turns(CudaBackend.seconds)


@functools.cache
def serialize_inductor_tuning() -> None:
    """Keeps autotuners in different workers from timing kernels at the same moment."""
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmarker.benchmark_gpu = _in_turns(benchmarker.benchmark_gpu)
