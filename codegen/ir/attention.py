"""Attention before a template is chosen: formulas for each pair of a row and a column, summed over the columns.

In the forward and in the queries' gradient the rows are queries. In the keys' and values' gradients they are keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis
from fxpasses.codegen.ir.node import Node, walk
from fxpasses.codegen.ir.sizes import Size
from fxpasses.codegen.ir.steps import Call, Origin, Product, Store
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import HALVES, TRUE, Apply, Const, Dot, Load, Value

ATTENTION_DTYPES = (*HALVES, torch.float32)
LOG2_E = math.log2(math.e)
WIDEST_HEAD = 256  # a program holds a head whole
UNTILED = Tiling("none", 0, 0, 0, 0, 0)  # of a Dot, until a template is chosen


@dataclass(frozen=True)
class Sum:
    """out = factor * (the sum over the columns of weight * operand). A result is given as the Load that reads it."""

    weight: Value
    operand: Value
    feature: Axis
    out: Load
    factor: Value | None = None


@dataclass(frozen=True)
class Softmax:
    """The one Sum's weight is a score, and the operand is weighted by the scores' softmax."""

    empty_is_nan: bool = False  # what a row with nothing to see gives, if not zero
    log_total: Load | None = None  # these two in base 2
    peak: Load | None = None


@dataclass(frozen=True)
class Listing:
    """For each `block` of `height` rows, `count` blocks of `width` columns to visit: the `entry` in each `slot`."""

    block: Axis
    slot: Axis
    count: Value
    entry: Value
    height: Size
    width: Size
    all_shown: bool


@dataclass(frozen=True, eq=False)
class Attention:
    op: str
    batch: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    sums: tuple[Sum, ...]
    ops: tuple[Origin, ...]
    softmax: Softmax | None = None
    shown: Value = TRUE  # a pair for which it is false has no weight
    listings: tuple[Listing, ...] = ()  # with none, any column may matter
    repeats: tuple[Axis, ...] = ()  # summed over as the columns are
    scatters: tuple[Store, ...] = ()  # additions that each pair makes
    library: Call | Product | None = None  # what it stands in for, which gives the same result

    @cached_property
    def nodes(self) -> list[Node]:
        """Of all that it reads."""
        roots = [self.shown, *(root for store in self.scatters for root in store.roots)]
        roots += [value for each in self.sums for value in (each.weight, each.operand)]
        roots += [value for each in self.listings for value in (each.count, each.entry)]
        return list(walk(roots))

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.nodes if isinstance(node, Dot)]

    @property
    def head_size(self) -> int:
        return max(axis.extent for axis in (*(dot.axis for dot in self.dots), *(each.feature for each in self.sums)))

    @property
    def results(self) -> list[Load]:
        statistics = (self.softmax.log_total, self.softmax.peak) if self.softmax else ()
        return [*(each.out for each in self.sums), *filter(None, statistics)]

    @property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(load.buffer.storage for load in self.loads)

    @property
    def writes(self) -> frozenset[Buffer]:
        return frozenset([result.buffer for result in self.results] + [store.buffer for store in self.scatters])

    @cached_property
    def group(self) -> Axis | None:
        """The last batch axis, if it counts heads that read the same keys and values and skip the same blocks."""
        last = self.batch[-1] if self.batch else None
        shared = [*(each.operand for each in self.sums), *(dot.right for dot in self.dots)]
        shared += [value for each in self.listings for value in (each.count, each.entry)]
        return last if last and type(last.extent) is int and all(last not in value.axes for value in shared) else None

    def map(self, change: Callable[[Any], Any]) -> Attention:
        """With `change` applied to every formula and address."""
        return replace(self, **dict(_changed(self, change, leave=("library",))))


def _changed(part: Any, change: Callable[[Any], Any], leave: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    def visit(item: Any) -> Any:
        if isinstance(item, Node):
            return item if isinstance(item, Axis) else change(item)
        if isinstance(item, tuple):
            return tuple(map(visit, item))
        is_part = is_dataclass(item) and not isinstance(item, Buffer | type)
        return replace(item, **dict(_changed(item, change))) if is_part else item

    return ((field.name, visit(getattr(part, field.name))) for field in fields(part) if field.name not in leave)


def feature_axis(size: Size) -> Axis:
    """Heads of one size share their axis, so that a tile which two products read is loaded once."""
    return Axis(f"f{size}", size)


def fits_a_program(size: Size) -> bool:
    return type(size) is int and 0 < size <= WIDEST_HEAD


def factored(value: Value) -> tuple[Value, float]:
    """A value as the product of another and a positive number."""
    if isinstance(value, Apply) and value.op == "mul" and isinstance(number := value.args[1], Const):
        if 0 < number.value < float("inf"):
            rest, factor = factored(value.args[0])
            return rest, factor * number.value
    return value, 1.0
