"""The steps of a program, which read and write buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fxpasses.codegen.ir.buffers import EFFECTS, Buffer
from fxpasses.codegen.ir.index import Axis, Index, constant, weighted_sum
from fxpasses.codegen.ir.node import Node, find, walk
from fxpasses.codegen.ir.sizes import Size, ceil_div, hint, product
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import TRUE, Dot, Load, Reduce, Scan, Value, cast
from fxpasses.ops.nests import leaves

Origin = tuple[str, int]  # an op's name, and the position of its node among the graph's calls

_MOST_ORIGINS = 48


def distinct_origins(origins: Iterable[Origin]) -> tuple[Origin, ...]:
    """Past a few dozen nodes only new ops count, or merging into a very wide kernel would take quadratic time."""
    ops = list(dict.fromkeys(origins))
    firsts = dict(reversed(ops))
    return tuple((name, node) for i, (name, node) in enumerate(ops) if i < _MOST_ORIGINS or firsts[name] == node)


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. The offset counts elements from the buffer's address."""

    buffer: Buffer
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    conjugated: bool = False
    negated: bool = False

    @property
    def numel(self) -> Size:
        return product(self.sizes)

    def with_rank(self, rank: int) -> View:
        """With leading dimensions of size 1."""
        added = rank - len(self.sizes)
        return replace(self, sizes=(1,) * added + self.sizes, strides=(0,) * added + self.strides)

    def address(self, at: Sequence[Index]) -> Index:
        return weighted_sum(at, self.strides, self.offset)

    def load(self, at: Sequence[Index], mask: Value = TRUE) -> Load:
        return Load(self.buffer, self.dtype, self.address(at), mask)


def whole_view(buffer: Buffer) -> View:
    return View(buffer, buffer.dtype, (buffer.numel,), (1,))


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Index
    value: Value
    mask: Value = TRUE
    accumulate: bool = False  # an atomic addition
    # If not 0, this many programs share the kernel's rows out. Each sums the values of its own rows, and stores that
    # one row in its own part of the buffer.
    shares: int = 0

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.index, self.value, self.mask

    def map(self, change: Callable[[Any], Any]) -> Store:
        return replace(self, index=change(self.index), value=change(self.value), mask=change(self.mask))


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stores that are made for every value of the axes, outermost axis first.

    A kernel that reduces has one more axis, `row`, which its stores may use as well.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    ops: tuple[Origin, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return list(walk(root for store in self.stores for root in store.roots))

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.nodes if isinstance(node, Dot)]

    @cached_property
    def row(self) -> Axis | None:
        """The axis that it reduces or scans, apart from reductions inside the operands of a Dot."""
        roots = (root for store in self.stores for root in store.roots)
        for node in walk(roots, enter=lambda node: not isinstance(node, Dot)):
            if isinstance(node, Reduce | Scan):
                return node.axis
        return next((axis for store in self.stores for axis in store.index.axes if axis not in self.axes), None)

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(load.buffer.storage for load in self.loads)

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.buffer.storage for store in self.stores)

    @property
    def numel(self) -> Size:
        return product(axis.extent for axis in self.axes)

    @cached_property
    def op_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _ in self.ops))

    @property
    def shares(self) -> int:
        return max(store.shares for store in self.stores)

    def map(self, change: Callable[[Any], Any], axes: Sequence[Axis] | None = None) -> Kernel:
        stores = tuple(store.map(change) for store in self.stores)
        return replace(self, axes=self.axes if axes is None else tuple(axes), stores=stores)


def loop_nest(store: Store, axes: Sequence[Axis], ops: Sequence[Origin]) -> Kernel:
    """A kernel of one store, with its axes in the order in which the store runs through memory."""
    ordered = sorted(axes, key=lambda axis: -abs(hint(store.index.stride(axis))) or -float("inf"))
    return Kernel(tuple(ordered), (store,), distinct_origins(ops))


@dataclass(frozen=True, eq=False)
class Call:
    """A library call. Its arguments hold Views and sizes; `results` has a View for each tensor that it allocates."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...] = ()
    mutates: tuple[Buffer, ...] = ()
    opaque: bool = False  # not one of ATen's own ops, so that it may do anything
    random: bool = False
    site: str = ""  # the node that it came from
    ops: tuple[Origin, ...] = ()

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        views = leaves((self.args, self.kwargs, self.results))
        return tuple(dict.fromkeys(view.buffer for view in views if isinstance(view, View)))

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(view.buffer.storage for view in leaves((self.args, self.kwargs)) if isinstance(view, View))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        made = [view.buffer for view in self.results if view is not None]
        return frozenset(buffer.storage for buffer in (*made, *self.mutates, *[EFFECTS] * (self.opaque or self.random)))


@dataclass(frozen=True)
class Operand:
    """A product's operand as a formula, which a template may compute in the place of loading what it stored."""

    name: str  # "a" or "b"
    axes: tuple[Axis, Axis, Axis]  # the batch, the rows of a or the columns of b, and the steps of the sum
    value: Value
    order: Index  # the position along K at each step, so that the numbers of one packed word are neighbours
    bits: float  # loaded for each element, scales aside
    run: int  # the steps whose bits are 16 bytes, or 0 if a thread could load those only in small pieces
    across: bool  # neighbours in memory do not lie along K
    shuffled: bool  # its words are out of K's order, so that the other operand is gathered to suit them
    ops: tuple[Origin, ...]

    @cached_property
    def loads(self) -> list[Load]:
        return find(Load, [self.value])


@dataclass(frozen=True, eq=False)
class Product:
    """out = alpha * a @ b * scales + beta * bias, before a template is chosen. All have a leading batch dimension."""

    op: str  # "mm", "addmm", "bmm", "baddbmm", "int_mm" or "scaled_mm"
    a: View
    b: View
    out: View
    bias: View | None
    alpha: float
    beta: float
    ops: tuple[Origin, ...]
    scales: tuple[View, ...] = ()
    library: Call | None = None  # of an op that is none of the first four
    formula: Operand | None = None

    @property
    def views(self) -> list[View]:
        return [*filter(None, (self.a, self.b, self.bias)), *self.scales]

    @property
    def reads(self) -> frozenset[Buffer]:
        loads = self.formula.loads if self.formula else []
        return frozenset([view.buffer.storage for view in self.views] + [load.buffer.storage for load in loads])

    def finish(self, total: Value, at: Sequence[Index]) -> Value:
        """Scales the sum, adds the bias and rounds, each once."""

        def element(view: View) -> Value:
            own = [constant(0) if size == 1 else i for i, size in zip(at, view.sizes, strict=True)]
            return cast(view.load(own), torch.float32)

        total = total if self.alpha == 1 else total * self.alpha
        for scale in self.scales:
            total = total * element(scale)
        if self.bias is not None:
            total = total + (element(self.bias) if self.beta == 1 else element(self.bias) * self.beta)
        return cast(total, self.out.dtype)

    @property
    def writes(self) -> frozenset[Buffer]:
        return frozenset((self.out.buffer,))


@dataclass(frozen=True)
class Dim:
    """An axis as programs share it out: `block` values each, along dimension `place` of the tile (None: a scalar)."""

    axis: Axis
    block: int
    place: int | None


@dataclass(frozen=True, eq=False)
class Tiled:
    """A kernel whose axes are those of `dims`, the last of which varies fastest from one program to the next."""

    kernel: Kernel
    dims: tuple[Dim, ...]
    warps: int
    row_block: int = 1  # of the reduced axis, which is looped over if it is longer than that
    tiling: Tiling | None = None
    turns_in_flight: int = 1  # of a kernel with shares: the tile at hand, and those that are loaded ahead of it
    lane: Axis | None = None  # of a kernel of Loops, which a template has tiled itself: runs along a turn's block

    @property
    def ops(self) -> tuple[Origin, ...]:
        return self.kernel.ops

    @property
    def tiles(self) -> Size:
        return product(ceil_div(dim.axis.extent, dim.block) for dim in self.dims)

    @property
    def programs(self) -> Size:
        return self.kernel.shares or self.tiles

    @property
    def reads(self) -> frozenset[Buffer]:
        return self.kernel.reads

    @property
    def writes(self) -> frozenset[Buffer]:
        return self.kernel.writes


@dataclass(frozen=True, eq=False)
class Siblings:
    """Kernels that share one launch."""

    members: tuple[Tiled, ...]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset().union(*(member.reads for member in self.members))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset().union(*(member.writes for member in self.members))


def op_word(op: str) -> str:
    """One of a step's `ops` without its namespace and overload. A higher-order op has neither."""
    return op.rpartition("::")[2].partition(".")[0]
