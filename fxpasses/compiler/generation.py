"""Gets launch plans: one for each distinct partition and range of sizes, from the disk cache if it is there."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import fx

from fxpasses.cache.digests import digest
from fxpasses.codegen.ir.freezing import FrozenProgram, freeze
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.pipeline import Generated, lowered, tuned
from fxpasses.codegen.templates.selection import Selector
from fxpasses.compiler.context import CompileContext
from fxpasses.compiler.signature import Signature, symbols_of
from fxpasses.compiler.tuning import time_candidates
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.notices import warn_once
from fxpasses.diagnostics.progress import progress
from fxpasses.errors import DoesNotFit, NotStorable
from fxpasses.executable.formulas import Symbols
from fxpasses.executable.plans import LaunchPlan
from fxpasses.executable.serial import from_bytes, to_bytes
from fxpasses.runtime.launching import kernels_of
from fxpasses.runtime.ranges import octave

log = logging.getLogger("fxpasses.cache")


@dataclass(frozen=True)
class Job:
    key: str
    program: Callable[[], Program[LoweredStep]]


def _job_at(program: FrozenProgram, tops: Symbols) -> Job:
    hints = program.hints_for(tops)
    return Job(digest(program.key, sorted(hints.items())), partial(program.thaw, hints))


class PlanBuilder:
    def __init__(self, context: CompileContext) -> None:
        self.context, self.store = context, context.store if context.code_key else None
        self.loaded = 0
        self.plans: dict[str, LaunchPlan] = {}  # by the job's key
        self.fresh: dict[str, Generated] = {}  # those that were generated here

    @property
    def all_came_from_cache(self) -> bool:
        return self.loaded > 0 and not self.fresh

    @cached_property
    def selector(self) -> Selector:
        context, target = self.context, self.context.target
        assert target is not None
        tunes = context.options.autotune and context.runs_kernels
        timer = partial(time_candidates, context.kernels, target) if tunes else None
        heuristics = replace(context.heuristics, device=context.backend.candidates)
        return Selector(target, context.options.templates, context.table, timer, heuristics)

    def generate(self, jobs: Mapping[str, Job]) -> dict[str, LaunchPlan]:
        """A plan in the place of each job."""
        missing = {job.key: job for job in jobs.values() if job.key not in self.plans}
        for job in progress(missing.values(), "generating code", len(missing)):
            self.plans[job.key] = self._load(job) or self._generate(job)
        return {name: self.plans[job.key] for name, job in jobs.items()}

    def build(self, jobs: Mapping[str, Job]) -> dict[str, LaunchPlan]:
        """The same, compiled. Only then is it known what a launch needs, so here a choice may give way to the next."""
        while True:
            plans = self.generate(jobs)
            try:
                self.context.kernels.prepare(kernels_of(dict.fromkeys(plans.values())))
                return plans
            except DoesNotFit as error:
                reasons = error.reasons
            distinct = {job.key: job for job in jobs.values()}
            unfit = [key for key in distinct if any(step.name in reasons for step in self.plans[key].launches)]
            # A plan from the cache does not say what was chosen for it, so it is first generated again as it was.
            chosen = {s: each for key in unfit if key in self.fresh for s, each in self.fresh[key].chosen.items()}
            self.selector.refuse({source: reasons[source.name] for source in chosen if source.name in reasons}, chosen)
            self.plans |= {key: self._generate(distinct[key]) for key in unfit}
            for key, why in self.selector.overruled.items():
                warn_once(f"The lookup table's entry {key!r} was passed over, because {why}. Change or delete it.")

    def build_at(self, programs: Mapping[str, FrozenProgram], tops: Symbols) -> dict[str, LaunchPlan]:
        jobs = {program: _job_at(program, tops) for program in set(programs.values())}
        return self.build({name: jobs[program] for name, program in programs.items()})

    def _entry(self, job: Job) -> str:
        return digest("launch plan", self.context.code_key, job.key, self.context.table is None)

    def _load(self, job: Job) -> LaunchPlan | None:
        if self.store and (data := self.store.get(self._entry(job))):
            plan, entries = from_bytes(data, tuple)
            if entries == self._table_entries(plan):
                self.loaded += 1
                return plan
        return None

    def _generate(self, job: Job) -> LaunchPlan:
        self.fresh[job.key] = tuned(job.program(), self.selector)
        plan = self.fresh[job.key].plan
        COUNTERS.partitions_lowered += 1
        if self.store:
            try:
                self.store.put(self._entry(job), to_bytes((plan, self._table_entries(plan))))
            except NotStorable as reason:
                log.debug("not storing the code: %s", reason)
        return plan

    def _table_entries(self, plan: LaunchPlan) -> list[tuple[str, dict[str, int]] | None]:
        """What the lookup table says of this plan's products. Its other entries may change freely."""
        table, target = self.context.table, self.context.target
        entries = [table.get(target.name, decision.key) for decision in plan.decisions] if table and target else []
        return [(entry.template, dict(entry.parameters)) if entry else None for entry in entries]


class PlanGenerator:
    """The plans of a split graph's capturable partitions, and of any `others`, for the range that it was traced in."""

    def __init__(self, context: CompileContext, split: Any, others: Set[str] = frozenset()) -> None:
        self.context, self.builder = context, PlanBuilder(context)
        self.jobs: dict[str, Job] = {}  # these two by the partition's name
        self.programs: dict[str, FrozenProgram] = {}  # of those that have symbols
        symbols, sizes = Signature(split.graph).symbols, context.options.capture_sizes
        first: dict[str, str] = {}
        for partition in split.plan.partitions:
            if not context.target or not (partition.capturable or partition.name in others):
                continue
            name, graph = partition.name, split.get_submodule(partition.name).graph
            if (like := first.setdefault(partition.fingerprint, name)) != name:
                self.jobs[name] = self.jobs[like]
                self.programs |= {name: self.programs[like]} if like in self.programs else {}
            elif traced := symbols_of(graph):
                self.programs[name] = self._frozen(graph, digest(partition.fingerprint, sorted(traced.items())))
                tops = {n: octave(size, symbols[n], sizes)[1] if n in symbols else size for n, size in traced.items()}
                self.jobs[name] = _job_at(self.programs[name], tops)
            else:
                self.jobs[name] = Job(partition.fingerprint, partial(lowered, graph, context.target))

    def generate(self) -> dict[str, LaunchPlan]:
        return self.builder.generate(self.jobs)

    def build(self) -> dict[str, LaunchPlan]:
        return self.builder.build(self.jobs)

    def _frozen(self, graph: fx.Graph, key: str) -> FrozenProgram:
        store, entry, target = self.builder.store, digest("program", self.context.code_key, key), self.context.target
        if store and (data := store.get(entry)):
            return pickle.loads(data)
        assert target is not None
        program = freeze(lowered(graph, target), key)
        if store and not program.opaque:
            store.put(entry, pickle.dumps(program))
        return program
