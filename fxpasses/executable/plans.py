"""Launch plans: what one partition runs on the device. A buffer is named by its position in the plan's list."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from fxpasses.executable.formulas import Number, Symbols, symbols_used, value_at
from fxpasses.executable.helpers import FILL
from fxpasses.executable.kernels import Source
from fxpasses.executable.layouts import Layout
from fxpasses.executable.literals import Callee, name_of
from fxpasses.ops.nests import leaves

# The caller provides inputs, outputs and scratch. A library call allocates its results.
Role = Literal["input", "output", "scratch", "result"]
Cell = tuple[Number, bool]  # a number that kernels load, and whether they load it as a float

_RIDGE = 64  # multiplications: a GPU's matrix units do at least as many in the time that a byte takes to arrive


@dataclass(frozen=True)
class BufferSpec:
    name: str
    role: Role
    layout: Layout  # of a tensor that spans it
    nbytes: Number
    written: bool  # by a step, directly or through an input that may overlap it


@dataclass(frozen=True)
class TensorRef:
    buffer: int
    layout: Layout


@dataclass(frozen=True)
class Address:
    buffer: int
    offset: Number = 0  # in bytes


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """An argument that is a number reaches the kernel as a pointer to a cell that holds it."""

    source: Source
    programs: Number  # if symbolic, any more than these return at once
    args: tuple[Address | Number, ...]
    reach: tuple[Number, ...]  # bounds on its indices, which say whether 32 bits are enough
    waits: bool  # it waits by itself for the kernel before it, and so may be started early
    loads_early: bool  # it may read the plan's inputs before it waits
    after: tuple[int, ...]  # the earlier steps that it depends on
    overwrites: tuple[tuple[int, int], ...] = ()  # a buffer that it reads, and one that it may write over it

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def buffers(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(arg.buffer for arg in self.args if isinstance(arg, Address)))

    @cached_property
    def cells(self) -> dict[int, Cell]:
        """By the argument's position."""
        arguments = enumerate(zip(self.args, self.source.signature, strict=True))
        return {i: (arg, kind == "*fp64") for i, (arg, kind) in arguments if not isinstance(arg, Address)}


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """Its arguments are nests of TensorRefs and literals."""

    op: Callee
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[TensorRef | None, ...]  # for each of the op's results, the tensor if the op allocates it
    mutates: bool
    opaque: bool  # not one of ATen's own ops, so that it may do anything
    random: bool
    exact: frozenset[str]  # the symbols that it needs as they are. The others count rows, which may be padded.
    site: str  # tells it from other calls of the op, and is the same in every range of sizes
    after: tuple[int, ...]

    @property
    def name(self) -> str:
        return name_of(self.op)

    @cached_property
    def tensors(self) -> tuple[TensorRef, ...]:
        return tuple(leaf for leaf in leaves((self.args, self.kwargs, self.results)) if isinstance(leaf, TensorRef))

    @cached_property
    def buffers(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(tensor.buffer for tensor in self.tensors))


@dataclass(frozen=True)
class Decision:
    """How one matrix product is computed, and who decided."""

    product: str  # as "mm bf16 32x32x32768"
    key: str  # in a lookup table
    template: str
    parameters: Mapping[str, int]
    origin: str  # "table", "autotune" or "heuristic"


@dataclass(frozen=True)
class Touch:
    """A tensor that a step reads or writes."""

    name: str
    dtype: torch.dtype
    sizes: tuple[Number, ...]
    reached: tuple[Number, ...]  # bytes, by each of a kernel's accesses. They may overlap.

    def nbytes(self, symbols: Symbols) -> int:
        return math.prod(value_at(size, symbols) for size in self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Footprint:
    """What reports say of a step."""

    nodes: tuple[int, ...]  # the positions, among the partition's calls, of those that it came from
    reads: tuple[Touch, ...]
    writes: tuple[Touch, ...]
    multiplications: tuple[Number, ...] | None  # in each of its matrix products. None if its work is not known.

    def bytes_if_memory_bound(self, symbols: Symbols) -> int:
        """Otherwise 0."""
        if self.multiplications is None:
            return 0
        touches = (*self.reads, *self.writes)
        moved = sum(min(it.nbytes(symbols), sum(value_at(n, symbols) for n in it.reached)) for it in touches)
        return moved if sum(value_at(n, symbols) for n in self.multiplications) <= _RIDGE * moved else 0


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    """Partitions that are alike share one."""

    buffers: tuple[BufferSpec, ...]
    inputs: tuple[TensorRef | Number | float | None, ...]
    outputs: tuple[Any, ...]  # TensorRefs and literals
    steps: tuple[KernelLaunch | LibraryCall, ...]
    hints: Mapping[str, int]  # the value of each symbol that it was tuned for. It is right at any other.
    decisions: tuple[Decision, ...] = ()
    footprints: tuple[Footprint, ...] = ()  # one for each step, unless it was joined from several plans

    @cached_property
    def launches(self) -> tuple[KernelLaunch, ...]:
        return tuple(step for step in self.steps if isinstance(step, KernelLaunch))

    @cached_property
    def calls(self) -> tuple[LibraryCall, ...]:
        return tuple(step for step in self.steps if isinstance(step, LibraryCall))

    @cached_property
    def cells(self) -> tuple[Cell, ...]:
        return tuple(dict.fromkeys(cell for launch in self.launches for cell in launch.cells.values()))

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """With the one that fills the table of sizes, if they read it."""
        return (*dict.fromkeys(launch.source for launch in self.launches), *[FILL] * bool(self.cells))

    @cached_property
    def exact(self) -> frozenset[str]:
        """A recording serves only one value of each of these symbols."""
        offsets = [arg.offset for launch in self.launches for arg in launch.args if isinstance(arg, Address)]
        return symbols_used(offsets).union(*(call.exact for call in self.calls))

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """For each buffer that a step touches, those steps."""
        users: dict[int, list[int]] = {}
        for i, step in enumerate(self.steps):
            for buffer in step.buffers:
                users.setdefault(buffer, []).append(i)
        return users

    @cached_property
    def library_buffers(self) -> dict[int, bool]:
        """The inputs and outputs that library calls touch, each with whether a copy of it would serve as well."""
        touched = {buffer: self.buffers[buffer] for call in self.calls for buffer in call.buffers}
        return {b: it.role == "output" or not it.written for b, it in touched.items() if it.role in ("input", "output")}
