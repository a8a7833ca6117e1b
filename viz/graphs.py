"""Reads whatever can be drawn as one kind of thing: a list of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from fxpasses.diagnostics.records import (
    KernelInfo,
    Partition,
    PartitionCode,
    PartitionTiming,
    PassInfo,
    PlanData,
    StepInfo,
    Timing,
    WarningInfo,
)
from fxpasses.errors import FxpassesError


class DiagramError(FxpassesError, ValueError):
    """A diagram cannot be made as it was asked for."""


@dataclass(frozen=True)
class DrawnGraph:
    """A plan, with its code if it was compiled."""

    plan: PlanData
    device: str
    kind: str | None = None  # None for a bare plan
    code: Mapping[str, PartitionCode] = field(default_factory=dict)
    passes: tuple[PassInfo, ...] = ()
    warnings: tuple[WarningInfo, ...] = ()
    timings: Mapping[str, PartitionTiming] = field(default_factory=dict)

    @property
    def steps(self) -> list[StepInfo]:
        """Every launch of one call, in order."""
        return [step for p in self.plan.partitions if p.name in self.code for step in self.code[p.name].steps]

    def timed_steps(self, partition: Partition) -> list[tuple[StepInfo, Timing | None]]:
        code, timing = self.code.get(partition.name), self.timings.get(partition.name)
        return list(zip(code.steps if code else (), timing.steps if timing and timing.steps else repeat(None)))

    def time_of(self, partition: Partition) -> Timing | None:
        return self.timings[partition.name].total if partition.name in self.timings else None

    def warnings_of(self, partition: Partition) -> list[WarningInfo]:
        return [warning for warning in self.warnings if partition.name in warning.partitions]


def read_graphs(x: Any) -> tuple[DrawnGraph, ...]:
    """The graphs of a report, a record, a plan or a split module.

    Reports and their records are told by their fields, because their own module brings in torch.
    """
    if isinstance(records := getattr(x, "graphs", None), list | tuple):
        return tuple(graph for record in records for graph in read_graphs(record))
    if isinstance(plan := getattr(x, "plan", x), PlanData):
        if not isinstance(getattr(x, "code", None), Mapping):  # a split module's is its source
            return (DrawnGraph(plan, plan.device),)
        return (DrawnGraph(plan, x.device, x.kind, x.code, x.passes, x.warnings, x.timings or {}),)
    raise TypeError(
        f"Expected a split module, a plan or a report, but got a {type(x).__name__}. "
        "Pass what apply_partition_pass(gm, ops) or explain(model)(*inputs) returns."
    )


def distinct_kernels(graphs: Sequence[DrawnGraph]) -> list[KernelInfo]:
    """Each generated kernel once, in the order of first launch. Its name ends in a hash of its code."""
    return list({step.kernel.name: step.kernel for graph in graphs for step in graph.steps if step.kernel}.values())
