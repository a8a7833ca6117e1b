"""A program's code for one device: a case for each kind of sizes, which is started when a call first needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import increment_version

from fxpasses.executable.formulas import Formula, Symbols
from fxpasses.executable.interface import Result, all_hold
from fxpasses.runtime.runner import Runner
from fxpasses.runtime.tensors import view_of

if TYPE_CHECKING:
    from torch import fx

    from fxpasses.compiler.report import GraphRecord
    from fxpasses.standalone.archive import Parts

Run = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Case:
    """One trace. Positions count the dimensions, the operands and the weights, in that order."""

    guards: tuple[Formula, ...]  # the sizes that it serves
    written: tuple[int, ...]
    results: tuple[Result, ...]
    tokens: int  # ops with effects pass this many empty tensors along, ahead of the inputs and of the outputs
    runner: Callable[[], Runner]

    @property
    def viewed(self) -> set[int]:
        return {result[0] for result in self.results if not isinstance(result, int) and result[1]}

    def at(self, sizes: Symbols) -> Run:
        """A function from the inputs to the leaves of the result."""
        runner, written, tokens = self.runner(), self.written, self.tokens
        results = [it if isinstance(it, int) else (it[0], it[1] and it[1].at(sizes)) for it in self.results]
        is_plain = not tokens and all(isinstance(it, int) for it in results)

        def run(inputs: list[Any]) -> Sequence[Any]:
            if written:  # autograd must learn of writes that kernels make behind its back
                increment_version([inputs[i] for i in written])
            if is_plain:
                return runner(inputs)
            outputs = runner([*[torch.empty(0)] * tokens, *inputs])[tokens:]
            return [
                outputs[it] if isinstance(it, int) else view_of(inputs[it[0]], 0, it[1]) if it[1] else inputs[it[0]]
                for it in results
            ]

        return run if written or not is_plain else runner


class Build:
    device: torch.device
    is_absent = False  # its card is not in this machine
    compiles_nothing = False  # so it must not be given a pointer that would need another variant of a kernel

    def __init__(self) -> None:
        self.cases: list[Case] = []  # the first is the example's
        self.lock = threading.RLock()

    def case_for(self, sizes: Symbols) -> Case:
        with self.lock:
            found = next((case for case in self.cases if all_hold(case.guards, sizes)), None)
            return found or self.add_case(sizes)

    def add_case(self, sizes: Symbols) -> Case:
        raise NotImplementedError

    def graph(self) -> fx.GraphModule:
        """The program itself, for a call that must run eagerly. It takes the operands and the weights."""
        raise NotImplementedError

    def record(self) -> GraphRecord:
        """Of the first case."""
        raise NotImplementedError

    def store(self, parts: Parts) -> dict[str, Any]:
        """Adds its parts to a file, and gives its entry in the manifest."""
        raise NotImplementedError
