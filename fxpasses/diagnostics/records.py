"""The parts of plans and reports, as plain data: no FX nodes, tensors or sympy expressions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fxpasses.diagnostics.wording import visible


@dataclass(frozen=True)
class NodeInfo:
    """One operation of the original graph."""

    name: str
    op: str  # as "aten::mm.default"
    inputs: tuple[str, ...]  # the names of the values that it reads
    source: str | None = None  # the user's line, as "model.py:12: y = x @ w"
    module: str | None = None  # the path of the innermost nn.Module, as "layers.0.qkv"

    def __str__(self) -> str:
        return visible(self.name)


@dataclass(frozen=True)
class Reason:
    """Why an operation cannot be captured."""

    kind: str  # what to group by, as "named" or "host_read"; docs/partitioning.md lists them
    detail: str  # a sentence that names the op
    source: str | None = None
    hint: str | None = None  # how to remove the cut

    def __str__(self) -> str:
        return visible(f"{self.detail} ({self.source})" if self.source else self.detail)


@dataclass(frozen=True)
class ValueInfo:
    """A value that enters or leaves a partition, or the graph."""

    name: str
    dtype: str | None  # "bfloat16" for a tensor, "SymInt" for a size, None where unknown
    shape: tuple[int | str, ...] | None  # None unless it is a tensor; symbolic sizes are text
    nbytes: int  # of its elements, with symbolic sizes at their example values
    producer: str | None = None  # a partition's name, or None for an input of the graph
    is_weight: bool = False  # a parameter, buffer or constant, or a view of one
    mutated: bool = False  # the partition that lists it as an input writes to it; for an output, a later one does

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return visible(f"{self.name}: {self.dtype or '?'}{shape}")


@dataclass(frozen=True)
class Partition:
    """A run of operations that is either captured as a whole or run eagerly.

    One that is not capturable has `reasons`. It is a cut, unless its only reason is of the kind "no_launch": it holds
    nothing but views, sizes and allocations, so there is nothing to capture.
    """

    name: str
    nodes: tuple[NodeInfo, ...]
    capturable: bool
    reasons: tuple[Reason, ...] = ()
    inputs: tuple[ValueInfo, ...] = ()
    outputs: tuple[ValueInfo, ...] = ()
    bytes_in: int = 0  # each storage counts once, and weights do not count
    bytes_out: int = 0
    fingerprint: str = ""  # equal for partitions that are interchangeable, input by input

    @property
    def is_cut(self) -> bool:
        return any(reason.kind != "no_launch" for reason in self.reasons)


@dataclass(frozen=True)
class PlanData:
    """The fields of a `Plan`, which is all that a diagram reads of it."""

    partitions: tuple[Partition, ...]
    unused: tuple[str, ...] = ()  # named ops that the graph never calls
    unchecked: tuple[str, ...] = ()  # checks that could not be made without metadata
    notes: tuple[str, ...] = ()
    inputs: tuple[ValueInfo, ...] = ()
    outputs: tuple[ValueInfo, ...] = ()
    device: str = "cpu"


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
    reads: tuple[ValueInfo, ...] = ()
    writes: tuple[ValueInfo, ...] = ()
    modules: tuple[str, ...] = ()  # the innermost nn.Modules of its ops, in the order of the ops


@dataclass(frozen=True)
class SizeInfo:
    """A symbolic size of a partition, and the range around this call's value that one recording serves."""

    symbol: str  # as it stands in shapes
    value: int
    low: int
    top: int  # equal to `low` if each size needs a recording of its own
    most: int | None  # that the graph allows, if there is a limit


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
    listing: str  # the launch plan, as readable text
    copied: Mapping[str, int] = field(default_factory=dict)  # bytes a replay copies, by input or output name
    exact: tuple[str, ...] = ()  # the ops that make it need a recording for each size, and not one for a range
    sizes: tuple[SizeInfo, ...] = ()


@dataclass(frozen=True)
class Timing:
    """Microseconds in one call of the model."""

    host_us: float
    gpu_us: float | None  # None if the host does the work
    bytes_per_second: float | None = None  # of a generated kernel that memory bounds


@dataclass(frozen=True)
class PartitionTiming:
    total: Timing
    steps: tuple[Timing, ...] = ()  # one for each step of its code. A cut has none, nor has a partition that ATen ran.


@dataclass(frozen=True)
class WarningInfo:
    """An FxpassesWarning that a graph gave cause for."""

    message: str
    source: str | None = None
    partitions: tuple[str, ...] = ()  # the names of those that it is about. With none, it is about the whole graph.


@dataclass(frozen=True)
class NearMiss:
    """A place where a rewrite's pattern almost matched."""

    node: str
    reason: str
    source: str | None = None

    def __str__(self) -> str:
        return visible(f"{self.node}: {self.reason}" + (f" ({self.source})" if self.source else ""))


@dataclass(frozen=True)
class PassInfo:
    """What one of the user's passes did to one graph."""

    name: str
    matches: int | None = None  # None unless it is a rewrite
    near_misses: tuple[NearMiss, ...] = ()
