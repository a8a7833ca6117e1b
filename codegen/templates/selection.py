"""Settles on one choice for each product and attention: from the lookup table, else by timing, else by heuristics."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.program import (
    ExpandedStep,
    LoweredStep,
    Program,
    depths,
    predecessors,
    readers_and_writers,
    without_dead_steps,
)
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import Call, Kernel, Product, Tiled, op_word
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.templates.choices import Built, Choice, generate_choices
from fxpasses.codegen.templates.formula_defaults import is_worth_fusing
from fxpasses.codegen.templates.heuristics import Heuristics
from fxpasses.codegen.templates.problem import AttentionProblem, Problem
from fxpasses.codegen.templates.table import Entry, LookupTable
from fxpasses.codegen.templates.trials import with_every_block, with_its_readers
from fxpasses.errors import CompileError, LookupTableError, TemplateError
from fxpasses.executable.kernels import Source
from fxpasses.executable.plans import Decision
from fxpasses.executable.target import Target

log = logging.getLogger("fxpasses.templates")

# Takes a title and programs that should all compute what the first does. Gives each one's time, or infinity.
Timer = Callable[[str, Sequence[Program[ExpandedStep]]], Sequence[float]]
Chosen = Product | Attention
AnyProblem = Problem | AttentionProblem
Trial = Callable[[], Program[LoweredStep]]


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
    on_trial: Mapping[Chosen, Entry] = field(default_factory=dict)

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
        decisions: list[Decision] = []
        steps: Sequence[Any] = program.steps
        if any(isinstance(step, Attention) for step in steps):  # first, since it may leave products with no reader
            steps = without_dead_steps(list(self._with_attention_chosen(steps, decisions)))
        has_formulas = any(isinstance(step, Product) and step.formula for step in steps)
        steps = list(self._with_products_chosen(steps, decisions))
        return program.with_steps(without_dead_steps(steps) if has_formulas else steps), tuple(decisions)

    def _with_attention_chosen(self, steps: Sequence[LoweredStep], decisions: list[Decision]) -> Iterator[Any]:
        for i, step in enumerate(steps):
            if not isinstance(step, Attention):
                yield step
                continue
            problem = AttentionProblem.of(step, self.target.tf32)
            built = self._decide(step, problem, partial(with_every_block, step, steps[:i]), decisions)
            if isinstance(step.library, Call) and step.library not in built.steps:
                step.sums[0].out.buffer.role = "scratch"  # the call would have allocated it
            yield from built.steps

    def _with_products_chosen(self, steps: Sequence[Any], decisions: list[Decision]) -> Iterator[Any]:
        kernels = [step for step in steps if isinstance(step, Kernel)]
        readers, _ = readers_and_writers(kernels)
        columns = _sibling_columns(steps)
        for step in steps:
            if not isinstance(step, Product):
                yield step
                continue
            neighbours = [kernels[i] for i in readers[step.out.buffer]]
            ops = [op for kernel in neighbours if kernel.row is None for op in kernel.op_names]
            fused = tuple(dict.fromkeys(map(op_word, ops)))
            absorbed = all(k.row or any(kernels[i].row for b in k.writes for i in readers[b]) for k in neighbours)
            facts = fused, self.target.tf32, columns[step], absorbed and bool(fused)
            if step.formula and step not in self.on_trial:
                plain = replace(step, formula=None)
                step = step if self._fuses(Problem.of(step, *facts), Problem.of(plain, *facts)) else plain
            trial = partial(with_its_readers, step, neighbours)
            yield from self._decide(step, Problem.of(step, *facts), trial, decisions).steps

    def _fuses(self, fused: Problem, plain: Problem) -> bool:
        """A table's entry for the product with its operand stored holds, unless there is one for the formula."""
        has_fused, has_plain = (self.table and self.table.get(self.target.name, p.key) for p in (fused, plain))
        return is_worth_fusing(fused) and bool(has_fused or not has_plain)

    def _decide(self, step: Chosen, problem: AnyProblem, trial: Trial, decisions: list[Decision]) -> Built:
        built, origin = self._select(step, problem, trial)
        choice = built.annotations["choice"]
        decisions.append(Decision(str(problem), problem.key, choice.template, dict(choice.parameters), origin))
        return built

    def _select(self, product: Chosen, problem: AnyProblem, trial: Trial) -> tuple[Built, str]:
        def choice_of(entry: Entry) -> Choice:
            return Choice(entry.template, entry.parameters, product, problem, self.target)

        entry, origin = self.on_trial.get(product) or self.tuned.get(problem.key), "autotune"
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
        winner = choice_of(self._tune(product, problem, trial, self.timer)).outcome
        assert isinstance(winner, Built)
        return winner, "autotune"

    def _buildable(self, product: Chosen, problem: AnyProblem) -> Iterator[Built]:
        """The allowed choices that can be built; failing those, any; failing those, the library or our own."""
        offer = partial(generate_choices, product, problem, self.target, heuristics=self.heuristics)
        last = [Choice("aten", {}, product, problem, self.target)], offer(heuristics=Heuristics(None, {}, ()))
        for choices in (offer(self.templates), offer(), *last):
            found = False
            for outcome in map(self._outcome, choices):
                if isinstance(outcome, Built):
                    found = True
                    yield outcome
                else:
                    log.info("%s: skipping a choice: %s", problem, outcome)
            if found:
                return
        raise CompileError(f"no template for {problem} fits {self.target.name}. Use smaller heads, or half precision.")

    def _tune(self, product: Chosen, problem: AnyProblem, trial: Trial, timer: Timer) -> Entry:
        offered = [built.annotations["choice"] for built in self._buildable(product, problem)]
        entries = [Entry(choice.template, choice.parameters) for choice in offered]
        library = Entry("aten", {}) if problem.has_library else entries[0]
        times = timer(str(problem), [self._expanded(trial(), type(product), entry) for entry in (library, *entries)])[
            1:
        ]
        winner = self.tuned[problem.key] = entries[times.index(min(times))] if min(times) < math.inf else library
        if self.table is not None:
            self.table.record(self.target.name, problem.key, winner)
        return winner

    def _expanded(self, trial: Program[LoweredStep], kind: type[Chosen], entry: Entry) -> Program[ExpandedStep]:
        """Random data says nothing of what a mask will hide, so no block is skipped."""
        step = next(step for step in trial.steps if isinstance(step, kind))
        entry = replace(entry, parameters={key: n * (key != "skip") for key, n in entry.parameters.items()})
        return Selector(self.target, on_trial={step: entry}).apply(trial)[0]


def _tilings(outcome: Built | TemplateError) -> list[Tiling]:
    steps = outcome.steps if isinstance(outcome, Built) else ()
    kernels = (step.kernel if isinstance(step, Tiled) else step for step in steps)
    return [dot.tiling for kernel in kernels if isinstance(kernel, Kernel) for dot in kernel.dots]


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
