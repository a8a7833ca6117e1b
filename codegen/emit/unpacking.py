"""Writes a left operand that has several numbers in a word, for the matrix unit.

A product may take K in any order, and its rows too. So a tile has the first number of every 16 bits, then every second
one, and a thread unpacks what it holds straight into the registers that the matrix unit reads. Triton keeps it there
only if the tile is made of loads and constants alone, so the places within 16 bits are unrolled.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from fxpasses.codegen.emit.halves import Pairs, halfword, in_halves, of_bytes
from fxpasses.codegen.emit.operands import Operands, is_plain
from fxpasses.codegen.ir.bits import MOST_IN_A_WORD, unchecked
from fxpasses.codegen.ir.factors import is_finite_past_the_end, without_exact_roundings
from fxpasses.codegen.ir.index import Axis, Div, Index, Mod, constant, digits_of, flat_index, with_split
from fxpasses.codegen.ir.masks import simplified
from fxpasses.codegen.ir.node import Node, Rewriter, find, walk
from fxpasses.codegen.ir.placement import Placement
from fxpasses.codegen.ir.sizes import hint, quotient
from fxpasses.codegen.ir.steps import Dim
from fxpasses.codegen.ir.values import HALVES, INTEGERS, Load, Substitution, Value, below, varying, where

_LEAST_AHEAD = 4  # the bytes that a thread can fetch ahead of their use
_WARP_ROWS = 8  # a warp's threads hold this many rows, and each also holds the row that many further down


def unpacked(out: Operands, operand: Value, along: Dim, other: Dim, warps: int) -> Unpacked | None:
    """The operand, if the numbers of a word are neighbours `along` K or along its rows."""
    if operand.dtype not in HALVES or is_plain(operand):
        return None
    value, digits = out.in_digits(operand, along)
    whole = [load for load in find(Load, [value]) if {other.axis, digits[0]} <= load.axes]
    stored = [load for load in whole if load.dtype in INTEGERS and set(whole).isdisjoint(find(Load, load.children))]
    if (words := max(stored, key=lambda load: hint(load.buffer.nbytes), default=None)) is None:
        return None
    rest = [digit for digit in digits if digit in words.axes]
    if not 1 < along.block // _count(rest) <= MOST_IN_A_WORD or _count(rest) < 4:
        return None
    if along.place == 0:  # then the places must fall in a thread's own rows, and not in those of other threads
        has_room = _count(rest) * words.dtype.itemsize // 2 >= _WARP_ROWS * max(warps, 4)
        if not has_room or words.index.stride(rest[-1]) != 1 or out.edge_of(operand, other.axis, is_left=True):
            return None
    elif not is_finite_past_the_end(operand, along.axis):
        value = where(below(out.start_of(along) + flat_index(digits), along.axis.extent), value, 0)
    return Unpacked(out, value, words, digits, along, other)


class Unpacked:
    """A block has `digits`. Those of `places` are unrolled into `cases`, and the `rest` make up their `lanes`."""

    def __init__(self, out: Operands, value: Value, words: Load, digits: list[Axis], along: Dim, other: Dim) -> None:
        self.out, self.digits, self.along, self.other = out, digits, along, other
        self.places, self.rest = ([d for d in digits if (d in words.axes) == kept] for kept in (False, True))
        self.lanes = self._new_lanes(_count(self.rest))
        joined = Substitution(digits_of(self.lanes.axis, self.rest))
        self.cases, words = _cases(joined(value), self.places), joined(words)
        pairs = self._join_bytes(words) if words.dtype.itemsize == words.index.stride(self.lanes.axis) == 1 else {}
        self.cases = [in_halves(unchecked(without_exact_roundings()(case)), out.has_ptx, pairs) for case in self.cases]
        if words.dtype == torch.int32 and len(self.cases) > 2:
            self._split_words(words)

    def _new_lanes(self, extent: int) -> Dim:
        self.out.declare(dim := Dim(Axis(self.out.fresh("d"), extent), extent, self.along.place), None)
        return dim

    def _split_digit(self, digit: Axis, inner: int) -> tuple[Axis, Axis]:
        parts = Axis(digit.name + "o", digit.extent // inner), Axis(digit.name + "i", inner)
        self.digits = with_split(self.digits, digit, *parts)
        return parts

    def _join_bytes(self, words: Load) -> Pairs:
        """Makes two neighbouring lanes one."""
        self.rest[-1], odd = self._split_digit(self.rest[-1], 2)
        self.places.append(odd)
        before, self.lanes = self.lanes, self._new_lanes(self.lanes.block // 2)
        paired = [Substitution({before.axis: self.lanes.axis.index * 2 + i}) for i in (0, 1)]
        self.cases = [each(case) for case in self.cases for each in paired]
        pair = self._load_pair(words, before)
        return dict.fromkeys(pair, pair)

    def _load_pair(self, load: Load, twice: Dim) -> list[Value]:
        """The even and the odd bytes of a load along twice as many lanes."""
        pair = [Substitution({twice.axis: self.lanes.axis.index * 2 + i})(load) for i in (0, 1)]
        if self.along.place:
            apart = f"tl.reshape({self.out(load)}, {[self.other.block, self.lanes.block, 2]})"
        else:
            apart = f"tl.permute(tl.reshape({self.out(load)}, {[self.lanes.block, 2, self.other.block]}), 0, 2, 1)"
        self.out.define(pair, f"tl.split({apart})")
        return pair

    def _split_words(self, words: Load) -> None:
        """Makes each lane two, if one bit of a place says which half of a word is read, and changes only offsets."""
        upper = Axis("upper", 2)
        every = (load for load in find(Load, self.cases) if load.dtype == torch.int32)
        halves = {halfword(load, 16 * i): _part(load, torch.int16, constant(i)) for load in every for i in (0, 1)}
        cases = list(map(Rewriter(known=halves), self.cases))
        for i, place in enumerate(self.places):
            for inner in (1 << bit for bit in range(place.extent.bit_length() - 1)):
                step = inner * _count(self.places[i + 1 :])
                merged = [_either(case, cases[j + step], upper) for j, case in enumerate(cases) if not j & step]
                if not all(merged):
                    continue
                above, middle = self._split_digit(place, 2 * inner)
                bit, beneath = self._split_digit(middle, inner)
                self.places[i : i + 1], self.rest = (above, beneath), [*self.rest, bit]
                before, self.lanes = self.lanes, self._new_lanes(self.lanes.block * 2)
                doubled = Substitution(digits_of(self.lanes.axis, [before.axis, upper]))
                self.cases = list(map(doubled, merged))
                self._load_halves(words, doubled(_part(words, torch.int16, upper.index)))
                return

    def _load_halves(self, words: Load, halves: Load) -> None:
        """Loaded as they are, Triton might turn them on their way to shared memory, two bytes at a time."""
        if self.along.place:
            text = f"tl.interleave({self.out(halfword(words, 0))}, {self.out(halfword(words, 16))})"
        else:
            twice, odd = self._new_lanes(2 * self.lanes.block), Axis("odd", 2)
            load = Substitution(digits_of(twice.axis, [self.lanes.axis, odd]))(_part(halves, torch.uint8, odd.index))
            text = self.out(of_bytes(*self._load_pair(load, twice)))
        self.out.define([halves], text)

    def tile(self, warps: int) -> str:
        out, (down, across) = self.out, (self.other, self.lanes) if self.along.place else (self.lanes, self.other)
        for load in (node for node in walk(self.cases, lambda node: node not in out.names) if isinstance(node, Load)):
            is_divided = any(isinstance(atom, Div | Mod) and across.axis in atom.axes for atom in load.index.children)
            if load not in out.names and is_plain(load) and is_divided:
                out.define([load], _by_groups(out, load, down, across, 32 * warps))
        tiles = [out.spread(out(case), case.axes, case.axes | {down.axis, across.axis}) for case in self.cases]
        if self.along.place == 0:
            tiles = [f"prelude.above({a}, {b}, {_WARP_ROWS})" for a, b in zip(tiles[::2], tiles[1::2], strict=True)]
        return _joined(tiles, "beside" if self.along.place else "above")

    def reordered(self, operand: Value, columns: Dim) -> str:
        """The right operand's tile, with K in this one's order. It is loaded as it lies in memory, and then turned."""
        out, k, start, within = self.out, self.along, self.out.start_of(self.along), flat_index(self.digits)
        first = next(iter(find(Load, [Substitution({k.axis: start + within})(operand)])), None)
        stored = sorted(self.digits, key=lambda digit: -abs(hint(first.index.stride(digit))) if first else 0)
        if (steps := Dim(Axis("step", k.block), k.block, 0)).axis not in out.names:  # two products may share the load
            out.declare(steps, None)
        at = start + Substitution(digits_of(steps.axis, stored))(within)
        value = Placement({k.axis: at}, {k.axis: (exists := below(at, k.axis.extent))})(operand)
        value = value if is_plain(operand) and k.axis in operand.axes else where(exists, value, 0)
        tile = out.tile(value, steps, columns, steps.axis)
        return _permuted(tile, stored, self.places + self.rest, columns)

    def restored(self, result: str, columns: Dim) -> str:
        """The product's result, with its rows back in their order."""
        extents = len(self.cases) // 2, self.lanes.block // _WARP_ROWS, 2, _WARP_ROWS
        a, b, c, d = (Axis(name, extent) for name, extent in zip("abcd", extents, strict=True))
        by_cases = _permuted(result, [a, b, c, d], [a, c, b, d], columns)
        return _permuted(by_cases, self.places + self.rest, self.digits, columns)


def _by_groups(out: Operands, load: Load, down: Dim, across: Dim, threads: int) -> str:
    """The tile of what neighbours along K share, such as a scale.

    A load that Triton cannot fetch ahead forces its layout on the whole operand, unless it has fewer elements than
    there are threads. So a small one is repeated until each thread has enough, or else made a column at a time.
    """
    value, digits = out.in_digits(load, down, across)
    assert isinstance(value, Load)
    if (inner := digits[-1]) in value.axes:
        return out.flattened(value, digits, down, across)
    enough = max(_LEAST_AHEAD // load.dtype.itemsize, 1)
    in_a_row = next((digit.extent for digit in digits if value.index.stride(digit) == 1), 1)
    steps = [stride for atom, stride in value.index.terms if stride != 1 or atom not in digits]
    if any(quotient(n, enough) is None for n in (in_a_row, value.index.constant, *steps)):
        starts = (out.start_of(across) + i for i in range(0, across.block, inner.extent))
        columns = (Placement({across.axis: at}, {across.axis: below(at, across.axis.extent)})(load) for at in starts)
        return _joined([f"tl.broadcast_to({out(each)}, {[down.block, inner.extent]})" for each in columns], "beside")
    if (copies := min(enough * threads // _count([d for d in digits if d in value.axes]), inner.extent)) > 1:
        digits[-1:] = Axis(out.fresh("d"), copies), Axis(out.fresh("d"), inner.extent // copies)
        value = value.rebuild(value.index, varying(value.mask, digits[-2]))
    return out.flattened(value, digits, down, across)


def _count(digits: Sequence[Axis]) -> int:
    return math.prod(digit.extent for digit in digits)


def _cases(value: Value, digits: Sequence[Axis]) -> list[Value]:
    every = itertools.product(*(map(constant, range(digit.extent)) for digit in digits))
    return [Rewriter(simplified)(Substitution(dict(zip(digits, at, strict=True)))(value)) for at in every]


def _part(load: Load, dtype: torch.dtype, which: Index) -> Load:
    return Load(load.buffer, dtype, load.index * (load.dtype.itemsize // dtype.itemsize) + which, load.mask)


def _either(first: Value, second: Value, bit: Axis) -> Value | None:
    """A formula that is the first where the bit is 0 and the second where it is 1, if only their offsets differ."""

    @cache
    def merge(a: Node, b: Node) -> Any:
        if a is b:
            return a
        if isinstance(a, Index) and isinstance(b, Index):
            return a + bit.index * (b.constant - a.constant) if a.terms == b.terms else None
        if type(a) is not type(b) or len(a.children) != len(b.children) or a.rebuild(*b.children) is not b:
            return None
        children = list(map(merge, a.children, b.children))
        return a.rebuild(*children) if all(children) else None

    return merge(first, second)


def _permuted(tile: str, before: Sequence[Axis], after: Sequence[Axis], columns: Dim) -> str:
    apart = f"tl.reshape({tile}, {[*(digit.extent for digit in before), columns.block]})"
    order = [*map(before.index, after), len(before)]
    return f"tl.reshape(tl.permute({apart}, {order}), {[_count(before), columns.block]})"


def _joined(tiles: Sequence[str], how: str) -> str:
    half = len(tiles) // 2
    return f"prelude.{how}({_joined(tiles[:half], how)}, {_joined(tiles[half:], how)})" if half else tiles[0]
