"""Reads whatever can be drawn as one kind of thing: a list of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fxpasses.errors import FxpassesError
from fxpasses.record import GraphRecord, KernelInfo, PartitionCode, StepInfo

if TYPE_CHECKING:
    from fxpasses.partition.plan import Plan


class DiagramError(FxpassesError, ValueError):
    """A diagram cannot be made as it was asked for."""


@dataclass(frozen=True)
class Graph:
    """A plan, with its code if it was compiled."""

    plan: Plan
    device: str
    kind: str | None = None  # None for a bare plan
    code: Mapping[str, PartitionCode] = field(default_factory=dict)

    @property
    def steps(self) -> list[StepInfo]:
        """Every launch of one call, in order."""
        return [step for p in self.plan.partitions if p.name in self.code for step in self.code[p.name].steps]


def read_graphs(x: Any) -> tuple[Graph, ...]:
    """The graphs of a report, a record, a plan or a split module.

    Plans and reports are told by their fields, because their own modules bring in torch.
    """
    if isinstance(x, GraphRecord):
        return (Graph(x.plan, x.device, x.kind, x.code),)
    records = getattr(x, "graphs", None)
    if isinstance(records, (list, tuple)) and all(isinstance(record, GraphRecord) for record in records):
        return tuple(graph for record in records for graph in read_graphs(record))
    plan = getattr(x, "plan", x)
    if hasattr(plan, "partitions") and hasattr(plan, "device"):
        return (Graph(plan, plan.device),)
    raise TypeError(
        f"Expected a split module, a plan or a report, but got a {type(x).__name__}. "
        "Pass what apply_partition_pass(gm, ops) or explain(model)(*inputs) returns."
    )


def distinct_kernels(graphs: Sequence[Graph]) -> list[KernelInfo]:
    """Each generated kernel once, in the order of first launch."""
    launched = (step.kernel for graph in graphs for step in graph.steps if step.kernel)
    return list({(kernel.name, kernel.source): kernel for kernel in launched}.values())
