"""A compiled graph: a runner that can be stored in the disk cache and started again."""

from __future__ import annotations

import pickle
from dataclasses import replace
from typing import Any

from fxpasses import pickling
from fxpasses.record import GraphRecord
from fxpasses.runtime import Runner, Script, compile_programs
from fxpasses.setting import Setting


class CompiledGraph(Runner):
    def __init__(self, script: Script, record: GraphRecord, storable: bool = True) -> None:
        self.script, self.record, self.storable = script, record, storable

    def start(self, setting: Setting) -> None:
        """Makes it callable."""
        compile_programs(setting.kernels, (piece.program for piece in self.script.pieces))
        lines: dict[str, str] = {}
        for node in (node for partition in self.record.plan.partitions for node in partition.nodes):
            if node.source:
                lines.setdefault(node.op, node.source)
        super().__init__(self.script, setting.kernels, setting.options, lines, self.record.kind == "backward")

    def forget_timings(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        self.record = replace(self.record, seconds=seconds)
        return seconds

    def __reduce__(self) -> tuple[Any, ...]:
        data = pickling.dumps((self.script, self.record)) if self.storable else None
        if data is None:
            raise pickle.PicklingError("this graph cannot be stored")
        return _restore, (data,)


def _restore(data: bytes) -> CompiledGraph:
    return CompiledGraph(*pickle.loads(data))
