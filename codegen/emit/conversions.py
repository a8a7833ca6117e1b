"""Turns small integers into floats with logic and an addition. The instruction for it has an eighth of their rate."""

from __future__ import annotations

from collections.abc import Set

import torch

from fxpasses.codegen.ir.bits import Field, Intervals, field_of
from fxpasses.codegen.ir.index import Index
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.sizes import quotient
from fxpasses.codegen.ir.values import (
    FALSE,
    INTEGERS,
    TRUE,
    Apply,
    Below,
    Const,
    Indirect,
    Load,
    Value,
    apply,
    cast,
    const,
    indirect,
    where,
)

_WARP = 32
_MANTISSA = 23
_UNIT_EXPONENT = 150  # that of the floats whose last bit counts 1


class QuickFloats(Rewriter):
    """Every result is exact. A field is taken from the 32-bit word around it, if the `whole` of that is loaded."""

    def __init__(self, has_ptx: bool, whole: Set[Load] = frozenset()) -> None:
        super().__init__()
        self.has_ptx, self.whole, self.intervals = has_ptx, whole, Intervals()

    def visit(self, node: Node) -> Node:
        if not isinstance(node, Value) or node.dtype != torch.float32:
            return super().visit(node)
        number, offset = _shifted(node, self.intervals)
        if number is not None and max(map(abs, self.intervals[number])) < 1 << 21:
            return self._of_integer(number, offset)
        return (self.has_ptx and self._looked_up(node)) or super().visit(node)

    def _looked_up(self, value: Value) -> Value | None:
        """Each thread of a warp holds one entry of a small table, and hands it to those that ask."""
        load = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
        match load:
            case Load(index=Index(first, ((Indirect(number, int(size), checked), stride),))) if size <= _WARP:
                if checked is FALSE and 0 <= self.intervals[number][0] <= self.intervals[number][1] < size:
                    own = indirect(apply("lane", const(0, torch.int32)), size, FALSE) * stride + first
                    entry = cast(Load(load.buffer, load.dtype, own, TRUE), torch.float32)
                    asked = Apply("from_lane", torch.float32, (entry, cast(self(number), torch.int32)))
                    return where(self(load.mask), asked, 0)
        return None

    def _of_integer(self, number: Value, offset: int) -> Value:
        if isinstance(number, Apply) and number.op == "where" and isinstance(test := number.args[0], Below):
            return where(test, *(self._of_integer(case, offset) for case in number.args[1:]))
        if (
            isinstance(number, Apply)
            and number.op == "cast"
            and self.intervals[number] == self.intervals[number.args[0]]
        ):
            if number.args[0].dtype in INTEGERS:
                return self._of_integer(number.args[0], offset)
        if (field := field_of(number)) and field.width <= 16:
            return self._of_field(field, offset)
        middle = 3 << (_MANTISSA - 1)
        bits = cast(self(number), torch.int32) + ((_UNIT_EXPONENT - 1 << _MANTISSA) + middle)
        return apply("as_float", bits) + (offset - middle)

    def _of_field(self, field: Field, offset: int) -> Value:
        """The field stays where it is, in the mantissa of a float whose exponent makes its lowest bit count 1."""
        word, at = self._word(field)
        if at + field.width > _MANTISSA:
            down = 16 if at >= 16 else at
            word, at = apply("shr", word, down), at - down
        half = field.signed << (field.width - 1)  # with its sign bit flipped, a field is this much too large
        mask, flip = ((1 << field.width) - 1) << at, (_UNIT_EXPONENT - at << _MANTISSA) | (half << at)
        bits = apply("and_xor", word, mask, flip) if self.has_ptx else (word & mask) ^ flip
        return apply("as_float", bits) + (offset - half - (1 << (_MANTISSA - at)))

    def _word(self, field: Field) -> tuple[Value, int]:
        """The compiler sees that the parts came from one register, and so spends nothing on joining them."""
        load, bits = field.load, 8 * field.load.dtype.itemsize
        if bits == 64:
            return cast(apply("shr", self(load), field.offset), torch.int32), 0
        count = 32 // bits
        place = load.index.constant % count if type(load.index.constant) is int else 0
        parts = [Load(load.buffer, load.dtype, load.index + (i - place), load.mask) for i in range(count)]
        is_aligned = all(quotient(stride, count) is not None for _, stride in load.index.terms)
        if count == 1 or not is_aligned or not self.whole >= set(parts):
            return cast(self(load), torch.int32), field.offset
        word, *others = (cast(self(part), torch.int32) & ((1 << bits) - 1) for part in parts)
        for i, other in enumerate(others, 1):
            word = word | apply("shl", other, i * bits)
        return word, field.offset + place * bits


def _shifted(node: Node, intervals: Intervals) -> tuple[Value | None, int]:
    """An integer and a constant whose sum the node is."""
    match node:
        case Apply("cast", torch.float32, (number,)) if number.dtype in INTEGERS:
            inner, offset = _shifted(number, intervals)
            return (number, 0) if inner is None else (inner, offset)
        case Apply("add" | "sub" as op, dtype, (left, Const() as right)) if max(map(abs, intervals[right])) <= 256:
            inner, offset = _shifted(left, intervals)
            by = int(right.value) * (1 if op == "add" else -1)
            wraps = dtype in INTEGERS and intervals[node] != tuple(end + by for end in intervals[left])
            return (None, 0) if wraps else (inner or (left if dtype in INTEGERS else None), offset + by)
    return None, 0
