"""Which rows of an Attention step one program takes, and which blocks of columns it visits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fxpasses.codegen.ir.attention import Attention, Listing
from fxpasses.codegen.ir.index import Axis, Index, constant, index_of
from fxpasses.codegen.ir.loops import Running, fold
from fxpasses.codegen.ir.node import Rewriter
from fxpasses.codegen.ir.placement import Placement
from fxpasses.codegen.ir.sizes import Size, ceil_div, hint, known_le, normal, product, quotient
from fxpasses.codegen.ir.steps import Dim, Kernel, Store, Tiled
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import (
    FALSE,
    TRUE,
    Dot,
    Load,
    Substitution,
    Value,
    apply,
    below,
    cast,
    const,
    indirect,
    position,
    varying,
)

Bounds = tuple[Value, Value]  # the first turn, and one past the last

_MOST_HEADS_ABREAST = 32
FEW_QUERIES = 32  # up to here, the heads of a group share a tile


def packed_heads(step: Attention) -> int:
    """How many heads have their rows in one tile, and so load their keys and values once."""
    in_one_block = all(known_le(step.rows.extent, listing.height) for listing in step.listings)
    packs = step.softmax and in_one_block and hint(step.rows.extent) <= FEW_QUERIES
    return step.group.extent if step.group and packs else 1


@dataclass(frozen=True)
class Block:
    """The tile of pairs that one turn takes."""

    turn: Index
    formula: Callable[[Value], Value]  # places one of the step's
    exists: Value  # for each lane
    shown: Value


class RowTile:
    def __init__(self, step: Attention, tiling: Tiling, shares: int) -> None:
        step = step.map(Substitution({step.rows: constant(0)})) if step.rows.extent == 1 else step
        self.step, self.tiling, self.shares = step, tiling, shares
        self.i, self.j = Axis("i", tiling.block_m), Axis("j", tiling.block_n)
        self.share = index_of(Axis("share", shares))
        heads, length, size = packed_heads(step), step.rows.extent, tiling.block_m
        self.packed = [step.group] if step.group and heads > 1 else []
        # A tile lies within one block of a listing.
        height = next((each.height for each in step.listings if not known_le(length, each.height)), None)
        is_even = height is None or quotient(height, size) is not None
        count = ceil_div(length * heads, size) if is_even else normal(ceil_div(length, height) * ceil_div(height, size))
        self.tiles = Axis("tile", count)
        # Under a causal mask the last queries have the most work, so they start first.
        tile = index_of(self.tiles)
        tile = tile * -1 + (count - 1) if type(count) is int and step.op != "flex_keys" else tile
        self.block = constant(0) if height is None else tile // ceil_div(height, size)
        start = tile * size if is_even else tile % ceil_div(height, size) * size
        in_block = TRUE if is_even else below(start + self.i.index, height)
        start = start if is_even else start + self.block * height
        row = start + self.i.index
        self.first_row, self.last_row = start // heads, (start + (size - 1)) // heads
        self.exists = in_block & below(row, normal(length * heads))
        at = {step.rows: row // heads} | dict.fromkeys(self.packed, row % heads)
        self.rows = Placement(at, {step.rows: self.exists})

    @property
    def turns(self) -> Size:
        return ceil_div(self.step.columns.extent, self.tiling.block_n)

    def columns(self, at: Index, exists: Value = TRUE) -> Placement:
        axis = self.step.columns
        return Placement({axis: at}, {axis: exists & below(at, axis.extent)})

    def dot(self, axis: Axis, left: Value, right: Value, *spans: Axis) -> Dot:
        return Dot(axis, varying(left, self.i, axis), varying(right, self.j, axis, *spans), self.tiling)

    def sweep(
        self,
        running: Sequence[Running],
        take: Callable[[Block, Sequence[Value]], Sequence[Value]],
        bounds: Bounds | None = None,
        outer: Placement | None = None,
    ) -> list[Running]:
        """Folds `take` over this program's share of the columns."""
        rows = self.rows | (outer or Placement())
        with_tiling = Rewriter(lambda n: self.dot(n.axis, n.left, n.right) if isinstance(n, Dot) else n)

        def block(turn: Index, columns: Placement, all_shown: bool) -> Block:
            exists, place = columns.exists[self.step.columns], rows | columns
            shown = exists if all_shown else exists & place(self.step.shown)
            return Block(turn, lambda value: with_tiling(place(value)), exists, shown)

        def in_order(turn: Index, values: Sequence[Value]) -> Sequence[Value]:
            return take(block(turn, self.columns(turn * self.j.extent + self.j.index), False), values)

        def listed(number: int, listing: Listing, running: Sequence[Running]) -> list[Running]:
            length, slots = self.step.columns.extent, listing.slot.extent
            parts = ceil_div(length if known_le(length, listing.width) else listing.width, self.j.extent)
            place = rows | Placement(
                {listing.block: self.block}, {listing.block: below(self.block, listing.block.extent)}
            )

            def step(turn: Index, values: Sequence[Value]) -> Sequence[Value]:
                entry = (place | Placement({listing.slot: turn // parts}))(listing.entry)
                within = turn % parts * self.j.extent + self.j.index
                at = indirect(entry, ceil_div(length, listing.width), FALSE) * listing.width + within
                return take(block(turn, self.columns(at, below(within, listing.width)), listing.all_shown), values)

            count = apply("min", cast(place(listing.count), torch.int64), position(constant(slots)))
            stop = count * position(constant(parts))
            return fold(
                Axis(f"t{number}", normal(slots * parts)), running, step, (position(self.share), stop), self.shares
            )

        for number, listing in enumerate(self.step.listings):
            running = listed(number, listing, running)
        if self.step.listings:
            return list(running)
        if bounds is None and self.shares > 1:
            bounds = position(self.share), position(constant(self.turns))
        return fold(Axis("t", self.turns), running, in_order, bounds, self.shares)

    def zeros(self, *axes: Axis) -> Running:
        return const(0, torch.float32), (self.i, *axes)

    def store(self, place: Load, value: Value) -> Store:
        index = Substitution(self.rows.at)(place.index)
        return Store(place.buffer, index, cast(value, place.dtype), self.exists)

    def kernel(self, stores: Sequence[Store]) -> Tiled:
        outer = [axis for axis in self.step.batch if axis not in self.packed]
        inner: list[Axis] = []
        # A few heads take their tiles side by side, so that the longest programs of all of them start first.
        while outer and type(side_by_side := product(a.extent for a in (outer[-1], *inner))) is int:
            if side_by_side > _MOST_HEADS_ABREAST:
                break
            inner.insert(0, outer.pop())
        grid = [*outer, self.tiles, *inner, *self.share.axes]
        dims = (*(Dim(axis, 1, None) for axis in grid), Dim(self.i, self.i.extent, 0))
        kernel = Kernel(tuple(dim.axis for dim in dims), tuple(stores), self.step.ops)
        return Tiled(kernel, dims, self.tiling.warps, tiling=self.tiling, lane=self.j)
