"""The general fold: a loop that carries several running values from one turn to the next.

It works on tiles. Each turn takes a block of the long axis, and a Reduce or a Dot over that block's lanes updates the
running values. A store whose value varies along the turn is made in every turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.codegen.ir.index import Axis, Index, constant
from fxpasses.codegen.ir.node import Node
from fxpasses.codegen.ir.values import Fold, Value, const, position

Step = Callable[[Index, Sequence[Value]], Sequence[Value]]  # from the turn and the running values, the next ones
Running = tuple[Value, tuple[Axis, ...]]  # the first value, and the axes of the tile that later ones vary along


@dataclass(frozen=True, eq=False, repr=False)
class Carried(Value):
    """A running value as a turn finds it."""

    turn: Axis
    slot: int
    along: tuple[Axis, ...]
    dtype: torch.dtype

    def free_axes(self) -> frozenset[Axis]:
        return frozenset((self.turn, *self.along))

    def __repr__(self) -> str:
        return f"{self.turn.name}_{self.slot}"


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Fold):
    """Takes the turns range(first, stop, stride), which lie within the axis. Only a Final reads it."""

    axis: Axis
    first: Value
    stop: Value
    stride: int
    carried: tuple[Carried, ...]
    starts: tuple[Value, ...]
    updates: tuple[Value, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.first, self.stop, *self.starts, *self.updates

    def free_axes(self) -> frozenset[Axis]:
        return super().free_axes().difference(*(each.along for each in self.carried))

    def rebuild(self, *children: Any) -> Loop:
        first, stop, *values = children
        count = len(self.carried)
        return Loop(self.axis, first, stop, self.stride, self.carried, tuple(values[:count]), tuple(values[count:]))

    def __repr__(self) -> str:
        return self.axis.name


@dataclass(frozen=True, eq=False, repr=False)
class Final(Value):
    """A running value after the last turn."""

    loop: Loop
    slot: int
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.loop,)

    def free_axes(self) -> frozenset[Axis]:
        return self.loop.axes.union(self.loop.carried[self.slot].along)

    def rebuild(self, *children: Any) -> Value:
        return Final(children[0], self.slot, self.dtype)

    def __repr__(self) -> str:
        return f"last({self.loop.carried[self.slot]})"


def fold(
    turn: Axis, running: Sequence[Running], step: Step, bounds: tuple[Value, Value] | None = None, stride: int = 1
) -> list[Running]:
    """The running values after the turns within `bounds`, or after all of them. Another fold can go on from there."""
    starts, shapes = zip(*running, strict=True)
    if bounds is None and turn.extent == 1:
        return list(zip(step(constant(0), starts), shapes, strict=True))
    first, stop = bounds or (const(0, torch.int64), position(constant(turn.extent)))
    carried = tuple(Carried(turn, slot, along, start.dtype) for slot, (start, along) in enumerate(running))
    loop = Loop(turn, first, stop, stride, carried, starts, tuple(step(turn.index, carried)))
    return [(Final(loop, each.slot, each.dtype), each.along) for each in carried]
