"""Gets a launch plan for each capturable partition: one for each fingerprint, from the disk cache if it is there."""

from __future__ import annotations

import logging
from functools import cached_property, partial
from typing import Any

from torch import fx

from fxpasses.cache.digests import digest
from fxpasses.cache.store import DiskStore
from fxpasses.codegen.pipeline import Generated, generate
from fxpasses.codegen.templates.selection import Selector
from fxpasses.compiler.context import CompileContext
from fxpasses.compiler.signature import symbols_of
from fxpasses.compiler.tuning import time_candidates
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.notices import warn_once
from fxpasses.diagnostics.progress import progress
from fxpasses.errors import DoesNotFit, NotStorable
from fxpasses.executable.plans import LaunchPlan
from fxpasses.executable.serial import from_bytes, to_bytes
from fxpasses.runtime.launching import kernels_of

log = logging.getLogger("fxpasses.cache")


class PlanGenerator:
    def __init__(self, context: CompileContext, split: Any) -> None:
        self.context, self.split = context, split
        self.loaded = 0
        self.partitions = [partition for partition in split.plan.partitions if partition.capturable and context.target]
        self.names = {partition.fingerprint: partition.name for partition in reversed(self.partitions)}
        self.plans: dict[str, LaunchPlan] = {}  # by fingerprint
        self.fresh: dict[str, Generated] = {}  # those that were lowered here

    @property
    def all_came_from_cache(self) -> bool:
        return self.loaded > 0 and not self.fresh

    @cached_property
    def selector(self) -> Selector:
        context, target = self.context, self.context.target
        assert target is not None
        tunes = context.options.autotune and context.runs_kernels
        timer = partial(time_candidates, context.kernels, target) if tunes else None
        return Selector(target, context.options.templates, context.table, timer, context.backend.candidates)

    def generate(self) -> dict[str, LaunchPlan]:
        """The plan of each partition, by its name."""
        missing = [fingerprint for fingerprint in reversed(self.names) if fingerprint not in self.plans]
        for fingerprint in progress(missing, "generating code", len(missing)):
            self.plans[fingerprint] = self._load(fingerprint) or self._lower(fingerprint)
        return {partition.name: self.plans[partition.fingerprint] for partition in self.partitions}

    def build(self) -> dict[str, LaunchPlan]:
        """The same, compiled. Only then is it known what a launch needs, so here a choice may give way to the next."""
        while True:
            plans = self.generate()
            try:
                self.context.kernels.prepare(kernels_of(self.plans.values()))
                return plans
            except DoesNotFit as error:
                reasons = error.reasons
            unfit = [key for key, plan in self.plans.items() if any(step.name in reasons for step in plan.launches)]
            # A plan from the cache does not say what was chosen for it, so it is first lowered again as it was.
            chosen = {s: each for key in unfit if key in self.fresh for s, each in self.fresh[key].chosen.items()}
            self.selector.refuse({source: reasons[source.name] for source in chosen if source.name in reasons}, chosen)
            self.plans |= {fingerprint: self._lower(fingerprint) for fingerprint in unfit}
            for key, why in self.selector.overruled.items():
                warn_once(f"The lookup table's entry {key!r} was passed over, because {why}. Change or delete it.")

    def _graph(self, fingerprint: str) -> fx.Graph:
        return self.split.get_submodule(self.names[fingerprint]).graph

    def _entry(self, fingerprint: str) -> tuple[DiskStore | None, str]:
        context, symbols = self.context, sorted(symbols_of(self._graph(fingerprint)).items())
        key = digest("launch plan", context.code_key, fingerprint, symbols, context.table is None)
        return context.store if context.code_key else None, key

    def _load(self, fingerprint: str) -> LaunchPlan | None:
        store, key = self._entry(fingerprint)
        if store and (data := store.get(key)):
            plan, entries = from_bytes(data, tuple)
            if entries == self._table_entries(plan):
                self.loaded += 1
                return plan
        return None

    def _lower(self, fingerprint: str) -> LaunchPlan:
        self.fresh[fingerprint] = generate(self._graph(fingerprint), self.selector)
        plan = self.fresh[fingerprint].plan
        COUNTERS.partitions_lowered += 1
        store, key = self._entry(fingerprint)
        if store:
            try:
                store.put(key, to_bytes((plan, self._table_entries(plan))))
            except NotStorable as reason:
                log.debug("not storing the code: %s", reason)
        return plan

    def _table_entries(self, plan: LaunchPlan) -> list[tuple[str, dict[str, int]] | None]:
        """What the lookup table says of this plan's products. Its other entries may change freely."""
        table, target = self.context.table, self.context.target
        entries = [table.get(target.name, decision.key) for decision in plan.decisions] if table and target else []
        return [(entry.template, dict(entry.parameters)) if entry else None for entry in entries]
