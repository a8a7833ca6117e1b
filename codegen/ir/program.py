"""Programs: steps in order, and which of them must keep it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.sizes import Size
from fxpasses.codegen.ir.steps import Call, Kernel, Product, Siblings, Tiled, View

# What a program's steps are after each stage
LoweredStep = Kernel | Product | Attention | Call
ExpandedStep = Kernel | Tiled | Call
ScheduledStep = Siblings | Call

Access = Kernel | Product | Attention | Tiled | Siblings | Call  # anything that reads and writes buffers
StepT = TypeVar("StepT", bound=Access, covariant=True)
OtherStepT = TypeVar("OtherStepT", bound=Access)


@dataclass(frozen=True)
class Program(Generic[StepT]):
    """One partition. An input or an output is a View, a symbolic number or a constant."""

    inputs: tuple[View | Size | None, ...]
    outputs: tuple[Any, ...]
    steps: tuple[StepT, ...]

    def with_steps(self, steps: Iterable[OtherStepT]) -> Program[OtherStepT]:
        return Program(self.inputs, self.outputs, tuple(steps))


def conflicts(first: Access, second: Access) -> bool:
    """Whether two steps must keep their order."""
    if not (first.writes.isdisjoint(second.reads) and first.reads.isdisjoint(second.writes)):
        return True
    return not first.writes.isdisjoint(second.writes) and not all(b.in_parts for b in first.writes & second.writes)


def readers_and_writers(steps: Sequence[Access]) -> tuple[dict[Buffer, list[int]], dict[Buffer, list[int]]]:
    """For any buffer, the positions of the steps that read it, and of those that write it."""
    readers: dict[Buffer, list[int]] = defaultdict(list)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for i, step in enumerate(steps):
        for index, buffers in ((readers, step.reads), (writers, step.writes)):
            for buffer in buffers:
                index[buffer].append(i)
    return readers, writers


def predecessors(steps: Sequence[Access]) -> list[set[int]]:
    """For each step, the earlier ones that it must wait for."""
    writers: dict[Buffer, list[int]] = {}
    readers: dict[Buffer, list[int]] = {}
    result = []
    for i, step in enumerate(steps):
        before = {j for buffer in step.reads for j in writers.get(buffer, ())}
        for buffer in step.writes:
            if not buffer.in_parts:
                before.update(readers.pop(buffer, ()), writers.pop(buffer, ()))
            writers.setdefault(buffer, []).append(i)
        for buffer in step.reads - step.writes:
            readers.setdefault(buffer, []).append(i)
        result.append(before)
    return result


def depths(before: Sequence[set[int]]) -> list[int]:
    """The longest chain of predecessors behind each step. Steps at one depth cannot depend on each other."""
    result: list[int] = []
    for earlier in before:
        result.append(1 + max((result[j] for j in earlier), default=0))
    return result


def without_dead_steps(steps: Sequence[StepT]) -> list[StepT]:
    """Leaves out each step whose only effect is on scratch that no later step reads."""
    read: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step, Call) or any(buffer.role != "scratch" or buffer in read for buffer in step.writes):
            kept.append(step)
            read |= step.reads
    return kept[::-1]
