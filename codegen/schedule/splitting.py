"""Turns one kernel into several: a long reduction into two stages, and a concatenation into its parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from fxpasses.codegen.ir.index import Axis, constant, dense_strides, weighted_sum
from fxpasses.codegen.ir.node import Rewriter
from fxpasses.codegen.ir.program import Buffer, Kernel, Store
from fxpasses.codegen.ir.sizes import ceil_div, hint, normal, power_of_two
from fxpasses.codegen.ir.values import TRUE, Apply, Below, Load, Reduce, Substitution, below, identity, masked, where
from fxpasses.codegen.schedule.axes import reduces_columns, tidy
from fxpasses.codegen.target import Target

_LONG_ROW = 1 << 15  # one program takes longer over this than a second kernel does
_LONG_COLUMN = 512


def split_long_reductions(steps: Sequence[Any], target: Target) -> Iterator[Any]:
    for step in steps:
        if not isinstance(step, Kernel):
            yield step
            continue
        kernel = tidy(step)
        reductions = [node for node in kernel.nodes if isinstance(node, Reduce)]
        ways = _ways(kernel, target) if len(reductions) == 1 and not kernel.dots else 1
        yield from map(tidy, _in_two_stages(kernel, reductions[0], ways)) if ways > 1 else [kernel]


def _ways(kernel: Kernel, target: Target) -> int:
    """Into how many shares to cut each row so that every processor has work."""
    assert kernel.row is not None
    rows, length = hint(kernel.numel), hint(kernel.row.extent)
    if reduces_columns(kernel):
        programs, shortest, worth_it = -(-rows // 64), 64, length > _LONG_COLUMN and rows * length > 4 * _LONG_ROW
    else:
        programs, shortest, worth_it = rows, 4096, length > _LONG_ROW
    if not worth_it or programs >= 2 * target.processors:
        return 1
    return min(power_of_two(-(-4 * target.processors // programs)), power_of_two(length // shortest + 1) // 2)


def _in_two_stages(kernel: Kernel, reduction: Reduce, ways: int) -> list[Kernel]:
    length = reduction.axis.extent
    share, within = Axis("share", ways), Axis("r", normal(ceil_div(length, ways * 16) * 16))
    at = share.index * within.extent + within.index
    exists = below(at, length)
    body = masked(Substitution({reduction.axis: at})(reduction.body), exists)
    partial = Reduce(reduction.op, within, where(exists, body, identity(reduction.op, body.dtype)), body.dtype)

    axes = (share, *kernel.axes) if reduces_columns(kernel) else (*kernel.axes, share)
    slot = weighted_sum(axes, dense_strides([axis.extent for axis in axes]))
    partials = Buffer("partials", "scratch", body.dtype, normal(kernel.numel * ways), rewritten=True)
    across = Axis("r", ways)
    loaded = Load(partials, body.dtype, Substitution({share: across.index})(slot), TRUE)
    second = kernel.map(Rewriter(known={reduction: Reduce(reduction.op, across, loaded, body.dtype)}))
    return [Kernel(axes, (Store(partials, slot, partial),), kernel.ops), second]


def split_parts(kernel: Kernel) -> list[Kernel]:
    """One kernel for each part of a concatenation, free of masks, so that each can fuse with its own producer.

    Parts of one size that load the same elements, as the halves of a rotation do, stay in one kernel.
    """
    axis, edges = _seams(kernel)
    if axis is None:
        return [kernel]
    parts: list[Kernel] = []
    for start, end in pairwise([0, *sorted(edges), axis.extent]):
        inner = [Axis(axis.name, end - start)] if end - start > 1 else []
        axes = [new for old in kernel.axes for new in (inner if old is axis else [old])]
        part = kernel.map(Substitution({axis: (inner[0].index if inner else constant(0)) + start}), axes)
        common = set(part.loads) & set(parts[-1].loads) if parts and parts[-1].axes == part.axes else ()
        if any(load.axes == set(axes) for load in common):
            parts[-1] = replace(part, stores=parts[-1].stores + part.stores)
        else:
            parts.append(part)
    if len(parts) > 1 and any(store.buffer.rewritten or store.buffer.in_parts for store in kernel.stores):
        return [kernel]
    for store in kernel.stores:
        store.buffer.in_parts = not store.buffer.rewritten
    return [tidy(part) for part in parts]


def _seams(kernel: Kernel) -> tuple[Axis | None, set[int]]:
    """An axis along which the kernel selects between values, and the positions at which the selection changes."""
    seams: dict[Axis, set[int]] = {}
    if kernel.row is None and not kernel.dots:
        for node in kernel.nodes:
            if isinstance(node, Apply) and node.op == "where" and isinstance(test := node.args[0], Below):
                for axis in kernel.axes:
                    if test.index is axis.index and type(test.bound) is int and type(axis.extent) is int:
                        seams.setdefault(axis, set()).add(test.bound)
    return next(iter(seams.items()), (None, set()))
