"""Max and average pooling, sliding or adaptive, over two or three dimensions, forward and backward.

A backward gathers from the windows that cover an element, so it needs no atomics and repeats bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fxpasses.codegen.ir.index import Index, dense_strides, weighted_sum
from fxpasses.codegen.ir.sizes import Size, product
from fxpasses.codegen.ir.steps import View
from fxpasses.codegen.ir.values import TRUE, Value, apply, below, cast, const, identity, inside, position, where, wide
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.reductions import accumulator
from fxpasses.codegen.lower.rules import aten, number, rule
from fxpasses.ops.facts import per_dimension

_MAX_UNROLL = 16


@dataclass(frozen=True)
class _Window:
    """Along one dimension, output o pools the inputs from start(o) up to end(o), in steps of `dilation`."""

    inputs: Size
    outputs: Size
    start: Callable[[Index], Index]
    end: Callable[[Index], Index]
    length: int  # the most inputs in one window
    last_cover: Callable[[Index], Index]  # the last output whose window may hold an input
    covers: int  # the most windows that hold one input
    padding: int = 0
    dilation: int = 1


def _sliding(
    x: View, pooled: View, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1
) -> list[_Window]:
    def window(inputs: Size, outputs: Size, length: int, step: int, pad: int, gap: int) -> _Window:
        reach = (length - 1) * gap + 1
        start, end = (lambda o: o * step - pad), (lambda o: o * step - pad + reach)
        return _Window(inputs, outputs, start, end, length, lambda i: (i + pad) // step, -(-reach // step), pad, gap)

    settings = (per_dimension(value, rank) for value in (kernel, stride or kernel, padding, dilation))
    return list(map(window, x.sizes[-rank:], pooled.sizes[-rank:], *settings))


def _adaptive(x: View, pooled: View, rank: int) -> list[_Window] | None:
    def window(inputs: int, outputs: int) -> _Window:
        start, end = (lambda o: o * inputs // outputs), (lambda o: (o * inputs + (inputs + outputs - 1)) // outputs)
        length = max(-(-(o + 1) * inputs // outputs) - o * inputs // outputs for o in range(outputs))
        covers = -(-outputs // inputs) + bool(inputs % outputs)
        return _Window(inputs, outputs, start, end, length, lambda i: (i * outputs + (outputs - 1)) // inputs, covers)

    known = all(type(size) is int and size > 0 for size in x.sizes[-rank:] + pooled.sizes[-rank:])
    return list(map(window, x.sizes[-rank:], pooled.sizes[-rank:])) if known else None


Term = Callable[[list[Index], Value], Value]


def _over_window(builder: Builder, op: str, windows: list[_Window], at: list[Index], term: Term) -> Value:
    """Reduces term(input's coordinates, whether it exists) over the window of the output `at`."""
    rank = len(windows)

    def formula(steps: list[Index]) -> Value:
        source, mask = at[:-rank], TRUE
        for window, o, step in zip(windows, at[-rank:], steps, strict=True):
            source.append(window.start(o) + step * window.dilation)
            mask = mask & inside(source[-1], window.inputs) & below(source[-1] - window.end(o), 0)
        return term(source, mask)

    return builder.fold(op, [window.length for window in windows], formula, _MAX_UNROLL)


def _over_covers(builder: Builder, windows: list[_Window], at: list[Index], term: Term) -> Value:
    """Sums term(output's coordinates, whether it exists) over the windows that hold the input `at`."""
    rank = len(windows)

    def formula(steps: list[Index]) -> Value:
        pooled, mask = at[:-rank], TRUE
        for window, i, step in zip(windows, at[-rank:], steps, strict=True):
            pooled.append(window.last_cover(i) - step)
            mask = mask & inside(pooled[-1], window.outputs) & below(i - window.end(pooled[-1]), 0)
        return where(mask, term(pooled, mask), 0)

    return builder.fold("sum", [window.covers for window in windows], formula, _MAX_UNROLL)


def _place(windows: list[_Window], at: list[Index]) -> Index:
    return weighted_sum(at[-len(windows) :], dense_strides([window.inputs for window in windows]))


def _place_type(windows: list[_Window]) -> torch.dtype:
    count = product(window.inputs + 2 * window.length * window.dilation for window in windows)
    return torch.int32 if type(count) is int and count < 1 << 31 else torch.int64


def _maximum(builder: Builder, out: Sequence[View], x: View, windows: Any) -> Any:
    if windows is None:
        return NotImplemented
    dtype = accumulator(builder.store(x).dtype)

    def element(source: list[Index], mask: Value) -> Value:
        return where(mask, cast(builder.read(x, source, mask), dtype), identity("max", dtype))

    def winner(at: list[Index]) -> Value:
        # As in eager, the first maximum wins, but the last NaN: a NaN's place is negated to rank it.
        best, kind = _over_window(builder, "max", windows, at, element), _place_type(windows)
        corner = _place(windows, [window.start(o) for window, o in zip(windows, at[-len(windows) :], strict=True)])

        def rank_of(source: list[Index], mask: Value) -> Value:
            value, place = element(source, mask), cast(position(_place(windows, source) - corner), kind)
            ranked = where(mask & apply("eq", value, best), place, identity("min", kind))
            return where(apply("ne", value, value), -place, ranked)

        return position(corner) + cast(apply("abs", _over_window(builder, "min", windows, at, rank_of)), torch.int64)

    builder.define(out[0], lambda at: _over_window(builder, "max", windows, at, element))
    return builder.define(out[1], winner)


def _route(builder: Builder, out: View, grad: View, indices: View, windows: Any) -> Any:
    """Sends each gradient to the input that won its window."""
    if windows is None:
        return NotImplemented
    builder.store(grad)
    builder.share(indices)  # or each input would search every window that covers it
    kind = _place_type(windows)

    def formula(at: list[Index]) -> Value:
        def share(pooled: list[Index], mask: Value) -> Value:
            won = apply(
                "eq", cast(builder.read(indices, pooled, mask), kind), cast(position(_place(windows, at)), kind)
            )
            return where(won, cast(builder.read(grad, pooled, mask), wide(out.dtype)), 0)

        return _over_covers(builder, windows, at, share)

    return builder.define(out, formula)


def _divisor(
    windows: list[_Window], at: list[Index], with_padding: bool, override: int | None, dtype: torch.dtype
) -> Value:
    if override:
        return const(override, dtype)

    def count(window: _Window, o: Index) -> Value:
        slack = window.padding * with_padding
        if (window.start(o) + slack).never_negative and window.end(o).always_below(window.inputs + slack + 1):
            return position(window.end(o) - window.start(o))
        end = apply("min", position(window.end(o)), number(window.inputs + slack, torch.int64))
        return end - apply("max", position(window.start(o)), -slack)

    counts = [cast(count(window, o), dtype) for window, o in zip(windows, at[-len(windows) :], strict=True)]
    return math.prod(counts[1:], start=counts[0])  # type: ignore[call-overload]


def _average(
    builder: Builder, out: View, x: View, windows: Any, with_padding: bool = False, override: Any = None
) -> Any:
    if windows is None or not x.dtype.is_floating_point:
        return NotImplemented
    dtype = wide(builder.store(x).dtype)

    def element(source: list[Index], mask: Value) -> Value:
        return where(mask, cast(builder.read(x, source, mask), dtype), 0)

    def formula(at: list[Index]) -> Value:
        return _over_window(builder, "sum", windows, at, element) / _divisor(windows, at, with_padding, override, dtype)

    return builder.define(out, formula)


def _spread(
    builder: Builder, out: View, grad: View, windows: Any, with_padding: bool = False, override: Any = None
) -> Any:
    if windows is None:
        return NotImplemented
    dtype = wide(builder.store(grad).dtype)

    def share(pooled: list[Index], mask: Value) -> Value:
        return cast(builder.read(grad, pooled, mask), dtype) / _divisor(windows, pooled, with_padding, override, dtype)

    return builder.define(out, lambda at: _over_covers(builder, windows, at, share))


def _max_pool(
    rank: int, builder: Builder, out: Any, x: View, kernel_size: Any, stride: Any = (), padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False,
) -> Any:  # fmt: skip
    return _maximum(builder, out, x, _sliding(x, out[0], rank, kernel_size, stride, padding, dilation))


def _max_pool_backward(
    rank: int, builder: Builder, out: View, grad: View, x: View, kernel_size: Any, stride: Any, padding: Any,
    dilation: Any, ceil_mode: bool, indices: View,
) -> Any:  # fmt: skip
    return _route(builder, out, grad, indices, _sliding(out, grad, rank, kernel_size, stride, padding, dilation))


def _adaptive_max_pool(rank: int, builder: Builder, out: Any, x: View, output_size: Any) -> Any:
    return _maximum(builder, out, x, _adaptive(x, out[0], rank))


def _adaptive_max_pool_backward(rank: int, builder: Builder, out: View, grad: View, x: View, indices: View) -> Any:
    return _route(builder, out, grad, indices, _adaptive(out, grad, rank))


def _avg_pool(
    rank: int, builder: Builder, out: View, x: View, kernel_size: Any, stride: Any = (), padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    windows = _sliding(x, out, rank, kernel_size, stride, padding)
    return _average(builder, out, x, windows, count_include_pad, divisor_override)


def _avg_pool_backward(
    rank: int, builder: Builder, out: View, grad: View, x: View, kernel_size: Any, stride: Any, padding: Any,
    ceil_mode: bool, count_include_pad: bool, divisor_override: int | None,
) -> Any:  # fmt: skip
    windows = _sliding(out, grad, rank, kernel_size, stride, padding)
    return _spread(builder, out, grad, windows, count_include_pad, divisor_override)


def _adaptive_pool(rank: int, builder: Builder, out: View, x: View, output_size: Any) -> Any:
    return _average(builder, out, x, _adaptive(x, out, rank))


def _adaptive_pool_backward(rank: int, builder: Builder, out: View, grad: View, x: View) -> Any:
    return _spread(builder, out, grad, _adaptive(out, grad, rank))


for _rank in (2, 3):
    _rules: dict[str, Callable[..., Any]] = {
        f"max_pool{_rank}d_with_indices": _max_pool,
        f"max_pool{_rank}d_with_indices_backward": _max_pool_backward,
        f"adaptive_max_pool{_rank}d": _adaptive_max_pool,
        f"adaptive_max_pool{_rank}d_backward": _adaptive_max_pool_backward,
        f"avg_pool{_rank}d": _avg_pool,
        f"avg_pool{_rank}d_backward": _avg_pool_backward,
        f"_adaptive_avg_pool{_rank}d": _adaptive_pool,
        f"_adaptive_avg_pool{_rank}d_backward": _adaptive_pool_backward,
    }
    for _name, _lower in _rules.items():
        rule(getattr(aten, _name).default)(partial(_lower, _rank))
