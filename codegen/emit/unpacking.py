"""Writes the tiles of a product whose left operand has several numbers along K in a word, for the matrix unit.

The sum may take K in any order. So a tile has the first number of every 16 bits, then every second one, and a thread
unpacks what it holds straight into the registers that the matrix unit reads. Triton keeps it there only if the tile is
made of loads and constants alone, so the places within 16 bits are unrolled. The right operand gets the same order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from fxpasses.codegen.emit.halves import Pairs, halfword, in_halves
from fxpasses.codegen.emit.operands import Operands, is_plain
from fxpasses.codegen.ir.bits import unchecked
from fxpasses.codegen.ir.factors import is_finite_past_the_end, without_exact_roundings
from fxpasses.codegen.ir.index import Axis, Index, constant, dense_strides, digits_of, weighted_sum
from fxpasses.codegen.ir.masks import simplified
from fxpasses.codegen.ir.node import Rewriter, find, walk
from fxpasses.codegen.ir.placement import Placement
from fxpasses.codegen.ir.sizes import hint, quotient
from fxpasses.codegen.ir.steps import Dim
from fxpasses.codegen.ir.values import HALVES, INTEGERS, Load, Substitution, Value, below, varying, where

_MOST_PLACES = 32
_LEAST_AHEAD = 4  # the bytes that a thread can fetch ahead of their use


def unpacked(
    out: Operands, left: Value, right: Value, rows: Dim, columns: Dim, k: Dim, threads: int
) -> tuple[str, str] | None:
    if left.dtype not in HALVES or is_plain(left):
        return None
    value, digits = out.in_digits(left, k)
    if not is_finite_past_the_end(left, k.axis):
        value = where(below(out.start_of(k) + _within(digits), k.axis.extent), value, 0)
    whole = [load for load in find(Load, [value]) if {rows.axis, digits[0]} <= load.axes]
    stored = [load for load in whole if load.dtype in INTEGERS and set(whole).isdisjoint(find(Load, load.children))]
    if (words := max(stored, key=lambda load: len(load.axes), default=None)) is None:
        return None
    places = [digit for digit in digits if digit not in words.axes]
    if not 1 < _count(places) <= min(_MOST_PLACES, k.block // 4):
        return None
    tile = _Tile(out, value, words, digits, places, rows)
    return tile.left(threads), tile.right(right, k, columns)


class _Tile:
    """A block of K has `digits`. Those of `places` are unrolled into `cases`, and the `rest` make up their `lanes`."""

    def __init__(
        self, out: Operands, value: Value, words: Load, digits: list[Axis], places: list[Axis], rows: Dim
    ) -> None:
        self.out, self.digits, self.places, self.rows = out, digits, places, rows
        self.rest = [digit for digit in digits if digit not in places]
        self.lanes = self._new_lanes(_count(self.rest))
        joined = Substitution(digits_of(self.lanes.axis, self.rest))
        self.cases, words = _cases(joined(value), places), joined(words)
        pairs = self._join_bytes(words) if words.dtype.itemsize == words.index.stride(self.lanes.axis) == 1 else {}
        self.cases = [in_halves(unchecked(without_exact_roundings()(case)), out.has_ptx, pairs) for case in self.cases]
        if words.dtype == torch.int32:
            self._split_words(words)

    def _new_lanes(self, extent: int) -> Dim:
        self.out.declare(dim := Dim(Axis(self.out.fresh("d"), extent), extent, 1), None)
        return dim

    def _split_digit(self, digit: Axis, inner: int) -> tuple[Axis, Axis]:
        parts = Axis(digit.name + "o", digit.extent // inner), Axis(digit.name + "i", inner)
        self.digits[self.digits.index(digit) : self.digits.index(digit) + 1] = parts
        return parts

    def _join_bytes(self, words: Load) -> Pairs:
        """Makes two neighbouring lanes one."""
        self.rest[-1], odd = self._split_digit(self.rest[-1], 2)
        self.places.append(odd)
        before, self.lanes = self.lanes, self._new_lanes(self.lanes.block // 2)
        paired = Substitution({before.axis: self.lanes.axis.index * 2 + odd.index})
        self.cases = [each for case in self.cases for each in _cases(paired(case), [odd])]
        pair = _cases(paired(words), [odd])
        self.out.define(pair, f"tl.split(tl.reshape({self.out(words)}, {[self.rows.block, self.lanes.block, 2]}))")
        return dict.fromkeys(pair, pair)

    def _split_words(self, words: Load) -> None:
        """Makes each lane two, if the halves of a word are read alike."""
        low, high, half = halfword(words, 0), halfword(words, 16), len(self.cases) // 2
        if list(map(Rewriter(known={low: high}), self.cases[:half])) == self.cases[half:]:
            upper, self.places[0] = self._split_digit(self.places[0], self.places[0].extent // 2)
            self.rest.append(upper)
            before, self.lanes = self.lanes, self._new_lanes(self.lanes.block * 2)
            doubled = Substitution({before.axis: self.lanes.axis.index // 2})
            self.cases = list(map(doubled, self.cases[:half]))
            self.out.define([doubled(low)], f"tl.interleave({self.out(low)}, {self.out(high)})")

    def left(self, threads: int) -> str:
        out, lanes = self.out, self.lanes.axis
        for load in (node for node in walk(self.cases, lambda node: node not in out.names) if isinstance(node, Load)):
            if load not in out.names and is_plain(load) and lanes in load.axes and not load.index.stride(lanes):
                out.define([load], self._by_groups(load, threads))
        return _beside([out.spread(out(case), case.axes, case.axes | {self.rows.axis, lanes}) for case in self.cases])

    def _by_groups(self, load: Load, threads: int) -> str:
        """The tile of what several lanes share, such as a scale.

        A load that Triton cannot fetch ahead forces its layout on the whole operand, unless it has fewer elements than
        there are threads. So a small one is repeated until each thread has enough, or else made a column at a time.
        """
        out, rows, lanes = self.out, self.rows, self.lanes
        value, digits = out.in_digits(load, rows, lanes)
        assert isinstance(value, Load)
        if (inner := digits[-1]) in value.axes:
            return out.flattened(value, digits, rows, lanes)
        enough = max(_LEAST_AHEAD // load.dtype.itemsize, 1)
        in_a_row = next((digit.extent for digit in digits if value.index.stride(digit) == 1), 1)
        steps = [stride for atom, stride in value.index.terms if stride != 1 or atom not in digits]
        if any(quotient(n, enough) is None for n in (in_a_row, value.index.constant, *steps)):
            starts = (Substitution({lanes.axis: constant(i)})(load) for i in range(0, lanes.block, inner.extent))
            return _beside([f"tl.broadcast_to({out(start)}, {[rows.block, inner.extent]})" for start in starts])
        if (copies := min(enough * threads // _count([d for d in digits if d in value.axes]), inner.extent)) > 1:
            digits[-1:] = Axis(out.fresh("d"), copies), Axis(out.fresh("d"), inner.extent // copies)
            value = value.rebuild(value.index, varying(value.mask, digits[-2]))
        return out.flattened(value, digits, rows, lanes)

    def right(self, operand: Value, k: Dim, columns: Dim) -> str:
        """It is loaded in the order in which it lies in memory, and then turned."""
        out, start, within = self.out, self.out.start_of(k), _within(self.digits)
        first = next(iter(find(Load, [Substitution({k.axis: start + within})(operand)])), None)
        stored = sorted(self.digits, key=lambda digit: -abs(hint(first.index.stride(digit))) if first else 0)
        if (steps := Dim(Axis("step", k.block), k.block, 0)).axis not in out.names:  # two products may share the load
            out.declare(steps, None)
        at = start + Substitution(digits_of(steps.axis, stored))(within)
        value = Placement({k.axis: at}, {k.axis: (exists := below(at, k.axis.extent))})(operand)
        tile = out.tile(value if is_plain(operand) else where(exists, value, 0), steps, columns, steps.axis)
        apart = f"tl.reshape({tile}, {[*(digit.extent for digit in stored), columns.block]})"
        order = [*map(stored.index, self.places + self.rest), len(stored)]
        return f"tl.reshape(tl.permute({apart}, {order}), {[k.block, columns.block]})"


def _count(digits: Sequence[Axis]) -> int:
    return math.prod(digit.extent for digit in digits)


def _within(digits: Sequence[Axis]) -> Index:
    return weighted_sum(digits, dense_strides([digit.extent for digit in digits]))


def _cases(value: Value, digits: Sequence[Axis]) -> list[Value]:
    every = itertools.product(*(map(constant, range(digit.extent)) for digit in digits))
    return [Rewriter(simplified)(Substitution(dict(zip(digits, at, strict=True)))(value)) for at in every]


def _beside(tiles: Sequence[str]) -> str:
    half = len(tiles) // 2
    return f"prelude.beside({_beside(tiles[:half])}, {_beside(tiles[half:])})" if half else tiles[0]
