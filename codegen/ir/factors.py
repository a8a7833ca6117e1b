"""Algebra on a product's operand: the roundings that it can do without, and the factors that can leave the sum."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce

import torch

from fxpasses.codegen.ir.bits import Intervals
from fxpasses.codegen.ir.index import Axis
from fxpasses.codegen.ir.node import Node, Rewriter, walk
from fxpasses.codegen.ir.values import (
    FALSE,
    FLOAT8S,
    HALVES,
    TRUE,
    Apply,
    Const,
    Load,
    Masking,
    Substitution,
    Value,
    cast,
    const,
    where,
)

_SMOOTH = ("add", "sub", "mul", "div")
_ONE = const(1, torch.float32)


def without_exact_roundings() -> Rewriter:
    """Drops each trip through a narrow float that changes nothing, as for a small integer."""
    intervals = Intervals()

    def drop(node: Node) -> Node:
        match node:
            case Apply("cast", torch.float32, (Apply("cast", narrow, (source,)) as rounded,)) if narrow in HALVES:
                is_fp8 = isinstance(source, Apply) and source.op == "cast" and source.args[0].dtype in FLOAT8S
                return source if is_fp8 or intervals[rounded][1] < float("inf") else node
        return node

    return Rewriter(drop)


def unrounded(operand: Value) -> Value:
    """The operand in float32, without the roundings to its own type between the steps of its last sums and products.

    One that a step function reads, or whose source is read again, could be there on purpose, and stays.
    """
    value = without_exact_roundings()(cast(operand, torch.float32))
    readers = Counter(child for node in walk([value]) for child in node.children)

    def step(node: Value) -> Value:
        match node:
            case Apply("cast", _, (Apply("cast", operand.dtype, (Apply(op) as source,)),)) if op in _SMOOTH:
                return step(source) if readers[source] == 1 else node
            case Apply(op, torch.float32, operands) if op in _SMOOTH and readers[node] <= 1:
                return node.rebuild(*map(step, operands))
        return node

    return step(value)


def factors_of(value: Value) -> list[Value]:
    match value:
        case Apply("mul", _, (left, right)) if left is not right:
            return factors_of(left) + factors_of(right)
        case Apply("div", _, (left, right)) if left is not _ONE:
            return [*factors_of(left), 1 / right]
        case Apply("where", _, (test, inner, Const(0))):
            return [where(test, factor, 0) for factor in factors_of(inner)]
    return [value]


def multiplied(factors: Iterable[Value]) -> Value:
    return reduce(operator.mul, list(factors) or [_ONE])


def pulled_out(operand: Value, is_constant: Callable[[Value], bool]) -> tuple[Value, Value | None]:
    """The operand without its constant factors, and their product, if it has any and the rest fits its type."""
    factors = factors_of(unrounded(operand)) if operand.dtype.itemsize > 1 else []
    outside = [factor for factor in factors if is_constant(factor)]
    inside = [factor for factor in factors if factor not in outside]
    if not outside or not inside or (operand.dtype == torch.float16 and not _fits_float16(multiplied(inside))):
        return operand, None
    return cast(multiplied(inside), operand.dtype), multiplied(outside)


def is_finite_past_the_end(operand: Value, k: Axis) -> bool:
    """Whether it is so where its loads along K give zeros. Then the other operand's zeros cancel it, with no select."""
    unloaded = Masking(lambda access: FALSE if k in access.axes else TRUE)(operand)
    anywhere = Substitution({k: Axis("beyond", 1 << 31).index})(unloaded)
    return all(map(math.isfinite, Intervals()[anywhere]))


def _fits_float16(value: Value) -> bool:
    """Whether it is a whole number in range, or a sum of numbers that are stored in no wider a type."""
    match value:
        case _ if max(map(abs, Intervals()[value])) < torch.finfo(torch.float16).max:
            return True
        case Apply("cast" | "add" | "sub" | "where" as op, _, operands):
            return all(map(_fits_float16, operands[op == "where" :]))
        case Const(value=number):
            return abs(number) <= 256
    return isinstance(value, Load) and value.dtype in (torch.float16, *FLOAT8S)
