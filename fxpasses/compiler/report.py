"""The report of what was compiled, which is read from Executables."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from fxpasses import viz
from fxpasses.diagnostics.records import (
    KernelInfo,
    PartitionCode,
    PartitionTiming,
    PassInfo,
    ProductInfo,
    WarningInfo,
)
from fxpasses.partition.plan import Plan
from fxpasses.viz.graphs import distinct_kernels, read_graphs
from fxpasses.viz.summary import as_text, headline, summarize

JSON_VERSION = 1


@dataclass(frozen=True)
class GraphRecord:
    """One compiled graph."""

    kind: str  # "inference", "forward" or "backward"
    device: str
    plan: Plan
    code: Mapping[str, PartitionCode]  # by partition name; cuts have no entry
    runs_kernels: bool  # False where ATen runs the partitions, and `code` shows what a GPU would run
    seconds: Mapping[str, float]  # by phase, in order
    passes: tuple[PassInfo, ...] = ()
    warnings: tuple[WarningInfo, ...] = ()
    timings: Mapping[str, PartitionTiming] | None = None  # by the name of a partition or a cut, if it was profiled


@dataclass(frozen=True, repr=False)
class Report:
    """What one call of a model compiled. Print it, or draw it with `fxpasses.render`."""

    graphs: tuple[GraphRecord, ...]  # in the order of compilation: a backward graph follows its forward graph

    @property
    def plans(self) -> list[Plan]:
        return [graph.plan for graph in self.graphs]

    @property
    def kernels(self) -> list[KernelInfo]:
        """Each distinct generated kernel, once."""
        return distinct_kernels(read_graphs(self))

    @property
    def library_calls(self) -> list[str]:
        """The op of each call that is left to ATen inside a partition, as "aten::mm.default", in run order."""
        return [step.name for graph in read_graphs(self) for step in graph.steps if step.kernel is None]

    @property
    def products(self) -> list[ProductInfo]:
        """How each matrix product is computed."""
        return [product for graph in self.graphs for code in graph.code.values() for product in code.products]

    @property
    def seconds(self) -> dict[str, float]:
        """Compile time by phase, summed over the graphs."""
        totals: dict[str, float] = {}
        for graph in self.graphs:
            for phase, seconds in graph.seconds.items():
                totals[phase] = totals.get(phase, 0.0) + seconds
        return totals

    def to_json(self) -> str:
        """What `print` shows, with no list cut short, and every plan."""
        plans = [plan.to_dict() for plan in self.plans]
        data = {"version": JSON_VERSION, **summarize(read_graphs(self)), "seconds": self.seconds, "plans": plans}
        return json.dumps(data, indent=1)

    def __str__(self) -> str:
        blocks = [as_text(summarize(read_graphs(self)))]
        if self.seconds:
            blocks.append("seconds: " + ", ".join(f"{phase} {time:.2f}" for phase, time in self.seconds.items()))
        if any(graph.code and not graph.runs_kernels for graph in self.graphs):
            blocks.append("note: ATen ran the partitions. The kernels and copies are those that a GPU would run.")
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return f"<Report: {headline(summarize(read_graphs(self)))}>"

    def _repr_html_(self) -> str:
        return viz.notebook(self)
