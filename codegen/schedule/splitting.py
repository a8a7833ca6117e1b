"""Turns one kernel into several: a long reduction into two stages, and a concatenation into its parts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import pairwise

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, constant, digits_of, flat_index, with_split
from fxpasses.codegen.ir.node import Rewriter, find
from fxpasses.codegen.ir.program import ExpandedStep, readers_and_writers
from fxpasses.codegen.ir.sizes import Size, ceil_div, hint, normal, power_of_two, quotient
from fxpasses.codegen.ir.steps import Kernel, Store
from fxpasses.codegen.ir.tiling import LONGEST_HELD_COLUMN
from fxpasses.codegen.ir.values import TRUE, Apply, Below, Load, Reduce, Substitution, below, identity, masked, where
from fxpasses.codegen.schedule.axes import reduces_columns, tidy
from fxpasses.codegen.schedule.merging import MAX_NODES
from fxpasses.executable.target import Target

_LONG_ROW = 1 << 15  # one program takes longer over this than a second kernel does
_LONG_COLUMN = 512
# Of rows that fill a program, and whose running sums fit its registers. Unaligned rows take more of those.
_SUMMED_WIDTHS = frozenset([*range(128, 4096), *range(4096, 8193, 8)])
_SHARE_ROWS, _SHARE_ELEMENTS = 4, 8192  # with fewer, partial sums are more to write and read than the pass they save

Matrix = tuple[Buffer, Size, Size]  # with its height and its width


def split_wide_concatenations(steps: Iterable[ExpandedStep]) -> Iterator[ExpandedStep]:
    """A concatenation that is too large to merge with anything has no reason to stay whole."""
    for step in steps:
        yield from split_parts(step) if isinstance(step, Kernel) and len(step.nodes) > MAX_NODES else [step]


def split_long_reductions(steps: Sequence[ExpandedStep], target: Target) -> Iterator[ExpandedStep]:
    by_rows = _walked_by_rows([step for step in steps if isinstance(step, Kernel) and not step.dots])
    for step in steps:
        reductions = [node for node in step.nodes if isinstance(node, Reduce)] if isinstance(step, Kernel) else []
        if not isinstance(step, Kernel) or len(reductions) != 1 or step.dots:
            yield step
        elif shares := _shares_beside_rows(step, reductions[0], by_rows, target):
            yield from map(tidy, _row_by_row(step, reductions[0], shares))
        elif (ways := _ways(step, target)) > 1:
            yield from map(tidy, _in_two_stages(step, reductions[0], ways))
        else:
            yield step


def _walked_by_rows(kernels: Sequence[Kernel]) -> set[Matrix]:
    """What reductions of rows touch, and what the pointwise kernels do that feed them or read their results."""
    pointwise = [kernel for kernel in kernels if not kernel.row]
    reading, feeding = readers_and_writers(pointwise)
    found: set[Matrix] = set()
    for kernel in kernels:
        if kernel.row and not reduces_columns(kernel):
            places = [i for b in kernel.reads for i in feeding[b]] + [i for b in kernel.writes for i in reading[b]]
            near = [kernel, *(pointwise[i] for i in places)]
            found.update((buffer, kernel.numel, kernel.row.extent) for k in near for buffer in k.reads | k.writes)
    return found


def _shares_beside_rows(kernel: Kernel, reduction: Reduce, by_rows: Set[Matrix], target: Target) -> int:
    """How many programs share a sum of columns whose matrix is also reduced by rows, as in a norm's backward."""
    width, height = kernel.numel, reduction.axis.extent
    if reduction.op != "sum" or type(width) is not int or width not in _SUMMED_WIDTHS or not reduces_columns(kernel):
        return 0
    whole = (load for load in kernel.loads if load.axes == {*kernel.axes, reduction.axis})
    if not any((load.buffer.storage, height, width) in by_rows for load in whole):
        return 0
    worth_it = min(hint(height) // _SHARE_ROWS, hint(height) * width // _SHARE_ELEMENTS) // target.processors
    return target.processors * min(worth_it, 4 if width <= 2048 else 1)  # as many as a processor runs at once


def _row_by_row(kernel: Kernel, reduction: Reduce, shares: int) -> list[Kernel]:
    """The first stage has the loops of a reduction of rows, so that it can fuse with one and load nothing again."""
    rows, columns = Axis("x", reduction.axis.extent), Axis("r", kernel.numel)
    term = Substitution({reduction.axis: rows.index, **digits_of(columns, kernel.axes)})(reduction.body)
    partials, _, second = _second_stage(kernel, reduction, Axis("share", shares))
    return [Kernel((rows,), (Store(partials, columns.index, term, shares=shares),), kernel.ops), second]


def _ways(kernel: Kernel, target: Target) -> int:
    """Into how many shares to cut each row so that every processor has work."""
    assert kernel.row is not None
    rows, length = hint(kernel.numel), hint(kernel.row.extent)
    if reduces_columns(kernel):
        programs, shortest, worth_it = -(-rows // 64), 64, length > _LONG_COLUMN and rows * length > 4 * _LONG_ROW
        if length <= LONGEST_HELD_COLUMN and rows >= 8 * target.processors:
            return 1  # then a norm's passes and its result can be one kernel
    else:
        programs, shortest, worth_it = rows, 4096, length > _LONG_ROW
    if not worth_it or programs >= 2 * target.processors:
        return 1
    ways = min(power_of_two(-(-4 * target.processors // programs)), power_of_two(length // shortest + 1) // 2)
    # Equal shares need no mask, and only then can the kernel that makes the terms be the one that sums them.
    even = (n for n in range(ways, ways * 2 // 3, -1) if quotient(kernel.row.extent, 16 * n) is not None)
    return next(even, ways)


def _in_two_stages(kernel: Kernel, reduction: Reduce, ways: int) -> list[Kernel]:
    length = reduction.axis.extent
    share, within = Axis("share", ways), Axis("r", normal(ceil_div(length, ways * 16) * 16))
    at = share.index * within.extent + within.index
    exists = below(at, length)
    body = masked(Substitution({reduction.axis: at})(reduction.body), exists)
    partial = Reduce(reduction.op, within, where(exists, body, identity(reduction.op, body.dtype)), body.dtype)

    partials, axes, second = _second_stage(kernel, reduction, share)
    return [Kernel(axes, (Store(partials, flat_index(axes), partial),), kernel.ops), second]


def _second_stage(kernel: Kernel, reduction: Reduce, share: Axis) -> tuple[Buffer, tuple[Axis, ...], Kernel]:
    """A buffer for partial results, its axes, and the kernel that finishes the work from it."""
    axes = (share, *kernel.axes) if reduces_columns(kernel) else (*kernel.axes, share)
    dtype, across = reduction.body.dtype, Axis("r", share.extent)
    partials = Buffer("partials", "scratch", dtype, normal(kernel.numel * share.extent), rewritten=True)
    loaded = Load(partials, dtype, Substitution({share: across.index})(flat_index(axes)), TRUE)
    return partials, axes, kernel.map(Rewriter(known={reduction: Reduce(reduction.op, across, loaded, dtype)}))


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
        axes = with_split(kernel.axes, axis, *inner)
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
    tests = [node.args[0] for node in kernel.nodes if isinstance(node, Apply) and node.op == "where"]
    axes = {axis.index: axis for axis in kernel.axes if type(axis.extent) is int}
    edges = [test for test in find(Below, tests) if test.index in axes and type(test.bound) is int]
    first = next((test for test in tests if test in edges), None)
    if kernel.row or kernel.dots or not isinstance(first, Below):
        return None, set()
    return axes[first.index], {test.bound for test in edges if test.index is first.index}
