"""Writes a product's operands so that each packed word, scale and zero point is loaded once, and in wide accesses."""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from functools import reduce
from typing import Any

import torch

from fxpasses.codegen.emit import syntax
from fxpasses.codegen.emit.conversions import QuickFloats
from fxpasses.codegen.emit.expressions import Expressions
from fxpasses.codegen.ir.bits import unchecked
from fxpasses.codegen.ir.buffers import WIDEST_ACCESS, Buffer
from fxpasses.codegen.ir.factors import factors_of, is_finite_past_the_end, multiplied, pulled_out, unrounded
from fxpasses.codegen.ir.index import Axis, Div, Index, Mod, finer_axes, flat_index, with_split
from fxpasses.codegen.ir.masks import simplified
from fxpasses.codegen.ir.node import Node, Rewriter, find, walk
from fxpasses.codegen.ir.placement import Placement
from fxpasses.codegen.ir.sizes import ceil_div
from fxpasses.codegen.ir.steps import Dim, Kernel
from fxpasses.codegen.ir.values import Dot, Indirect, Load, Substitution, Value, below, cast


class Operands(Expressions):
    def __init__(self, kernel: Kernel, unchanging: Set[Buffer], has_ptx: bool) -> None:
        super().__init__(kernel, 2, unchanging)
        self.has_ptx = has_ptx
        self.digit_ranks: dict[Axis, int] = {}  # of the tile that each belongs to
        self.tiles: dict[Value, str] = {}
        self.runs: dict[Load, Sequence[Load]] = {}
        self.across_threads: list[Axis] = []  # the tile's axes, if neighbouring threads take neighbouring outputs

    # For the matrix unit

    def without_factor(self, operand: Value, k: Dim) -> tuple[Value, Value | None]:
        """The operand, and apart from it what is constant within a block of K, such as a group's scale."""
        if isinstance(operand, Load) or operand.dtype.itemsize == 1:
            return operand, None
        within = Axis("within", k.block)
        by_blocks = Substitution({k.axis: self.start_of(k) + within.index})
        rest, factor = pulled_out(operand, lambda factor: within not in by_blocks(factor).axes)
        return rest, factor and by_blocks(factor)

    def tile(self, operand: Value, down: Dim, across: Dim, k: Axis) -> str:
        """Where an address divides an axis, the tile is made with a dimension for each digit, and then flattened."""
        if operand not in self.tiles:
            divided = {axis for node in walk([operand]) if isinstance(node, Div | Mod) for axis in node.axes}
            if not (is_plain(operand) or divided.isdisjoint((down.axis, across.axis))):
                value, digits = self.in_digits(operand, down, across)
                text = self.flattened(self._quick(value), digits, down, across)
            else:
                text = self.spread(self(self._quick(operand)), operand.axes, operand.axes | {down.axis, across.axis})
            mask = self.edge_of(operand, k, is_left=k is across.axis)
            self.tiles[operand] = f"tl.where({mask}, {text}, {syntax.zero(operand.dtype)})" if mask else text
        return self.tiles[operand]

    def edge_of(self, operand: Value, k: Axis, is_left: bool) -> str:
        """The mask that it needs, so that past the end of K the right operand is zero and the left one finite."""
        if not (mask := self.mask([k])) or any(k in index.axes for index in find(Indirect, [operand])):
            return mask  # a table that a warp holds answers there too
        is_zero_filled = isinstance(operand, Load) and k in operand.axes
        return "" if is_zero_filled or (is_left and is_finite_past_the_end(operand, k)) else mask

    def _quick(self, operand: Value) -> Value:
        if is_plain(operand) or operand.dtype.itemsize == 1:
            return operand
        return cast(QuickFloats(self.has_ptx)(unchecked(unrounded(operand))), operand.dtype)

    def start_of(self, dim: Dim) -> Index:
        """Where the tile starts along an axis, as a multiple of its block."""
        number = Axis(f"{dim.axis.name}_block", ceil_div(dim.axis.extent, dim.block))
        if number not in self.names:
            start = self.starts[dim.axis]
            self._loop_axes |= {number} if dim.axis in self._loop_axes else set()
            self.declare(Dim(number, 1, None), start and f"tl.full([], 0, INDEX) + ({start}) // {dim.block}")
        return number.index * dim.block

    def in_digits(self, operand: Value, *dims: Dim) -> tuple[Value, list[Axis]]:
        """The operand within a tile, on axes that no address divides."""
        digits = [Axis(self.fresh("d"), dim.block) for dim in dims]
        at = {dim.axis: self.start_of(dim) + digit.index for dim, digit in zip(dims, digits, strict=True)}
        value = Placement(at, {axis: below(index, axis.extent) for axis, index in at.items()})(operand)
        while found := finer_axes(digits, walk([value])):
            old, *parts = found
            digits = with_split(digits, *found)
            value = Substitution({old: flat_index(parts)})(value)
        return value, digits

    def flattened(self, value: Value, digits: Sequence[Axis], *dims: Dim) -> str:
        for place, digit in enumerate(digits):
            self.digit_ranks[digit] = len(digits)
            self.declare(Dim(digit, digit.extent, place), None)
        whole = f"tl.broadcast_to({self(value)}, {self.shape(digits)})"
        return f"tl.reshape({whole}, {[dim.block for dim in dims]})"

    def define(self, values: Sequence[Value], text: str) -> None:
        self.names.update((value, self.fresh()) for value in values)
        self._lines_for(values[0]).append(f"{', '.join(self.names[value] for value in values)} = {text}")

    def rank_of(self, axes: Iterable[Axis]) -> int:
        return max((self.digit_ranks.get(axis, self.rank) for axis in axes), default=self.rank)

    # For multiplying and adding

    def run_sums(self, dots: Sequence[Dot], side: Axis, runs: Axis, length: int) -> list[Value]:
        """For each product, the sum over one run along K, in straight-line code with each common factor taken out."""
        steps = [Substitution({dots[0].axis: runs.index * length + i}) for i in range(length)]
        simple = Rewriter(simplified)
        terms = [[[unchecked(widened(simple(step(x)), dot)) for x in dot.children] for step in steps] for dot in dots]
        loads = find(Load, (value for some in terms for term in some for value in term))
        quick, sums = QuickFloats(self.has_ptx, set(loads)), []
        for some in terms:
            factors = [[factor for value in term for factor in factors_of(quick(value))] for term in some]
            groups: dict[tuple[Value, ...], list[Value]] = defaultdict(list)
            uses = Counter(factor for own in factors for factor in set(own))
            for own in factors:
                common = tuple(factor for factor in own if uses[factor] > 1)
                groups[common].append(multiplied(factor for factor in own if factor not in common))
            sums.append(reduce(operator.add, (multiplied([*c, _total(parts)]) for c, parts in groups.items())))
        self.runs = _runs([load for load in find(Load, sums) if runs in load.axes])
        words = [load for load in self.runs if {side, runs} <= load.axes and not load.dtype.is_floating_point]
        if words and all(load.index.stride(side) == 1 for load in words):
            self.across_threads = [side, runs]
        return sums

    def __call__(self, node: Node) -> str:
        if isinstance(node, Load) and node in self.runs and node not in self.names:
            self._load_run(self.runs[node])
        return super().__call__(node)

    def _load_run(self, loads: Sequence[Load]) -> None:
        first = loads[0]
        pointer, index = self.base(first.buffer, first.dtype, first.index)
        offsets, mask = self(index), self.mask(first.axes, first.mask)
        multiple = math.gcd(
            len(loads), *(n if type(n) is int else 1 for n in (index.constant, *dict(index.terms).values()))
        )
        if index in self._is_early:
            self._is_early.add(first.index)
        self._is_early.update(loads if self._can_be_early(first) else ())
        self.names.update((load, self.fresh()) for load in loads)
        bits = (len(loads) - 1).bit_length()
        order = sorted(range(len(loads)), key=lambda i: f"{i:0{bits}b}"[::-1])
        offsets = f"tl.broadcast_to({offsets}, {self.shape(self.across_threads or first.axes)})"
        turned = ", True" * bool(self.across_threads)
        call = f"prelude.load_runs({pointer}, {offsets}, {mask or None}, {len(loads)}, {multiple}{turned})"
        self._lines_for(first).append(f"({', '.join(self.names[loads[i]] for i in order)},) = {call}")


def is_plain(operand: Value) -> bool:
    return isinstance(operand, Load) and len(find(Load, [operand])) == 1


def widened(operand: Value, dot: Dot) -> Value:
    return unrounded(operand) if dot.dtype.is_floating_point else cast(operand, dot.dtype)


def _total(terms: Sequence[Value]) -> Value:
    return reduce(operator.add, terms)


def _runs(loads: Sequence[Load]) -> dict[Load, Sequence[Load]]:
    """Each load with the neighbours that it shares an access with."""
    rows: dict[Any, dict[int, Load]] = defaultdict(dict)
    for load in loads:
        if load.dtype != torch.bool and type(load.index.constant) is int:
            rows[load.buffer, load.dtype, load.index.terms, load.mask][load.index.constant] = load
    runs: dict[Load, Sequence[Load]] = {}
    for row in rows.values():
        for at in sorted(row):
            if row[at] not in runs:
                count = WIDEST_ACCESS // row[at].dtype.itemsize
                while not all(at + i in row for i in range(count)):
                    count //= 2
                run = [row[at + i] for i in range(count)]
                runs |= dict.fromkeys(run, run)
    return runs
