"""A split graph as plain data: stages that read and write numbered slots.

A tensor in a slot is a root. Generated partitions pass values on as places in roots, so that a tensor object is
made only where an eager op or the caller needs one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from fxpasses.codegen.ir.program import Buffer, Program
from fxpasses.codegen.ir.sizes import Size, hint
from fxpasses.ops.nests import leaves
from fxpasses.runtime.tensors import Layout


@dataclass(frozen=True)
class Slot:
    """Stands for a slot's value among an op's arguments."""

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
    # What kernels expect of it. None asks instead for a copy if its op still holds it: a reader now comes after
    # another cut op, which may reuse the memory.
    layout: Layout | None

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

    @cached_property
    def used_roots(self) -> list[int]:
        """Those that a step reads or writes. The others only pass through, or are only allocated."""
        used = {buffer for step in self.program.steps for buffer in step.buffers}
        return list(dict.fromkeys(root for buffer, (root, _) in self.places.items() if buffer in used))

    @property
    def made(self) -> list[int]:
        return [root for buffer, (root, _) in self.places.items() if buffer.role == "output"]


# Who sees a root that we allocate decides where it lives while recordings are replayed:
# "arena"     only our own partitions;   a range of one shared block
# "lent"      cut ops as well;           a loan, shared with other roots by liveness
# "saved"     the backward;              a loan of its own
# "gradient"  autograd, which keeps it;  a loan of its own, handed out as a new tensor object
# "fresh"     the caller;                a new allocation on every call
Home = Literal["arena", "lent", "saved", "gradient", "fresh"]


@dataclass(frozen=True)
class Owned:
    layout: Layout  # of the root tensor, which spans the whole buffer
    nbytes: Size
    home: Home


Stage = Op | Receive | Show | Piece


@dataclass(frozen=True)
class Lending:
    layouts: list[list[Layout]]  # for each lender, the tensors that its loans show
    views: dict[int, tuple[int, int]]  # for each slot that holds one of those, the lender and the tensor


@dataclass(frozen=True)
class Script:
    device: torch.device
    inputs: int  # the first slots hold the graph's inputs
    stages: tuple[Stage, ...]
    dead: tuple[tuple[int, ...], ...]  # after each stage, the slots that nothing reads again
    results: tuple[int, ...]
    constants: Mapping[int, Any]
    sizes: Mapping[int, Any]  # symbolic numbers that eager ops or the caller need
    symbols: Mapping[str, tuple[int, str, int]]  # where each is found: an input, "value", "size" or "stride", and a dim
    owned: Mapping[int, Owned]
    static: frozenset[int]  # inputs that seldom move
    saved: frozenset[int]  # inputs that the forward lent out, whose addresses come round again
    # A backward's: what kernels expect of its inputs, and the whole graph in ATen, if that is another script.
    received: tuple[Receive, ...] = ()
    eager: Script | None = None

    @property
    def pieces(self) -> list[Piece]:
        return [stage for stage in self.stages if isinstance(stage, Piece)]

    @cached_property
    def lives(self) -> dict[int, tuple[int, int]]:
        """The first and the last stage that use each root, through any of its views."""
        roots = {stage.slot: stage.root for stage in self.stages if isinstance(stage, Show)}
        lives: dict[int, tuple[int, int]] = {}
        for time, stage in enumerate(self.stages):
            for root in (roots.get(slot, slot) for slot in stage.slots):
                lives[root] = lives.get(root, (time,))[0], time
        return lives

    @cached_property
    def exposed(self) -> dict[Piece, set[int]]:
        """The roots of each piece that an earlier op was given, and so may have freed and restored."""
        roots = {stage.slot: stage.root for stage in self.stages if isinstance(stage, Show)}
        given: set[int] = set()
        exposed = {}
        for stage in self.stages:
            if isinstance(stage, Op):
                given.update(roots.get(slot, slot) for slot in stage.slots)
            elif isinstance(stage, Piece):
                exposed[stage] = given.intersection(stage.used_roots)
        return exposed

    @cached_property
    def lending(self) -> Lending:
        """A lent root takes the smallest free lender that held it at the traced sizes, else a new one."""
        lending = Lending([], {})
        sizes: dict[int, int] = {}
        busy_until: dict[int, int] = {}

        def show(slot: int, lender: int, layout: Layout) -> None:
            if layout not in lending.layouts[lender]:
                lending.layouts[lender].append(layout)
            lending.views[slot] = lender, lending.layouts[lender].index(layout)

        for root, owned in self.owned.items():
            if owned.home in ("arena", "fresh"):
                continue
            (first, last), lender = self.lives[root], len(lending.layouts)
            if owned.home == "lent":
                free = [n for n, end in busy_until.items() if end < first and sizes[n] >= hint(owned.nbytes)]
                lender = min(free, key=sizes.__getitem__, default=lender)
                busy_until[lender] = last
            if lender == len(lending.layouts):
                lending.layouts.append([])
                sizes[lender] = hint(owned.nbytes)
            show(root, lender, owned.layout)
        for stage in self.stages:
            if isinstance(stage, Show) and stage.root in lending.views and self.owned[stage.root].home != "gradient":
                show(stage.slot, lending.views[stage.root][0], stage.layout)
        return lending
