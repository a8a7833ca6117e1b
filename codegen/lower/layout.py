"""Factories, copies, and ops that rearrange elements without computing any."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxpasses.codegen.ir.buffers import span
from fxpasses.codegen.ir.index import Index, constant, coordinates, dense_order
from fxpasses.codegen.ir.sizes import Size, hint, known_le, normal
from fxpasses.codegen.ir.steps import Store, View
from fxpasses.codegen.ir.values import TRUE, Value, below, cast, inside, position, where
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.rules import along, aten, broadcast, number, prims, rule

_MAX_SYMBOLIC_PARTS = 64  # parts of known size get a kernel each, but these would all be arguments of one


def element_of(builder: Builder, source: Any, at: list[Index], dtype: torch.dtype) -> Value:
    if isinstance(source, View):
        return cast(builder.read(source, broadcast(source, at)), dtype)
    return number(source, dtype)


@rule(aten.empty, aten.empty_strided, aten.empty_permuted, aten.empty_like, aten.new_empty, aten.new_empty_strided)
def _empty(builder: Builder, out: View, *args: Any, **kwargs: Any) -> None:
    out.buffer.rewritten = True


@rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, aten.scalar_tensor, prims.convert_element_type, prims.clone)
def _first_argument(builder: Builder, out: View, source: Any, *args: Any, **kwargs: Any) -> None:
    builder.define(out, lambda at: element_of(builder, source, at, out.dtype))


@rule(aten.copy.default, aten.fill, aten.full, aten.full_like)
def _second_argument(builder: Builder, out: View, _: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    _first_argument(builder, out, source)


@rule(aten.new_full)
def _new_full(builder: Builder, out: View, like: View, size: Any, fill_value: Any, **kwargs: Any) -> None:
    _first_argument(builder, out, fill_value)


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def _zeros(builder: Builder, out: View, *args: Any, **kwargs: Any) -> None:
    _first_argument(builder, out, 0)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def _ones(builder: Builder, out: View, *args: Any, **kwargs: Any) -> None:
    _first_argument(builder, out, 1)


@rule(aten.copy_.default, aten.fill_, aten.zero_)
def _overwrite(builder: Builder, out: View, _: View, source: Any = 0, non_blocking: bool = False) -> None:
    if source != out:
        source = builder.apart(source, out)
        builder.write(
            out, out.sizes, lambda at: Store(out.buffer, out.address(at), element_of(builder, source, at, out.dtype))
        )


@rule(aten.arange)
def _arange(builder: Builder, out: View, *bounds: Any, step: Any = 1, **kwargs: Any) -> None:
    _ramp(builder, out, start=bounds[0] if len(bounds) > 1 else 0, step=bounds[2] if len(bounds) > 2 else step)


@rule(prims.iota)
def _ramp(builder: Builder, out: View, *length: Any, start: Any, step: Any, **kwargs: Any) -> None:
    exact = torch.float64 if out.dtype.is_floating_point else torch.int64
    if all(type(bound) is int for bound in (start, step)) and max(abs(start), abs(step)) < 1 << 10:
        builder.define(out, lambda at: position(at[0] * step + start))
    else:
        builder.define(out, lambda at: number(start, exact) + number(step, exact) * cast(position(at[0]), exact))


@rule(aten.cat.default)
def _cat(builder: Builder, out: View, tensors: Sequence[View], dim: int = 0) -> Any:
    parts = [part for part in tensors if part.numel != 0]
    starts: list[Size] = [0]
    for part in parts:
        starts.append(normal(starts[-1] + part.sizes[dim]))
    if len(parts) > _MAX_SYMBOLIC_PARTS and type(starts[-1]) is not int:
        return NotImplemented

    def choose(at: list[Index], first: int, end: int) -> Value:
        if end - first == 1:
            local = at[dim] - starts[first]
            mask = (~below(local, 0) if first else TRUE) & (below(at[dim], starts[end]) if end < len(parts) else TRUE)
            return cast(builder.read(parts[first], along(at, dim, local), mask), out.dtype)
        middle = (first + end) // 2
        return where(below(at[dim], starts[middle]), choose(at, first, middle), choose(at, middle, end))

    return builder.define(out, lambda at: choose(at, 0, len(parts)))


@rule(aten.constant_pad_nd)
def _pad(builder: Builder, out: View, x: View, pad: Sequence[Size], value: Any = 0) -> None:
    before = [0] * (len(x.sizes) - len(pad) // 2) + list(pad[::2])[::-1]

    def formula(at: list[Index]) -> Value:
        source = [index - shift for index, shift in zip(at, before, strict=True)]
        mask = all_inside(source, x.sizes)
        return where(mask, builder.read(x, source, mask), number(value, out.dtype))

    builder.define(out, formula)


def all_inside(at: Sequence[Index], sizes: Sequence[Size]) -> Value:
    mask: Value = TRUE
    for index, size in zip(at, sizes, strict=True):
        mask = mask & inside(index, size)
    return mask


@rule(aten.flip)
def _flip(builder: Builder, out: View, x: View, dims: Sequence[int]) -> None:
    flipped = {dim % max(len(x.sizes), 1) for dim in dims}

    def formula(at: list[Index]) -> Value:
        return builder.read(x, [constant(x.sizes[d] - 1) - i if d in flipped else i for d, i in enumerate(at)])

    builder.define(out, formula)


@rule(aten.repeat)
def _repeat(builder: Builder, out: View, x: View, repeats: Any) -> None:
    added = len(out.sizes) - len(x.sizes)
    builder.define(out, lambda at: builder.read(x, [i % size for i, size in zip(at[added:], x.sizes, strict=True)]))


def _clamped(index: Size, size: Size) -> Size | None:
    """A slice's start as Python reads it, or None if that depends on the symbols' values."""
    index = normal(index + size) if hint(index) < 0 else index
    if known_le(0, index) and known_le(index, size):
        return index
    return 0 if known_le(index, 0) else None


@rule(aten.slice_scatter)
def _slice_scatter(
    builder: Builder,
    out: View,
    base: View,
    source: View,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    first = _clamped(start or 0, base.sizes[dim])
    if first is None:
        return NotImplemented

    def formula(at: list[Index]) -> Value:
        local = at[dim] - first
        mask = inside(local, normal(source.sizes[dim] * step)) & below(local % step, 1)
        new = builder.read(source, along(at, dim, local // step), mask)
        return where(mask, cast(new, out.dtype), builder.read(base, at))

    return builder.define(out, formula)


@rule(aten.select_scatter)
def _select_scatter(builder: Builder, out: View, base: View, source: View, dim: int, index: Size) -> None:
    dim %= len(base.sizes)
    index = normal(index + base.sizes[dim]) if hint(index) < 0 else index

    def formula(at: list[Index]) -> Value:
        new = element_of(builder, source, at[:dim] + at[dim + 1 :], out.dtype)
        return where(inside(at[dim] - index, 1), new, builder.read(base, at))

    builder.define(out, formula)


@rule(aten.as_strided_scatter)
def _as_strided_scatter(
    builder: Builder, out: View, base: View, source: View, size: Any, stride: Any, start: Size
) -> Any:
    """`start` counts from the base's first element: see `_with_relative_offset` in graph.py."""
    region = View(out.buffer, out.dtype, tuple(size), tuple(stride), start)
    end = normal(start + span(region.sizes, region.strides))
    if out.strides != base.strides or not (known_le(0, start) and known_le(end, out.buffer.numel)):
        return NotImplemented
    if region.numel == out.buffer.numel and dense_order(region.address(coordinates(region.sizes))) is not None:
        return builder.define(region, lambda at: builder.read(source, at))
    builder.define(out, lambda at: builder.read(base, at))
    _overwrite(builder, region, region, source)
    return out


@rule(aten.diagonal_scatter)
def _diagonal_scatter(
    builder: Builder, out: View, base: View, source: View, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> None:
    dims = dim1 % len(base.sizes), dim2 % len(base.sizes)

    def formula(at: list[Index]) -> Value:
        row, column = (at[dim] for dim in dims)
        mask = inside(column - row - offset, 1)
        place = [index for dim, index in enumerate(at) if dim not in dims] + [row if hint(offset) >= 0 else column]
        return where(mask, cast(builder.read(source, place, mask), out.dtype), builder.read(base, at))

    builder.define(out, formula)
