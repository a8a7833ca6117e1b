"""A split graph as plain data: stages that read and write the numbered slots of one list, the frame.

A tensor in the frame is a root. Generated partitions pass values on as places in roots, so that a tensor object is
made only where an eager op or the caller needs one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxpasses.codegen.ir.program import Buffer, Program, leaves
from fxpasses.codegen.ir.sizes import Size
from fxpasses.runtime.tensors import Layout


@dataclass(frozen=True)
class Slot:
    """Stands for a frame's value among an op's arguments."""

    index: int


@dataclass(frozen=True, eq=False)
class Op:
    """An op that runs eagerly on every call."""

    partition: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int

    @property
    def slots(self) -> tuple[int, ...]:
        return (*(leaf.index for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Slot)), self.result)


@dataclass(frozen=True, eq=False)
class Receive:
    """Makes a tensor that came from elsewhere fit for later stages."""

    partition: str
    slot: int
    origin: str
    layout: Layout | None  # what kernels expect of it
    read_late: bool = False  # a reader now comes after another cut op, which may reuse the memory if it owns it

    @property
    def slots(self) -> tuple[int, ...]:
        return (self.slot,)


@dataclass(frozen=True, eq=False)
class Show:
    """Makes the tensor object for a place in a root."""

    partition: str
    slot: int
    root: int
    layout: Layout

    @property
    def slots(self) -> tuple[int, ...]:
        return self.slot, self.root


@dataclass(frozen=True, eq=False)
class Piece:
    """A generated partition. `places` gives the root and the byte offset of each input and output buffer."""

    partition: str
    program: Program
    places: Mapping[Buffer, tuple[int, Size]]
    reference: Script | None = None  # the same partition in ATen, for verify=True

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(root for root, _ in self.places.values())

    @property
    def made(self) -> list[int]:
        return [root for buffer, (root, _) in self.places.items() if buffer.role == "output"]


# Who sees a root that we allocate decides where it lives while recordings are replayed:
# "arena"  only our own partitions;          a range of one shared block
# "lent"   cut ops as well;                  a loan, shared with other roots by liveness
# "kept"   autograd, after the call;         a loan of its own
# "fresh"  the caller;                       a new tensor on every call
Home = Literal["arena", "lent", "kept", "fresh"]


@dataclass(frozen=True)
class Owned:
    layout: Layout  # of the root tensor, which spans the whole buffer
    nbytes: Size
    home: Home


Stage = Op | Receive | Show | Piece


@dataclass(frozen=True)
class Script:
    """The frame begins with the graph's inputs."""

    device: torch.device
    frame_size: int
    stages: tuple[Stage, ...]
    dead: tuple[tuple[int, ...], ...]  # after each stage, the slots that nothing reads again
    results: tuple[int, ...]
    constants: Mapping[int, Any]
    sizes: Mapping[int, Any]  # symbolic numbers that eager ops or the caller need
    symbols: Mapping[str, tuple[int, str, int]]  # where each is found: an input, "value", "size" or "stride", and a dim
    owned: Mapping[int, Owned]
    static: frozenset[int]  # inputs that seldom move
    saved: frozenset[int]  # inputs that the forward lent out, whose addresses come round again

    @property
    def pieces(self) -> list[Piece]:
        return [stage for stage in self.stages if isinstance(stage, Piece)]
