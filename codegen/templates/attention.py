"""Attention's templates. Each program holds a tile of rows, and folds blocks of columns into its running values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fxpasses.codegen.ir.attention import LOG2_E, Attention, Sum, factored
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, Index, dense_strides, unflatten, weighted_sum
from fxpasses.codegen.ir.loops import fold
from fxpasses.codegen.ir.placement import Placement
from fxpasses.codegen.ir.program import ExpandedStep
from fxpasses.codegen.ir.sizes import product
from fxpasses.codegen.ir.steps import Store, loop_nest
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import (
    TRUE,
    Dot,
    Load,
    Reduce,
    Substitution,
    Value,
    apply,
    cast,
    identity,
    varying,
    where,
)
from fxpasses.codegen.templates.attention_skipping import shown_span
from fxpasses.codegen.templates.attention_tiles import Block, RowTile


def attend(step: Attention, tiling: Tiling, shares: int, skips: bool) -> list[ExpandedStep]:
    tile = RowTile(step, tiling, shares)
    return _softmax(tile, skips) if step.softmax else _plain_sums(tile)


def _weighted(tile: RowTile, block: Block, weight: Value, each: Sum) -> Dot:
    return tile.dot(tile.j, cast(weight, each.operand.dtype), block.formula(each.operand), each.feature)


def _times(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor


@dataclass(frozen=True)
class _Peak:
    """The highest score so far, which weights are taken relative to. `unit` makes it a power of two."""

    value: Value
    unit: float

    def weight(self, score: Value) -> Value:
        return apply("quick_exp2", _times(score - where(apply("eq", self.value, -math.inf), 0, self.value), self.unit))


def _softmax(tile: RowTile, skips: bool) -> list[ExpandedStep]:
    """The running values are each row's peak, its total weight and its weighted sum, which fade as the peak rises."""
    step = tile.step
    (only,) = step.sums
    logit, factor = factored(only.weight)
    # A bare product is scaled in the instruction that subtracts the peak. With a mask added, that could overflow.
    logit, before, after = (logit, factor * LOG2_E, 1.0) if isinstance(logit, Dot) else (only.weight, 1.0, LOG2_E)

    def take(block: Block, running: Sequence[Value]) -> list[Value]:
        old, total, weighted = running
        scores = varying(where(block.shown, block.formula(logit), -math.inf), tile.i, tile.j)
        peak = _Peak(apply("max", old, _times(Reduce("max", tile.j, scores, torch.float32), before)), after)
        weights, fade = peak.weight(_times(scores, before)), peak.weight(old)
        total = total * fade + Reduce("sum", tile.j, weights, torch.float32)
        return [peak.value, total, weighted * fade + _weighted(tile, block, weights, only)]

    starts = [(identity("max", torch.float32), (tile.i,)), tile.zeros(), tile.zeros(only.feature)]
    bounds = shown_span(tile) if skips and not step.listings else None
    peak, total, weighted = (value for value, _ in tile.sweep(starts, take, bounds))
    if tile.shares == 1:
        results = _results(step, _Peak(peak, after), total, weighted)
        return [tile.kernel([tile.store(place, value) for place, value in results])]

    r = Axis("r", tile.shares)
    peaks, totals, sums = (_partials(step, r, *each) for each in (("peaks",), ("totals",), ("sums", only.feature)))
    mine = Substitution({r: tile.share})
    stores = [tile.store(mine(place), value) for place, value in ((peaks, peak), (totals, total), (sums, weighted))]
    highest = _Peak(Reduce("max", r, peaks, torch.float32), after)
    total, weighted = (Reduce("sum", r, part * highest.weight(peaks), torch.float32) for part in (totals, sums))
    merges = [
        loop_nest(
            Store(place.buffer, place.index, cast(value, place.dtype)), _axes(step, value, only.feature), step.ops
        )
        for place, value in _results(step, highest, total, weighted)
    ]
    return [tile.kernel(stores), *merges]


def _axes(step: Attention, value: Value, feature: Axis) -> list[Axis]:
    return [axis for axis in (*step.batch, step.rows, *[feature] * (feature in value.axes)) if axis.extent != 1]


def _partials(step: Attention, shares: Axis, name: str, *feature: Axis) -> Load:
    """Where each share leaves one of its running values."""
    axes = [axis for axis in (*step.batch, step.rows, shares, *feature) if axis.extent != 1]
    sizes = [axis.extent for axis in axes]
    buffer = Buffer(name, "scratch", torch.float32, product(sizes), rewritten=True, sizes=tuple(sizes))
    return Load(buffer, torch.float32, weighted_sum(axes, dense_strides(sizes)), TRUE)


def _results(step: Attention, peak: _Peak, total: Value, weighted: Value) -> list[tuple[Load, Value]]:
    softmax, in_base_2 = step.softmax, _times(peak.value, peak.unit)
    assert softmax is not None
    inverse = 1 / total if softmax.empty_is_nan else where(apply("eq", total, 0), 0, 1 / total)
    results = [(step.sums[0].out, weighted * inverse), (softmax.log_total, in_base_2 + apply("log2", total))]
    return [(place, value) for place, value in (*results, (softmax.peak, in_base_2)) if place]


def _plain_sums(tile: RowTile) -> list[ExpandedStep]:
    step = tile.step
    additions: list[Store] = []

    def take(block: Block, running: Sequence[Value]) -> list[Value]:
        additions.extend(_addition(tile, block, store) for store in step.scatters)
        weights = (where(block.shown, block.formula(each.weight), 0) for each in step.sums)
        return [old + _weighted(tile, block, w, each) for old, w, each in zip(running, weights, step.sums, strict=True)]

    starts = [tile.zeros(each.feature) for each in step.sums]
    extents = [axis.extent for axis in step.repeats]

    def repeat(turn: Index, running: Sequence[Value]) -> list[Value]:
        place = Placement(dict(zip(step.repeats, unflatten(turn, extents), strict=True)))
        inner = [(value, along) for value, (_, along) in zip(running, starts, strict=True)]
        return [value for value, _ in tile.sweep(inner, take, outer=place)]

    totals = zip(step.sums, fold(Axis("repeat", product(extents)), starts, repeat), strict=True)
    stores = [tile.store(each.out, total * each.factor if each.factor else total) for each, (total, _) in totals]
    return [tile.kernel([*stores, *additions])]


def _addition(tile: RowTile, block: Block, store: Store) -> Store:
    """Pairs of a tile that add to one element are summed first."""
    store, mask = store.map(block.formula), TRUE
    value = varying(where(block.shown & tile.exists, store.value, 0), tile.i, tile.j, *block.turn.axes)
    for axis, exists in ((tile.j, block.exists), (tile.i, tile.exists)):
        if axis in store.index.axes:
            mask = mask & exists
        else:
            value = Reduce("sum", axis, value, torch.float32)
    return replace(store, value=value, mask=mask)
