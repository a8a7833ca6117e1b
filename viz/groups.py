"""Which partitions and launches are drawn as one, and what such a box stands for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from fxpasses.diagnostics.records import Partition, PartitionCode, StepInfo, Timing, WarningInfo
from fxpasses.viz.fold import Folding
from fxpasses.viz.graphs import DrawnGraph
from fxpasses.viz.text import common_modules, signature, without_numbers
from fxpasses.viz.timing import added

_T = TypeVar("_T")


@dataclass(frozen=True)
class StepGroup:
    """A launch and its repeats, in its own partition and in that partition's repeats."""

    first: StepInfo
    count: int
    modules: list[str]
    timing: Timing | None


@dataclass(frozen=True)
class PartitionGroup:
    """A partition or a cut, and its repeats."""

    members: list[Partition]
    code: PartitionCode | None
    warnings: list[WarningInfo]
    timing: Timing | None
    folding: Folding  # of its steps
    steps: dict[int, StepGroup]  # by the position of the step that is drawn

    @property
    def first(self) -> Partition:
        return self.members[0]


def group_partitions(graph: DrawnGraph) -> tuple[Folding, dict[int, PartitionGroup]]:
    """How the partitions fold, and the groups by the position of the partition that is drawn."""
    folding = Folding([_key(graph, partition) for partition in graph.plan.partitions])
    return folding, {at: _group(graph, members) for at, members in _gather(folding, graph.plan.partitions).items()}


def _key(graph: DrawnGraph, p: Partition) -> Hashable:
    """Times and the indices of modules are left out. A warning keeps a partition apart from those without its like."""
    warnings = frozenset((without_numbers(warning.message), warning.source) for warning in graph.warnings_of(p))
    if p.capturable and p.fingerprint:
        code = graph.code.get(p.name)
        return p.fingerprint, warnings, code and (code.sizes, tuple(step.name for step in code.steps))
    # Cuts that come from different lines stay apart, since the line is what the reader is looking for.
    reasons = tuple((reason.kind, reason.source) for reason in p.reasons)
    return reasons, warnings, tuple(node.op for node in p.nodes), tuple((v.dtype, v.shape) for v in p.inputs)


def _group(graph: DrawnGraph, members: list[Partition]) -> PartitionGroup:
    runs = [graph.timed_steps(partition) for partition in members]
    folding = Folding([(step.name, signature(step)) for step, _ in runs[0]])
    steps = {}
    for position, repeats in _gather(folding, zip(*runs)).items():
        launches = [launch for repeat in repeats for launch in repeat]
        modules = common_modules(module for step, _ in launches for module in step.modules)
        steps[position] = StepGroup(launches[0][0], len(launches), modules, added(timing for _, timing in launches))
    warnings = list(dict.fromkeys(warning for partition in members for warning in graph.warnings_of(partition)))
    timing = added(map(graph.time_of, members))
    return PartitionGroup(members, graph.code.get(members[0].name), warnings, timing, folding, steps)


def _gather(folding: Folding, items: Iterable[_T]) -> dict[int, list[_T]]:
    gathered: dict[int, list[_T]] = {}
    for item, place in zip(items, folding.places):
        gathered.setdefault(place.drawn, []).append(item)
    return gathered
