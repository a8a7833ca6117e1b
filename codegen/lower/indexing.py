"""Gathers and scatters: a loaded value inside an index, checked against the dimension that it indexes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxpasses.codegen.ir.index import Index, constant
from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.sizes import Size, hint
from fxpasses.codegen.ir.steps import Store, View
from fxpasses.codegen.ir.values import FLOAT8S, HALVES, Indirect, Position, Value, apply, cast, indirect, where, wide
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.layout import element_of
from fxpasses.codegen.lower.rules import along, aten, broadcast, number, rule

Locate = Callable[[list[Index]], list[Index]]

_ATOMIC = (torch.int32, torch.int64, torch.float32, torch.float64)


def _checked(builder: Builder, indices: View, at: Sequence[Index], bound: Size, wraps: bool = False) -> Index:
    return checked_index(builder.read(indices, at), bound, wraps)


def checked_index(value: Value, bound: Size, wraps: bool) -> Index:
    value = cast(value, torch.int64)
    if wraps and not (isinstance(value, Position) and value.index.never_negative):
        value = where(value < 0, value + number(bound, torch.int64), value)
    return indirect(value, bound)


def _keeping_checks(value: Value, at: Sequence[Index], *others: Index) -> Value:
    """An index into a broadcast dimension drops out of the address, but eager checks it all the same."""
    wanted = [atom for index in at for atom, _ in index.terms if isinstance(atom, Indirect)]
    kept = find(Indirect, (value, *others))
    for atom in wanted:
        if atom not in kept:
            value = apply("after", value, Position(atom.index))
    return value


def _gather(builder: Builder, out: View, source: View, locate: Locate) -> None:
    def formula(at: list[Index]) -> Value:
        found = locate(at)
        return _keeping_checks(builder.read(source, found), found)

    builder.define(out, formula)


def _at_least_1d(view: View) -> View:
    return view if view.sizes else replace(view, sizes=(1,), strides=(1,))


@rule(aten.embedding)
def _embedding(builder: Builder, out: View, weight: View, indices: View, *args: Any, **kwargs: Any) -> None:
    _gather(builder, out, weight, lambda at: [_checked(builder, indices, at[:-1], weight.sizes[0]), at[-1]])


def _by_element(builder: Builder, x: View, dim: int, indices: View) -> Locate:
    """Where gather and scatter find an element."""
    return lambda at: along(at, dim, _checked(builder, indices, at, x.sizes[dim]))


def _by_slice(builder: Builder, x: View, dim: int, indices: View) -> Locate:
    """Where index_select, index_copy and index_add find an element."""
    return lambda at: along(at, dim, _checked(builder, indices, [at[dim]], x.sizes[dim]))


@rule(aten.gather.default)
def _gather_elements(builder: Builder, out: View, x: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    out, x, index = map(_at_least_1d, (out, x, index))
    _gather(builder, out, x, _by_element(builder, x, dim, index))


@rule(aten.index_select.default)
def _index_select(builder: Builder, out: View, x: View, dim: int, index: View) -> None:
    out, x, index = map(_at_least_1d, (out, x, index))
    _gather(builder, out, x, _by_slice(builder, x, dim, index))


def _advanced(builder: Builder, x: View, indices: Sequence[View | None]) -> tuple[list[Size], Locate] | None:
    """The sizes of x[indices], and where each of its elements lies in x."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return None
    rank = max(len(index.sizes) for index in given.values())
    padded = [index.with_rank(rank).sizes for index in given.values()]
    picked = [max(column, key=lambda size: (hint(size) != 1, size != 1)) for column in zip(*padded, strict=True)]
    others = [size for dim, size in enumerate(x.sizes) if dim not in given]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0

    def locate(at: list[Index]) -> list[Index]:
        block, rest = at[first : first + rank], iter(at[:first] + at[first + rank :])
        return [
            _checked(builder, given[dim], broadcast(given[dim], block), size, wraps=True)
            if dim in given
            else next(rest)
            for dim, size in enumerate(x.sizes)
        ]

    return others[:first] + picked + others[first:], locate


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(builder: Builder, out: View, x: View, indices: Sequence[View | None]) -> Any:
    found = _advanced(builder, x, indices)
    return NotImplemented if found is None else _gather(builder, out, x, found[1])


def _scatter(
    builder: Builder,
    out: View,
    base: View,
    sizes: Sequence[Size],
    locate: Locate,
    element: Callable[[list[Index]], Value],
    accumulate: bool,
) -> Any:
    """Writes into `out`, which starts as a copy of `base` unless it is `base`."""
    in_place = out.buffer is base.buffer
    dtype = wide(out.dtype) if accumulate and not in_place else out.dtype
    if accumulate and (dtype not in _ATOMIC or out.dtype in FLOAT8S):
        return NotImplemented
    if builder.deterministic and (dtype.is_floating_point or not accumulate):
        return NotImplemented  # which of two writes to one element comes last is up to the hardware
    written = builder.allocate(out.sizes, dtype) if accumulate and out.dtype in HALVES else out
    if not in_place:
        builder.define(written, lambda at: builder.read(base, at))

    def store(at: list[Index]) -> Store:
        found = locate(at)
        address = written.address(found)
        value = _keeping_checks(cast(element(at), dtype), found, address)
        return Store(written.buffer, address, value, accumulate=accumulate)

    builder.write(written, sizes, store)
    return out if written is out else builder.define(out, lambda at: builder.read(written, at))


@rule(aten.index_put.default, aten.index_put_.default, aten._unsafe_index_put.default)
def _index_put(
    builder: Builder, out: View, x: View, indices: Sequence[Any], values: View, accumulate: bool = False
) -> Any:
    values, *indices = (builder.apart(view, out) for view in (values, *indices))
    found = _advanced(builder, x, indices)
    if found is None:
        return NotImplemented
    sizes, locate = found
    extra = [constant(0)] * (len(values.sizes) - len(sizes))
    return _scatter(
        builder, out, x, sizes, locate, lambda at: builder.read(values, broadcast(values, extra + at)), accumulate
    )


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(builder: Builder, out: View, x: View, dim: int, index: View, value: Any) -> Any:
    out, x, index = map(_at_least_1d, (out, x, index))
    sizes, locate = _advanced(builder, x, [None] * (dim % len(x.sizes)) + [index])  # type: ignore[misc]
    return _scatter(builder, out, x, sizes, locate, lambda at: element_of(builder, value, at, out.dtype), False)


def _scatter_rule(accumulate: bool, by_slice: bool) -> Callable[..., Any]:
    def lower(builder: Builder, out: View, x: View, dim: int, index: View, source: Any, alpha: Any = 1) -> Any:
        out, x, index = map(_at_least_1d, (out, x, builder.apart(index, out)))
        source = _at_least_1d(builder.apart(source, out)) if isinstance(source, View) else source

        def element(at: list[Index]) -> Value:
            value = builder.read(source, at) if isinstance(source, View) else number(source, out.dtype)
            return value if alpha == 1 else cast(value, wide(out.dtype)) * number(alpha, wide(out.dtype))

        locate = (_by_slice if by_slice else _by_element)(builder, x, dim, index)
        return _scatter(builder, out, x, (source if by_slice else index).sizes, locate, element, accumulate)

    return lower


rule(aten.scatter.src, aten.scatter.value, aten.scatter_.src, aten.scatter_.value)(_scatter_rule(False, by_slice=False))
rule(aten.scatter_add.default, aten.scatter_add_.default)(_scatter_rule(True, by_slice=False))
rule(aten.index_copy.default, aten.index_copy_.default)(_scatter_rule(False, by_slice=True))
rule(aten.index_add.default, aten.index_add_.default)(_scatter_rule(True, by_slice=True))
