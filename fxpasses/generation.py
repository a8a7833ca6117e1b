"""Gets a program for each capturable partition: one for each fingerprint, from the disk cache if it is there."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from torch import fx

from fxpasses import pickling
from fxpasses.cache import Store, digest
from fxpasses.codegen import Generated, generate
from fxpasses.codegen.emit import listing
from fxpasses.codegen.errors import DoesNotFit
from fxpasses.codegen.ir.launch import Launch
from fxpasses.codegen.ir.program import Program, View, predecessors
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.templates import Entry, Selector
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.notices import warn_once
from fxpasses.diagnostics.progress import progress
from fxpasses.partition import Plan
from fxpasses.record import KernelInfo, PartitionCode, ProductInfo, StepInfo
from fxpasses.runtime import Script, compile_programs, staged_at_first, symbols_of, time_programs
from fxpasses.setting import Setting


class Generator:
    def __init__(self, setting: Setting, split: Any) -> None:
        self.setting, self.split = setting, split
        self.lowered = self.loaded = 0
        self.partitions = [partition for partition in split.plan.partitions if partition.capturable and setting.target]
        self.names = {partition.fingerprint: partition.name for partition in reversed(self.partitions)}
        self.code: dict[str, Generated] = {}  # by fingerprint

    @property
    def all_came_from_cache(self) -> bool:
        return self.loaded > 0 and not self.lowered

    @cached_property
    def selector(self) -> Selector:
        setting, target = self.setting, self.setting.target
        assert target is not None
        tunes = setting.options.autotune and setting.runs_kernels
        timer = partial(time_programs, setting.kernels, target) if tunes else None
        return Selector(target, setting.options.templates, setting.table, timer, setting.backend.candidates)

    def generate(self) -> dict[str, Generated]:
        """The code of each partition, by its name."""
        missing = [fingerprint for fingerprint in reversed(self.names) if fingerprint not in self.code]
        for fingerprint in progress(missing, "generating code", len(missing)):
            self.code[fingerprint] = self._load(fingerprint) or self._lower(fingerprint)
        return {partition.name: self.code[partition.fingerprint] for partition in self.partitions}

    def build(self) -> dict[str, Generated]:
        """The same, compiled. Only then is it known what a launch needs, so here a choice may give way to the next."""
        while True:
            generated = self.generate()
            try:
                compile_programs(self.setting.kernels, [code.program for code in self.code.values()])
                return generated
            except DoesNotFit as error:
                reasons = error.reasons
            unfit = {key: [s for s in code.program.steps if s.name in reasons] for key, code in self.code.items()}
            self.selector.refuse({launch: reasons[launch.name] for launches in unfit.values() for launch in launches})
            self.code |= {fingerprint: self._lower(fingerprint) for fingerprint in unfit if unfit[fingerprint]}
            for key, why in self.selector.overruled.items():
                warn_once(f"The lookup table's entry {key!r} was passed over, because {why}. Change or delete it.")

    def _graph(self, fingerprint: str) -> fx.Graph:
        return self.split.get_submodule(self.names[fingerprint]).graph

    def _entry(self, fingerprint: str) -> tuple[Store | None, str]:
        setting, symbols = self.setting, sorted(symbols_of(self._graph(fingerprint)))
        key = digest("program", setting.code_key, fingerprint, symbols, setting.table is None)
        return setting.store if setting.code_key else None, key

    def _load(self, fingerprint: str) -> Generated | None:
        store, key = self._entry(fingerprint)
        if store and (data := store.get(key)):
            generated, entries = pickle.loads(data)
            if entries == self._table_entries(generated):
                self.loaded += 1
                return generated
        return None

    def _lower(self, fingerprint: str) -> Generated:
        generated = generate(self._graph(fingerprint), self.selector)
        self.lowered += 1
        COUNTERS.partitions_lowered += 1
        store, key = self._entry(fingerprint)
        if store and (data := pickling.dumps((generated, self._table_entries(generated)))):
            store.put(key, data)
        return generated

    def _table_entries(self, generated: Generated) -> list[Entry | None]:
        """What the lookup table says of this program's products. Its other entries may change freely."""
        table, target = self.setting.table, self.setting.target
        return [table.get(target.name, decision.key) for decision in generated.decisions] if table and target else []


def describe(script: Script, plan: Plan, generated: Mapping[str, Generated]) -> dict[str, PartitionCode]:
    partitions = {partition.name: partition for partition in plan.partitions}
    shared = {id(code): code for code in generated.values()}
    texts = {key: (_steps(code.program), listing(code.program)) for key, code in shared.items()}
    described = {}
    for piece in script.pieces:
        code, partition = generated[piece.partition], partitions[piece.partition]
        staged = staged_at_first(script, piece, lambda buffer: hint(buffer.nbytes))
        values = zip(
            (*partition.inputs, *partition.outputs), (*piece.program.inputs, *piece.program.outputs), strict=True
        )
        names = {view.buffer: value.name for value, view in reversed(list(values)) if isinstance(view, View)}
        products = tuple(ProductInfo(d.product, d.template, d.parameters, d.origin) for d in code.decisions)
        steps, text = texts[id(code)]
        copied = {name: hint(buffer.nbytes) for buffer, name in names.items() if buffer in staged}
        described[piece.partition] = PartitionCode(steps, products, text, copied)
    return described


def _steps(program: Program) -> tuple[StepInfo, ...]:
    def kernel(step: Any) -> KernelInfo | None:
        return (
            KernelInfo(step.name, step.source.text, step.source.template, step.source.ops)
            if isinstance(step, Launch)
            else None
        )

    waits = predecessors(program.steps)
    return tuple(
        StepInfo(step.name, kernel(step), tuple(sorted(w))) for step, w in zip(program.steps, waits, strict=True)
    )
