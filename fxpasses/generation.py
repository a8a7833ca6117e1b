"""Gets a program for each capturable partition: one for each fingerprint, from the disk cache if it is there."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import fx

from fxpasses import pickling
from fxpasses.cache import digest
from fxpasses.codegen import Generated, generate
from fxpasses.codegen.emit import listing
from fxpasses.codegen.ir.launch import Launch
from fxpasses.codegen.ir.program import Program, View, predecessors
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.templates import Entry, Selector
from fxpasses.counters import COUNTERS
from fxpasses.partition import Plan
from fxpasses.progress import progress
from fxpasses.record import KernelInfo, PartitionCode, ProductInfo, StepInfo
from fxpasses.runtime import Script, staged_at_first, symbols_of, time_programs
from fxpasses.setting import Setting


class Generator:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.lowered = self.loaded = 0

    @property
    def all_came_from_cache(self) -> bool:
        return self.loaded > 0 and not self.lowered

    def generate(self, split: Any) -> dict[str, Generated]:
        setting, target = self.setting, self.setting.target
        if target is None:
            return {}
        tunes = setting.options.autotune and setting.runs_kernels
        timer = partial(time_programs, setting.kernels, target) if tunes else None
        selector = Selector(target, setting.options.templates, setting.table, timer, setting.backend.candidates)
        partitions = [partition for partition in split.plan.partitions if partition.capturable]
        distinct = {partition.fingerprint: partition.name for partition in reversed(partitions)}
        generated = {
            fingerprint: self._one(split.get_submodule(name).graph, fingerprint, selector)
            for fingerprint, name in progress(reversed(distinct.items()), "generating code", len(distinct))
        }
        return {partition.name: generated[partition.fingerprint] for partition in partitions}

    def _one(self, graph: fx.Graph, fingerprint: str, selector: Selector) -> Generated:
        setting = self.setting
        store = setting.store if setting.code_key else None
        key = digest("program", setting.code_key, fingerprint, sorted(symbols_of(graph)), setting.table is None)
        if store and (data := store.get(key)):
            generated, entries = pickle.loads(data)
            if entries == self._table_entries(generated):
                self.loaded += 1
                return generated
        generated = generate(graph, selector)
        self.lowered += 1
        COUNTERS.partitions_lowered += 1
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
