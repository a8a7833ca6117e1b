"""What is known of an integer's bits: its least and greatest values, and the field of a loaded word that it is."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxpasses.codegen.ir.index import Index
from fxpasses.codegen.ir.node import Node, Rewriter, find
from fxpasses.codegen.ir.values import FALSE, INTEGERS, TRUE, Apply, Const, Indirect, Load, Position, Value

Interval = tuple[float, float]

MOST_IN_A_WORD = 32  # numbers
_ARITHMETIC: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}


class Intervals(dict[Value, Interval]):
    """For each value that is surely a whole number, its bounds. Those of any other are infinite."""

    def __missing__(self, value: Value) -> Interval:
        least, most = _whole_numbers(value.dtype)
        low, high = self._unwrapped(value)
        is_exact = least <= low and high <= most
        self[value] = (low, high) if is_exact else _ANY if value.dtype.is_floating_point else (least, most)
        return self[value]

    def _unwrapped(self, value: Value) -> Interval:
        if isinstance(value, Const):
            return (value.value, value.value) if float(value.value).is_integer() else _ANY
        if isinstance(value, Position) and type(value.index.low) is type(value.index.high) is int:
            return value.index.low, value.index.high
        if not isinstance(value, Apply):
            return _ANY
        known = [self[arg] for arg in value.args[value.op == "where" :]]
        natural = [int(high) for low, high in known if low >= 0]
        match value.op:
            case "cast" | "after":
                return known[0]
            case _ if _ANY in known:
                return _ANY
            case "where":
                return min(known[0][0], known[1][0]), max(known[0][1], known[1][1])
            case "and" if natural:
                return 0, min(natural)
            case "or" | "xor" if len(natural) == 2:
                return 0, (1 << max(natural).bit_length()) - 1
            case "shr" | "shl":
                shift, by = operator.rshift if value.op == "shr" else operator.lshift, known[1]
                ends = [shift(int(x), min(max(int(n), 0), 64)) for x, n in itertools.product(known[0], by)]
                return min(ends), max(ends)
            case op if op in _ARITHMETIC:
                ends = [_ARITHMETIC[op](*pair) for pair in itertools.product(*known)]
                return min(ends), max(ends)
        return _ANY


_ANY = (-math.inf, math.inf)


def _whole_numbers(dtype: torch.dtype) -> Interval:
    """The run of whole numbers around zero that a type holds exactly."""
    if dtype.is_floating_point:
        return -2 / torch.finfo(dtype).eps, 2 / torch.finfo(dtype).eps
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def unchecked(value: Any) -> Any:
    """Without the tests that bounds settle, such as whether four bits lie inside a table of sixteen."""
    intervals = Intervals()

    def settled(test: Value) -> Value:
        match test:
            case Apply("and", _, (left, right)):
                return settled(left) & settled(right)
            case Apply("lt" | "le" as op, _, (left, right)) if left.dtype in INTEGERS:
                (low, high), (least, most), slack = intervals[left], intervals[right], op == "le"
                return TRUE if high < least + slack else FALSE if low >= most + slack else test
        return test

    def checks(value: Value) -> set[Indirect]:
        return {index for index in find(Indirect, [value]) if index.mask is not FALSE}

    def drop(node: Node) -> Node:
        match node:
            case Apply("where", _, (test, then, otherwise)) if isinstance(known := settled(test), Const):
                taken = then if known is TRUE else otherwise
                return taken if checks(taken) == checks(node) else node  # a bad index stays an error
            case Indirect(index, int(bound)) | Index(0, ((Indirect(index, int(bound)), 1),)):
                is_inside = intervals[index][0] >= 0 and intervals[index][1] < bound
                return Indirect(index, bound, FALSE).index if is_inside else node
        return node

    return Rewriter(drop)(value)


@dataclass(frozen=True)
class Field:
    """The number in `width` bits of a load, the lowest of which is at `offset`."""

    load: Load
    offset: int
    width: int
    signed: bool

    def above(self, bits: int) -> Field | None:
        return replace(self, offset=self.offset + bits, width=self.width - bits) if 0 <= bits < self.width else None

    def lowest(self, bits: int, signed: bool) -> Field | None:
        """What is left in that many bits, read with or without a sign."""
        if bits <= self.width:
            return replace(self, width=bits, signed=signed) if bits > 0 else None
        return self if signed or not self.signed else None


def field_of(value: Value) -> Field | None:
    if value.dtype not in INTEGERS:
        return None
    bits, signed = 8 * value.dtype.itemsize, value.dtype.is_signed
    match value:
        case Load():
            return Field(value, 0, bits, signed)
        case Apply("cast", _, (inner,)):
            return (field := field_of(inner)) and field.lowest(bits, signed)
        case Apply("and", _, (inner, Const(mask)) | (Const(mask), inner)) if mask > 0 and mask & (mask + 1) == 0:
            return (field := field_of(inner)) and field.lowest(mask.bit_length(), False)
        case Apply("shr", _, (Apply("shl", _, (inner, Const(up))), Const(down))):
            return (field := field_of(inner)) and (field := field.lowest(bits - up, signed)) and field.above(down - up)
        case Apply("shr", _, (Apply("and", _, (inner, Const(mask))), Const(by) as shift)) if mask > 0 <= by:
            return field_of(Apply("shr", value.dtype, (inner, shift)) & (mask >> by))
        case Apply("shr", _, (inner, Const(by))):
            return (field := field_of(inner)) and field.above(by)
    return None
