"""Avoids the instructions that convert one number, which have an eighth of the rate of logic and additions."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

import torch

from fxpasses.codegen.ir.bits import Field, Intervals, field_of
from fxpasses.codegen.ir.index import Index
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.sizes import quotient
from fxpasses.codegen.ir.steps import Kernel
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
    as_float,
    cast,
    const,
    indirect,
    where,
)

_FEW_ROUNDINGS = 3
_WARP = 32
MANTISSA = {torch.float32: 23, torch.bfloat16: 7, torch.float16: 10}
_BIAS = {torch.float32: 127, torch.bfloat16: 127, torch.float16: 15}


@dataclass(frozen=True)
class WarpTable:
    """A lookup in a small table. Each thread of a warp holds one entry, and hands it to those that ask."""

    load: Load
    number: Value
    size: int
    mask: Value

    def entry(self, bits: int) -> Value:
        """The one that these bits of the thread's place in its warp select."""
        own = indirect(apply("lane", const(0, torch.int32)) & bits, self.size, FALSE)
        return self.load.rebuild(self.load.index.rebuild(own), TRUE)


class QuickFloats(Rewriter):
    """Every result is exact. A field is taken from the 32-bit word around it, if the `whole` of that is loaded."""

    def __init__(self, has_ptx: bool, whole: Set[Load] = frozenset()) -> None:
        super().__init__()
        self.has_ptx, self.whole, self.intervals = has_ptx, whole, Intervals()

    def visit(self, node: Node) -> Node:
        if not isinstance(node, Value) or node.dtype != torch.float32:
            return super().visit(node)
        number, offset = shifted(node, self.intervals)
        if number is not None and max(map(abs, self.intervals[number])) < 1 << 21:
            return self._of_integer(number, offset)
        if table := self.table_of(node):
            entry, asked = cast(table.entry(_WARP - 1), torch.float32), cast(self(table.number), torch.int32)
            return where(table.mask, Apply("from_lane", torch.float32, (entry, asked)), 0)
        return super().visit(node)

    def table_of(self, value: Value) -> WarpTable | None:
        load = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
        match load:
            case Load(index=Index(_, ((Indirect(number, int(size), checked), _),))) if self.has_ptx and size <= _WARP:
                if checked is FALSE and 0 <= self.intervals[number][0] <= self.intervals[number][1] < size:
                    return WarpTable(load, number, size, self(load.mask))
        return None

    def _of_integer(self, number: Value, offset: int) -> Value:
        if isinstance(number, Apply) and number.op == "where" and isinstance(test := number.args[0], Below):
            return where(test, *(self._of_integer(case, offset) for case in number.args[1:]))
        if (source := source_of(number, self.intervals)) is not number:
            return self._of_integer(source, offset)
        if (field := field_of(number)) and field.width <= 16:
            return self._of_field(field, offset)
        mantissa = MANTISSA[torch.float32]
        middle, exponent = 3 << (mantissa - 1), _BIAS[torch.float32] + mantissa  # at which the last bit counts 1
        bits = cast(self(number), torch.int32) + ((exponent - 1 << mantissa) + middle)
        return as_float(bits) + (offset - middle)

    def _of_field(self, field: Field, offset: int) -> Value:
        word, at = self._word(field)
        if at + field.width > MANTISSA[torch.float32]:
            down = 16 if at >= 16 else at
            word, at = apply("shr", word, down), at - down
        mask, flip, excess = in_mantissa(field, at, torch.float32)
        bits = apply("and_xor", word, mask, flip) if self.has_ptx else (word & mask) ^ flip
        return as_float(bits) + (offset - excess)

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


def in_mantissa(field: Field, at: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """(mask, flip, excess). With the field at bit `at` of a word, the float (word & mask) ^ flip is field + excess."""
    mantissa = MANTISSA[dtype]
    half = field.signed << (field.width - 1)  # with its sign bit flipped, a field is this much too large
    exponent = _BIAS[dtype] + mantissa - at  # which makes its lowest bit count 1
    return ((1 << field.width) - 1) << at, (exponent << mantissa) | (half << at), (1 << (mantissa - at)) + half


def source_of(number: Value, intervals: Intervals) -> Value:
    """An integer without the casts that leave it as it is."""
    match number:
        case Apply("cast", _, (inner,)) if inner.dtype in INTEGERS and intervals[inner] == intervals[number]:
            return source_of(inner, intervals)
    return number


def shifted(node: Node, intervals: Intervals) -> tuple[Value | None, int]:
    """An integer and a constant whose sum the node is."""
    match node:
        case Apply("cast", torch.float32, (number,)) if number.dtype in INTEGERS:
            inner, offset = shifted(number, intervals)
            return (number, 0) if inner is None else (inner, offset)
        case Apply("add" | "sub" as op, dtype, (left, Const() as right)) if max(map(abs, intervals[right])) <= 256:
            inner, offset = shifted(left, intervals)
            by = int(right.value) * (1 if op == "add" else -1)
            wraps = dtype in INTEGERS and intervals[node] != tuple(end + by for end in intervals[left])
            return (None, 0) if wraps else (inner or (left if dtype in INTEGERS else None), offset + by)
    return None, 0


def with_quick_roundings(kernel: Kernel) -> Kernel:
    """Eager rounds after every op. Many such trips through bfloat16 and back would take longer than the loads do."""

    def source_of(node: Node) -> Value | None:
        match node:
            case Apply("cast", torch.float32, (Apply("cast", torch.bfloat16, (source,)),)):
                return source
        return None

    if sum(source_of(node) is not None for node in kernel.nodes) <= _FEW_ROUNDINGS:
        return kernel
    return kernel.map(Rewriter(lambda node: node if (it := source_of(node)) is None else apply("as_if_bfloat16", it)))
