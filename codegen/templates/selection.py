"""Settles on one choice for each product: from the lookup table, else by timing, else by the heuristics."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.node import Rewriter
from fxpasses.codegen.ir.program import ExpandedStep, Kernel, LoweredStep, Product, Program, View, depths, predecessors
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import Indirect, Load
from fxpasses.codegen.templates.choices import Built, Choice, generate_choices
from fxpasses.codegen.templates.heuristics import Heuristics
from fxpasses.codegen.templates.problem import Problem
from fxpasses.codegen.templates.table import Entry, LookupTable
from fxpasses.errors import CompileError, LookupTableError, TemplateError
from fxpasses.executable.kernels import Source
from fxpasses.executable.plans import Decision
from fxpasses.executable.target import Target

log = logging.getLogger("fxpasses.templates")

# Takes a title and programs that should all compute what the first does. Gives each one's time, or infinity.
Timer = Callable[[str, Sequence[Program[ExpandedStep]]], Sequence[float]]


@dataclass
class Selector:
    target: Target
    templates: Sequence[str] | None = None
    table: LookupTable | None = None
    timer: Timer | None = None
    heuristics: Heuristics | None = None
    tuned: dict[str, Entry] = field(default_factory=dict)  # so that repeated layers are timed once
    refused: dict[Tiling, str] = field(default_factory=dict)
    pinned: set[Tiling] = field(default_factory=set)  # those that the table asked for
    overruled: dict[str, str] = field(default_factory=dict)  # the keys of its entries that gave way, and why

    def refuse(self, kernels: Mapping[Source, str], chosen: Mapping[Source, Set[Tiling]]) -> None:
        """Rules out the choices behind launches that proved too large once they were fused, merged and compiled."""
        if stuck := next((source for source in kernels if not chosen[source]), None):
            raise CompileError(f"{stuck.name} {kernels[stuck]}:\n\n{stuck.text}")
        for source, why in kernels.items():
            free = [tiling for tiling in chosen[source] if tiling not in self.pinned]
            self.refused |= dict.fromkeys(free or chosen[source], f"its launch {why}")

    def _outcome(self, choice: Choice) -> Built | TemplateError:
        refusals = (TemplateError(self.refused[t]) for t in _tilings(choice.outcome) if t in self.refused)
        return next(refusals, choice.outcome)

    def apply(self, program: Program[LoweredStep]) -> tuple[Program[ExpandedStep], tuple[Decision, ...]]:
        readers: dict[Buffer, list[Kernel]] = defaultdict(list)
        for kernel in (step for step in program.steps if isinstance(step, Kernel)):
            for buffer in kernel.reads:
                readers[buffer].append(kernel)
        steps: list[ExpandedStep] = []
        decisions, columns = [], _sibling_columns(program.steps)
        for step in program.steps:
            if not isinstance(step, Product):
                steps.append(step)
                continue
            neighbours = readers[step.out.buffer]
            ops = [op for kernel in neighbours if kernel.row is None for op in kernel.ops]
            fused = tuple(dict.fromkeys(op.split("::")[1].split(".")[0] for op in ops))
            absorbed = all(k.row or any(after.row for b in k.writes for after in readers[b]) for k in neighbours)
            problem = Problem.of(step, fused, self.target.tf32, columns[step], absorbed and bool(fused))
            built, origin = self._select(step, problem, neighbours)
            choice = built.annotations["choice"]
            decisions.append(Decision(str(problem), problem.key, choice.template, dict(choice.parameters), origin))
            steps += built.steps
        return program.with_steps(steps), tuple(decisions)

    def _select(self, product: Product, problem: Problem, neighbours: Sequence[Kernel]) -> tuple[Built, str]:
        def choice_of(entry: Entry) -> Choice:
            return Choice(entry.template, entry.parameters, product, problem, self.target)

        entry, origin = self.tuned.get(problem.key), "autotune"
        if entry is None and self.table is not None:
            entry, origin = self.table.get(self.target.name, problem.key), "table"
            entry = entry if entry and (self.templates is None or entry.template in self.templates) else None
        if entry is not None:
            choice = choice_of(entry)
            if isinstance(outcome := self._outcome(choice), Built):
                self.pinned.update(_tilings(outcome) if origin == "table" else ())
                return outcome, origin
            if origin == "table" and not isinstance(choice.outcome, Built):
                path = self.table and self.table.path
                raise LookupTableError(
                    f"{path}: the entry {problem.key!r} cannot be built: {outcome}. Change or delete it."
                )
            if origin == "table":  # it may fit in another graph, where other work shares its launch
                self.overruled[problem.key] = str(outcome)
                return next(self._buildable(product, problem)), "heuristic"
        if self.timer is None:
            return next(self._buildable(product, problem)), "heuristic"
        winner = choice_of(self._tune(product, problem, neighbours, self.timer)).outcome
        assert isinstance(winner, Built)
        return winner, "autotune"

    def _buildable(self, product: Product, problem: Problem) -> Iterator[Built]:
        """The allowed choices that can be built; failing those, any; failing those, the library."""
        offer = partial(generate_choices, product, problem, self.target, heuristics=self.heuristics)
        for choices in (offer(self.templates), offer(), [Choice("aten", {}, product, problem, self.target)]):
            found = False
            for outcome in map(self._outcome, choices):
                if isinstance(outcome, Built):
                    found = True
                    yield outcome
                else:
                    log.info("%s: skipping a choice: %s", problem, outcome)
            if found:
                return

    def _tune(self, product: Product, problem: Problem, neighbours: Sequence[Kernel], timer: Timer) -> Entry:
        offered = [built.annotations["choice"] for built in self._buildable(product, problem)]
        library, entries = Entry("aten", {}), [Entry(choice.template, choice.parameters) for choice in offered]
        trials = [_trial(product, problem, neighbours, entry, self.target) for entry in (library, *entries)]
        times = timer(str(problem), trials)[1:]
        winner = self.tuned[problem.key] = entries[times.index(min(times))] if min(times) < math.inf else library
        if self.table is not None:
            self.table.record(self.target.name, problem.key, winner)
        return winner


def _tilings(outcome: Built | TemplateError) -> list[Tiling]:
    steps = outcome.steps if isinstance(outcome, Built) else ()
    return [dot.tiling for step in steps if isinstance(step, Kernel) for dot in step.dots]


def _sibling_columns(steps: Sequence[LoweredStep]) -> dict[Product, int]:
    """For each product, the columns of all those at its depth that have its rows and its length."""
    families: dict[Any, list[Product]] = defaultdict(list)
    for step, depth in zip(steps, depths(predecessors(steps)), strict=True):
        if isinstance(step, Product):
            families[depth, step.a.sizes, step.a.dtype].append(step)
    columns: dict[Product, int] = {}
    for family in families.values():
        columns |= dict.fromkeys(family, sum(hint(product.out.sizes[2]) for product in family))
    return columns


def _trial(
    product: Product, problem: Problem, neighbours: Sequence[Kernel], entry: Entry, target: Target
) -> Program[ExpandedStep]:
    """The product and the kernels that read it, as a program of their own on buffers of their own."""
    safe = [k for k in neighbours if not k.reads & k.writes and not any(isinstance(n, Indirect) for n in k.nodes)]
    results = [store.buffer for kernel in safe for store in kernel.stores] or [product.out.buffer]
    copies: dict[Buffer, Buffer] = {}

    def copy(buffer: Buffer) -> Buffer:
        role: Any = "output" if buffer in results else "scratch" if buffer is product.out.buffer else "input"
        return copies.setdefault(buffer, Buffer(buffer.name, role, buffer.dtype, buffer.numel))

    views = {name: getattr(product, name) for name in ("a", "b", "bias", "out")}
    alone = replace(product, **{name: view and replace(view, buffer=copy(view.buffer)) for name, view in views.items()})
    built = Choice(entry.template, entry.parameters, alone, problem, target).outcome
    assert isinstance(built, Built)
    move = Rewriter(lambda n: Load(copy(n.buffer), n.dtype, n.index, n.mask) if isinstance(n, Load) else n)
    kernels = [replace(k, stores=tuple(replace(s.map(move), buffer=copy(s.buffer)) for s in k.stores)) for k in safe]
    inputs, outputs = (
        tuple(View(b, b.dtype, (b.numel,), (1,)) for b in copies.values() if b.role == role)
        for role in ("input", "output")
    )
    return Program(inputs, outputs, (*built.steps, *kernels))
