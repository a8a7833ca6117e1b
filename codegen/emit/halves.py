"""Computes a 16-bit operand in its own type, where an instruction serves two elements. It rounds as eager does."""

from __future__ import annotations

from collections import Counter
from functools import cache

import torch

from fxpasses.codegen.emit.conversions import MANTISSA, QuickFloats, in_mantissa, shifted, source_of
from fxpasses.codegen.ir.bits import Field, Intervals, field_of
from fxpasses.codegen.ir.factors import unrounded
from fxpasses.codegen.ir.node import walk
from fxpasses.codegen.ir.values import INTEGERS, Apply, Const, Value, apply, as_float, cast, const, where

Pairs = dict[Value, list[Value]]  # for a loaded byte, the two that make up the 16 bits around it


def in_halves(operand: Value, has_ptx: bool, pairs: Pairs) -> Value:
    return _Narrowing(operand, has_ptx, pairs).rounded(cast(operand, torch.float32))


def halfword(word: Value, offset: int) -> Value:
    return cast(apply("shr", word, offset) if offset else word, torch.int16)


def of_bytes(low: Value, high: Value) -> Value:
    return (cast(low, torch.int16) & 255) | apply("shl", cast(high, torch.int16), 8)


class _Narrowing:
    def __init__(self, operand: Value, has_ptx: bool, pairs: Pairs) -> None:
        self.dtype, self.has_ptx, self.pairs = operand.dtype, has_ptx, pairs
        self.intervals, self.quick = Intervals(), QuickFloats(has_ptx)
        self.readers = Counter(child for node in walk([operand]) for child in node.children)
        self._exactly = cache(self._find_exact)

    def rounded(self, value: Value) -> Value:
        """A float32 value, rounded to the narrow type."""
        return self._exactly(value) or self._one_step(value) or self._widely(value)

    def _widely(self, value: Value) -> Value:
        return cast(self.quick(unrounded(cast(value, self.dtype))), self.dtype)

    def _one_step(self, value: Value) -> Value | None:
        if isinstance(value, Apply) and value.op in ("add", "sub", "mul"):
            left, right = (self._exactly(cast(operand, torch.float32)) for operand in value.args)
            return left and right and apply(value.op, left, right)
        return None

    def _find_exact(self, value: Value) -> Value | None:
        """A float32 value in the narrow type, if that surely holds it."""
        is_whole = max(map(abs, self.intervals[value])) <= 2 << MANTISSA[self.dtype]
        number, offset = shifted(value, self.intervals) if is_whole else (None, 0)
        if number and (field := field_of(source_of(number, self.intervals))) and (own := self._of_field(field, offset)):
            return own
        match value:
            case Const():
                return narrow if (narrow := const(value.value, self.dtype)).value == value.value else None
            case Apply("where", _, (test, then, otherwise)):
                first, second = self._exactly(then), self._exactly(otherwise)
                return first and second and where(test, first, second)
            case Apply("cast", _, (Apply("where", self.dtype, (test, *cases)),)):
                return where(test, *(self.rounded(cast(case, torch.float32)) for case in cases))
            case Apply("cast", _, (Apply("cast", self.dtype, (source,)) as narrow,)):
                # The compiler may skip a rounding between two narrow steps, and one that is read again could be meant.
                is_shared = max(self.readers[node] for node in (value, narrow, source)) > 1
                return cast(self.quick(source), self.dtype) if is_shared else self.rounded(source)
            case Apply("cast", _, (narrow,)) if narrow.dtype == self.dtype:
                return self._looked_up(value) or self._widely(value)
            case Apply("cast", _, (Apply(_, dtype, args) as integer,)) if is_whole and dtype in INTEGERS:
                is_small = all(max(map(abs, self.intervals[arg])) <= 1 << 15 for arg in args)
                step = self._one_step(integer) if is_small and dtype.itemsize >= 4 else None  # so it does not wrap
                return step or self._widely(value)
        return (self._one_step(value) or self._widely(value)) if is_whole else None

    def _of_field(self, field: Field, offset: int) -> Value | None:
        """As `QuickFloats` does it, in the mantissa of a float of 16 bits."""
        mantissa, (word, at) = MANTISSA[self.dtype], self._halfword(field)
        if field.width > mantissa or at + field.width > 16:
            return None
        place = at % (mantissa // field.width * field.width)  # so that several fields share a shift
        place *= place + field.width <= mantissa
        mask, flip, excess = in_mantissa(field, place, self.dtype)
        excess -= offset
        if const(excess, self.dtype).value != excess:
            return None
        if self.has_ptx:
            bits = apply("shr_and_xor", word, at - place, mask, flip)
        else:
            bits = (apply("shr", word, at - place) & mask) ^ flip
        return as_float(bits, self.dtype) - excess

    def _looked_up(self, value: Value) -> Value | None:
        table = self.quick.table_of(value)
        if not table or not (field := field_of(source_of(table.number, self.intervals))) or field.signed:
            return None
        word, at = self._halfword(field)
        if at + field.width > 16:
            return None
        entry = table.entry((1 << field.width) - 1)  # so that the bits above the field make no difference
        return where(table.mask, Apply("from_lanes", self.dtype, (entry, word, const(at, torch.int16))), 0)

    def _halfword(self, field: Field) -> tuple[Value, int]:
        if pair := self.pairs.get(field.load):
            return of_bytes(*map(self.quick, pair)), field.offset + 8 * pair.index(field.load)
        return halfword(self.quick(field.load), field.offset // 16 * 16), field.offset % 16
