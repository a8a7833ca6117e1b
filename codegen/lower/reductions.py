"""Reductions and scans over any dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fxpasses.codegen.ir.index import Axis, Index, constant, coordinates, dense_strides, weighted_sum
from fxpasses.codegen.ir.sizes import Size, hint, product
from fxpasses.codegen.ir.steps import Store, View, loop_nest
from fxpasses.codegen.ir.tiling import LONGEST_HELD_COLUMN, LONGEST_HELD_ROW
from fxpasses.codegen.ir.values import Scan, Value, apply, cast, const, identity, position, where, wide
from fxpasses.codegen.lower.builder import Builder, ElementFormula
from fxpasses.codegen.lower.rules import along, aten, number, prims, rule
from fxpasses.compat.symbolic_sizes import floor_div

# Where a long row is sampled. The fractions are uneven, so that data with a period does not repeat at them.
_SAMPLES, _SAMPLES_OUT_OF = (113, 331, 487, 743, 929), 1009
_LONGEST_SCAN = 1 << 16  # one program walks each row, so the library is faster on a few very long ones


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return wide(dtype) if dtype.is_floating_point or dtype == torch.int64 else torch.int32


@dataclass(frozen=True)
class _Rows:
    """A tensor seen as rows to reduce."""

    builder: Builder
    x: View
    dims: tuple[int, ...]

    @classmethod
    def of(cls, builder: Builder, x: View, dim: Any) -> _Rows:
        named = [dim] if isinstance(dim, int) else dim or range(len(x.sizes))
        return cls(builder, x, tuple(sorted(d % len(x.sizes) for d in named if x.sizes)))

    @property
    def count(self) -> Size:
        return product(self.x.sizes[d] for d in self.dims)

    @property
    def are_long(self) -> bool:
        """Whether no program could hold one, so that each pass over them reads memory again."""
        is_a_run = any(self.x.strides[d] == 1 and self.x.sizes[d] != 1 for d in self.dims)
        return hint(self.count) > (LONGEST_HELD_ROW if is_a_run else LONGEST_HELD_COLUMN)

    def kept(self, at: list[Index]) -> list[Index]:
        """An element of the result, whether or not that keeps the reduced dimensions, as a row of x."""
        rest = iter(at)
        return (
            at
            if len(at) == len(self.x.sizes)
            else [constant(0) if d in self.dims else next(rest) for d in range(len(self.x.sizes))]
        )

    def fold(self, op: str, at: list[Index], term: Callable[[Value, list[Index]], Value]) -> Value:
        """Reduces term(element, its coordinates) over one row, in the order of memory."""
        order = sorted(self.dims, key=lambda d: -hint(self.x.strides[d]))

        def formula(inner: list[Index]) -> Value:
            full = self.kept(at)
            for dim, index in zip(order, inner, strict=True):
                full = along(full, dim, index)
            return term(self.builder.read(self.x, full), full)

        return self.builder.fold(op, [self.x.sizes[d] for d in order], formula)

    def statistic(self, dtype: torch.dtype, formula: Callable[[list[Index]], Value]) -> Callable[[list[Index]], Value]:
        """A value for each row, which a later reduction reads."""
        sizes = [1 if d in self.dims else size for d, size in enumerate(self.x.sizes)]
        view = self.builder.define(self.builder.allocate(sizes, dtype), formula)
        return lambda at: self.builder.read(view, self.kept(at))

    def mean(self, at: list[Index], dtype: torch.dtype) -> Value:
        return self.fold("sum", at, lambda x, _: cast(x, dtype)) / number(self.count, dtype)


def _plain(
    op: str, builder: Builder, out: View, x: View, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> None:
    rows = _Rows.of(builder, x, dim)
    builder.define(
        out, lambda at: rows.fold(op, at, lambda value, _: cast(cast(value, out.dtype), accumulator(out.dtype)))
    )


rule(aten.sum.default, aten.sum.dim_IntList)(partial(_plain, "sum"))
rule(aten.prod.default, aten.prod.dim_int)(partial(_plain, "prod"))
rule(aten.amax, aten.max.default)(partial(_plain, "max"))
rule(aten.amin, aten.min.default)(partial(_plain, "min"))


def _logical(op: str, builder: Builder, out: View, x: View, dim: Any = None, keepdim: bool = False) -> None:
    rows = (
        _Rows(builder, x, ()) if dim is not None and not isinstance(dim, int) and not dim else _Rows.of(builder, x, dim)
    )
    builder.define(out, lambda at: rows.fold(op, at, lambda value, _: cast(cast(value, torch.bool), torch.int32)) > 0)


rule(aten.any.default, aten.any.dim, aten.any.dims)(partial(_logical, "max"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(partial(_logical, "min"))


@rule(aten.mean.default, aten.mean.dim)
def _mean(builder: Builder, out: View, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
    rows = _Rows.of(builder, x, dim)
    builder.define(out, lambda at: rows.mean(at, wide(out.dtype)))


def _squares(rows: _Rows, at: list[Index], center: Value) -> Value:
    """A sum of raw squares would lose the variance of values with a large mean."""
    return rows.fold("sum", at, lambda x, _: (cast(x, center.dtype) - center) * (cast(x, center.dtype) - center))


def _in_two_passes(rows: _Rows, dtype: torch.dtype) -> tuple[ElementFormula, ElementFormula]:
    """Each row's mean, and its sum of squared distances from that."""
    mean = rows.statistic(dtype, lambda at: rows.mean(at, dtype))
    return mean, lambda at: _squares(rows, at, mean(at))


def _in_one_pass(rows: _Rows, dtype: torch.dtype) -> tuple[ElementFormula, ElementFormula]:
    """The same, from distances to a typical element. That is the median of five, so that no outlier is taken."""
    count, sizes = number(rows.count, dtype), rows.x.sizes

    def typical(at: list[Index]) -> Value:
        def sample(k: int) -> Value:
            place = rows.kept(at)
            for turn, dim in enumerate(rows.dims):
                share = _SAMPLES[(k + 2 * turn) % len(_SAMPLES)]
                place = along(place, dim, constant(floor_div(sizes[dim] * share, _SAMPLES_OUT_OF)))
            return cast(rows.builder.read(rows.x, place), dtype)

        found = _median(*map(sample, range(len(_SAMPLES))))
        return where(apply("abs", found) < math.inf, found, 0)

    pivot = rows.statistic(dtype, typical)
    total = rows.statistic(dtype, lambda at: rows.fold("sum", at, lambda x, _: cast(x, dtype) - pivot(at)))
    squares = rows.statistic(dtype, lambda at: _squares(rows, at, pivot(at)))
    return (
        lambda at: pivot(at) + total(at) / count,
        lambda at: apply("max", squares(at) - total(at) * (total(at) / count), 0),
    )


def _median(a: Value, b: Value, c: Value, d: Value, e: Value) -> Value:
    low, high = partial(apply, "min"), partial(apply, "max")
    f, g = high(low(a, b), low(c, d)), low(high(a, b), high(c, d))  # the middle two of four
    return high(low(f, g), low(high(f, g), e))


@rule(aten.var.correction, aten.var_mean.correction, prims.var)
def _variance(
    builder: Builder, out: Any, x: View, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> None:
    variance, *wanted_mean = out if isinstance(out, tuple | list) else (out,)
    rows, dtype = _Rows.of(builder, x, dim), wide(variance.dtype)
    mean, squares = (_in_one_pass if rows.are_long else _in_two_passes)(rows, dtype)
    freedom = rows.count - (1 if correction is None else correction)
    divisor = (
        number(max(freedom, 0), dtype) if isinstance(freedom, int | float) else apply("max", number(freedom, dtype), 0)
    )
    builder.define(variance, lambda at: squares(at) / divisor)
    for view in wanted_mean:
        builder.define(view, mean)


def _extremum(op: str, builder: Builder, out: Any, x: View, dim: Any = None, keepdim: bool = False) -> None:
    *values, indices = out if isinstance(out, tuple | list) else (out,)
    rows, dtype = _Rows.of(builder, x, dim), accumulator(x.dtype)
    best = rows.statistic(dtype, lambda at: rows.fold(op, at, lambda value, _: cast(value, dtype)))
    strides = dense_strides([x.sizes[d] for d in rows.dims])

    def first_match(at: list[Index]) -> Value:
        def candidate(value: Value, full: list[Index]) -> Value:
            value = cast(value, dtype)
            matches = apply("eq", value, best(at)) | apply("ne", value, value)
            return where(
                matches, position(weighted_sum([full[d] for d in rows.dims], strides)), identity("min", torch.int64)
            )

        return rows.fold("min", at, candidate)

    builder.define(indices, first_match)
    for view in values:
        builder.define(view, best)


rule(aten.argmax, aten.max.dim)(partial(_extremum, "max"))
rule(aten.argmin, aten.min.dim)(partial(_extremum, "min"))


def _scan(op: str, builder: Builder, out: View, x: View, dim: int, dtype: Any = None) -> Any:
    if not x.sizes or x.sizes[dim] == 1:
        return builder.define(out, lambda at: builder.read(x, at))
    if hint(x.sizes[dim]) > max(_LONGEST_SCAN, hint(x.numel) // builder.target.processors):
        return NotImplemented
    if op == "prod" and out.dtype == torch.float16:
        return NotImplemented  # on a GPU eager multiplies in float16, and so overflows where float32 does not
    axis, total = Axis("r", x.sizes[dim]), accumulator(out.dtype)
    at = along(coordinates(x.sizes), dim, axis.index)
    body = cast(cast(builder.read(x, at), out.dtype), total)
    store = Store(out.buffer, out.address(at), cast(Scan(op, axis, body, total), out.dtype))
    out.buffer.rewritten = True  # keeps the scan out of other kernels: its axis cannot be substituted
    kernel = loop_nest(store, [a for index in at for a in index.axes], builder.ops)
    builder.steps.append(replace(kernel, axes=tuple(a for a in kernel.axes if a is not axis)))
    return out


@rule(aten.sort.stable, aten.sort.default)
def _sort(builder: Builder, out: Sequence[View], x: View, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    """Of one element only, as in the block mask that `flex_attention` makes when it is given none."""
    if x.sizes and x.sizes[dim] != 1:
        return NotImplemented
    builder.define(out[0], lambda at: builder.read(x, at))
    return builder.define(out[1], lambda _: const(0, torch.int64))


rule(aten.cumsum.default)(partial(_scan, "sum"))
rule(aten.cumprod.default)(partial(_scan, "prod"))
