"""What compiling one graph produced, as plain data for reports and diagrams."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxpasses.partition.plan import Plan


@dataclass(frozen=True)
class KernelInfo:
    """A generated Triton kernel. `source` is the text that is compiled."""

    name: str
    source: str
    template: str | None
    ops: tuple[str, ...]  # the ops fused into it, as "aten::add.Tensor"


@dataclass(frozen=True)
class StepInfo:
    """One launch of a partition: a generated kernel or a library call."""

    name: str  # the kernel's name, or the library op's, as "aten::mm.default"
    kernel: KernelInfo | None
    after: tuple[int, ...]  # the earlier steps that it waits for


@dataclass(frozen=True)
class ProductInfo:
    """How one matrix product is computed, and who decided."""

    product: str  # as "mm bf16 32x32x32768"
    template: str
    parameters: Mapping[str, int]
    origin: str  # "heuristic", "table" or "autotune"


@dataclass(frozen=True)
class PartitionCode:
    """The code of one capturable partition."""

    steps: tuple[StepInfo, ...]
    products: tuple[ProductInfo, ...]
    listing: str  # the launch program, as readable text
    copied: Mapping[str, int] = field(default_factory=dict)  # bytes a replay copies, by input or output name


@dataclass(frozen=True)
class GraphRecord:
    """One compiled graph."""

    kind: str  # "inference", "forward" or "backward"
    device: str
    plan: Plan
    code: Mapping[str, PartitionCode]  # by partition name; cuts have no entry
    runs_kernels: bool  # False where ATen runs the partitions, and `code` shows what a GPU would run
    seconds: Mapping[str, float]  # by phase, in order
