"""Shortens attention's loop to the span of blocks in which its mask shows anything.

Each program evaluates the mask's formula over its own columns first. So a formula of positions costs a few
instructions, a stored mask one more read of it, and neither has to have a form that we know.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce

import torch

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.index import Axis, Index, constant
from fxpasses.codegen.ir.loops import fold
from fxpasses.codegen.ir.node import Node, find
from fxpasses.codegen.ir.sizes import ceil_div, hint, normal, power_of_two, product
from fxpasses.codegen.ir.values import (
    FALSE,
    TRUE,
    Apply,
    Below,
    Const,
    Dot,
    Position,
    Reduce,
    Substitution,
    Value,
    apply,
    cast,
    const,
    identity,
    position,
    varying,
    where,
)
from fxpasses.codegen.templates.attention_tiles import Bounds, RowTile

# An offset as low as _FAINT leaves a pair no weight, provided that its row has one whose offset is above _CLEAR.
_FAINT, _CLEAR = -60_000.0, -10_000.0
_LONGEST_PROBE = 2048
_MOST_ROWS_APART = 8


def may_hide(step: Attention) -> bool:
    return _shows(step, _FAINT) is not TRUE


def shown_span(tile: RowTile) -> Bounds | None:
    step, size = tile.step, tile.j.extent
    shown, surely = (
        reduce(operator.or_, _without_rows(tile, _shows(step, limit), above=True)) for limit in (_FAINT, -math.inf)
    )
    if shown is TRUE:
        return None
    if shown is not surely:  # in eager, a row that is faint throughout takes in every value
        shown = shown | (surely & ~_every_row_sees(tile, _shows(step, _CLEAR)))
    own = normal(ceil_div(tile.turns, tile.shares) * size)
    probe = Axis("probe", power_of_two(hint(own), size, max(size, _LONGEST_PROBE)))
    none = identity("min", torch.int32)

    def widen(chunk: Index, ends: Sequence[Value]) -> list[Value]:
        turn = (chunk * (probe.extent // size) + probe.index // size) * tile.shares + tile.share
        place = tile.columns(turn * size + probe.index % size)
        hit, number = varying(place.exists[step.columns] & place(shown), probe), cast(position(turn), torch.int32)
        return [apply("min", ends[0], where(hit, number, none)), apply("max", ends[1], where(hit, number + 1, 0))]

    starts = [(none, (probe,)), (const(0, torch.int32), (probe,))]
    (first_turn, _), (stop, _) = fold(Axis("chunk", ceil_div(own, probe.extent)), starts, widen)
    stop = Reduce("max", probe, stop, torch.int32)
    return apply("min", Reduce("min", probe, first_turn, torch.int32), stop), stop


def _every_row_sees(tile: RowTile, test: Value) -> Value:
    """True only if each row has a column that passes the test. The first block mostly settles it."""
    tests, columns = _without_rows(tile, test, above=False), tile.step.columns
    if FALSE in tests:
        return FALSE

    def hits(at: Index) -> list[Value]:
        place = tile.columns(at)
        return [cast(place.exists[columns] & place(each), torch.int32) for each in tests]

    def all_hit(axis: Axis, found: Iterable[Value]) -> Value:
        return reduce(operator.and_, (Reduce("max", axis, varying(each, axis), torch.int32) > 0 for each in found))

    lanes = Axis("search", power_of_two(hint(columns.extent), tile.j.extent, max(tile.j.extent, _LONGEST_PROBE)))
    stretch, at_once = Axis("stretch", ceil_div(columns.extent, lanes.extent)), all_hit(tile.j, hits(tile.j.index))

    def search(turn: Index, found: Sequence[Value]) -> list[Value]:
        return [old | new for old, new in zip(found, hits(turn * lanes.extent + lanes.index), strict=True)]

    bounds = const(0, torch.int64), where(at_once, 0, position(constant(stretch.extent)))
    later = fold(stretch, [(const(0, torch.int32), (lanes,))] * len(tests), search, bounds)
    return at_once | all_hit(lanes, (found for found, _ in later))


def _shows(step: Attention, limit: float) -> Value:
    """Whether a pair is shown, and what the mask adds to its score is above the limit."""

    def is_above(offset: Value) -> Value:
        match offset:
            case Const(value=number):
                return FALSE if number <= limit else TRUE
            case Apply("where", _, (test, then, otherwise)):
                a, b = is_above(then), is_above(otherwise)
                return a if a is b else (test & a) | (~test & b)
            case Apply("cast", _, (Apply("where") as inner,)) if inner.dtype.is_floating_point:
                return is_above(inner)
        return ~(cast(offset, torch.float32) <= limit)

    return step.shown & is_above(_offset(step.sums[0].weight)) if step.softmax else step.shown


def _offset(score: Value) -> Value:
    """What is added to the part of a score that comes from the product, or put in its place."""
    zero = const(0, torch.float32)
    match score:
        case _ if not find(Dot, [score]):
            return score
        case Apply("cast", _, (inner,)) if inner.dtype.is_floating_point:
            return _offset(inner)
        case Apply("where", _, (test, then, otherwise)) if not find(Dot, [test]):
            return where(test, *(cast(_offset(branch), torch.float32) for branch in (then, otherwise)))
        case Apply("add", _, operands):
            a, b = (cast(_offset(operand), torch.float32) for operand in operands)
            return b if a is zero else a if b is zero else a + b
    return zero


def _without_rows(tile: RowTile, test: Value, above: bool) -> list[Value]:
    """The test for each of a few rows. For many, one that holds wherever any row's does or, if not `above`, all do."""
    row, axes = tile.step.rows, [axis for axis in (tile.step.rows, *tile.packed) if axis in test.axes]
    count = product(axis.extent for axis in axes)
    if type(count) is int and count <= _MOST_ROWS_APART:
        rows = itertools.product(*(map(constant, range(axis.extent)) for axis in axes))
        return [Substitution(dict(zip(axes, at, strict=True)))(test) for at in rows]

    def slope(node: Node) -> float:
        """Its sign says whether a number rises or falls with the row. NaN if that is not known."""
        match node:
            case _ if node.axes.isdisjoint(axes):
                return 0
            case Index(_, terms) if all(atom is row or atom.axes.isdisjoint(axes) for atom, _ in terms):
                return step if type(step := node.stride(row)) is int else math.nan
            case Position(index) | Below(index):
                return slope(index)
            case Apply("add" | "sub" | "lt" | "le" as op, _, (left, right)) if left.dtype == torch.int64:
                return slope(left) + slope(right) * (1 if op == "add" else -1)
        return math.nan

    def bound(test: Value, above: bool) -> Value:
        """True in more places than the test or, if not `above`, in fewer."""
        match test:
            case _ if test.axes.isdisjoint(axes):
                return test
            case Apply("and" | "or" as op, _, operands):
                return apply(op, *(bound(operand, above) for operand in operands))
            case Apply("xor", _, (inner, flipped)) if flipped is TRUE:
                return ~bound(inner, not above)
            case Below() | Apply("lt" | "le") if not math.isnan(rise := slope(test)):
                return Substitution({row: tile.first_row if (rise > 0) == above else tile.last_row})(test)
        return TRUE if above else FALSE

    return [bound(test, above)]
