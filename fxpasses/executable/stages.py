"""Stages, and the steps that the host takes in them. Steps read and write numbered values.

A tensor that holds memory is a root. Captured stages pass tensors on as places in roots, so that a tensor object is
made only where an op or the caller needs one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from fxpasses.executable.formulas import Number, symbols_used
from fxpasses.executable.layouts import Layout
from fxpasses.executable.literals import Callee
from fxpasses.executable.plans import LaunchPlan, LibraryCall, TensorRef
from fxpasses.ops.nests import leaves


@dataclass(frozen=True)
class ValueRef:
    """Stands for a value among an op's arguments."""

    index: int

    def __repr__(self) -> str:
        return f"x{self.index}"


@dataclass(frozen=True, eq=False)
class CallOp:
    """Runs an op eagerly. Its arguments are nests of ValueRefs and literals."""

    op: Callee
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: int

    @cached_property
    def values(self) -> tuple[int, ...]:
        return (*(leaf.index for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, ValueRef)), self.result)


@dataclass(frozen=True, eq=False)
class _OnOneValue:
    value: int

    @property
    def values(self) -> tuple[int, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class CheckLayout(_OnOneValue):
    """Makes a tensor that came from elsewhere into plain memory of the layout that kernels expect."""

    origin: str
    layout: Layout


@dataclass(frozen=True, eq=False)
class CheckShape(_OnOneValue):
    """ATen takes any strides, but the trace has built the sizes that a custom op's fake gave into later ops."""

    origin: str
    sizes: tuple[int | None, ...]  # None stands for any size


@dataclass(frozen=True, eq=False)
class CopyIfHeld(_OnOneValue):
    """Copies a result that its op still holds. A reader now comes after another cut op, which may reuse the memory."""


@dataclass(frozen=True, eq=False)
class MakeView:
    """Makes the tensor object for a place in a root."""

    value: int
    root: int
    layout: Layout

    @property
    def values(self) -> tuple[int, ...]:
        return self.value, self.root


@dataclass(frozen=True, eq=False)
class RunPlan:
    """Runs a launch plan, as a graph once it is recorded."""

    plan: LaunchPlan
    places: Mapping[int, tuple[int, Number]]  # for each input and output buffer, its root and its offset in bytes

    @cached_property
    def values(self) -> tuple[int, ...]:
        return tuple(root for root, _ in self.places.values())

    @cached_property
    def used_roots(self) -> list[int]:
        """Those that the plan reads or writes. The others only pass through, or are only allocated."""
        return list(dict.fromkeys(root for buffer, (root, _) in self.places.items() if buffer in self.plan.users))

    @cached_property
    def exact(self) -> frozenset[str]:
        """The symbols of which each value needs a recording of its own."""
        plan, starts = self.plan, [start for _, start in self.places.values()]
        # A copy with room for padding would not do for an input that is written.
        tensors = (it for call in plan.calls for it in call.tensors if not plan.library_buffers.get(it.buffer, True))
        return plan.exact | symbols_used([starts, [tensor.layout.sizes for tensor in tensors]])

    @property
    def exact_calls(self) -> list[LibraryCall]:
        """The library calls that are the cause."""
        unpadded = (call for call in self.plan.calls if symbols_used([it.layout for it in call.tensors]) & self.exact)
        return [call for call in self.plan.calls if call.exact] or list(unpadded)

    @cached_property
    def padded(self) -> dict[LibraryCall, list[TensorRef]]:
        """The calls that a recording makes on more rows than there are, each with the tensors that have those rows."""
        calls = self.plan.calls
        found = {call: [it for it in call.tensors if symbols_used(it.layout.sizes) - self.exact] for call in calls}
        return {call: tensors for call, tensors in found.items() if tensors}

    @cached_property
    def padded_buffers(self) -> set[int]:
        return {tensor.buffer for tensors in self.padded.values() for tensor in tensors}

    @property
    def made(self) -> list[int]:
        return [root for buffer, (root, _) in self.places.items() if self.plan.buffers[buffer].role == "output"]


HostStep = CallOp | CheckLayout | CheckShape | CopyIfHeld | MakeView | RunPlan


@dataclass(frozen=True, eq=False)
class Stage:
    """One partition. A captured stage ends in its one RunPlan. A host stage has ops that nothing made a cut."""

    name: str
    kind: Literal["captured", "cut", "host"]
    steps: tuple[HostStep, ...]
    reasons: tuple[str, ...] = ()  # why it is a cut
