"""Shares a kernel's iterations out among programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fxpasses.codegen.ir.index import Axis, Index, digits_of
from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.sizes import ceil_div, hint, power_of_two, product
from fxpasses.codegen.ir.steps import Dim, Kernel, Tiled
from fxpasses.codegen.ir.tiling import LONGEST_HELD_COLUMN, LONGEST_HELD_ROW
from fxpasses.codegen.ir.values import Apply, Reduce, Substitution
from fxpasses.codegen.schedule.axes import product_axes, reduces_columns, unit_axes
from fxpasses.executable.target import Target

_MUCH_ARITHMETIC = 32  # operations
_SYMBOLIC_AT_LEAST = 256  # of a row's length, so that one kernel serves all short rows

Group = tuple[str, Sequence[Axis], int, int | None]  # a name, the axes that it joins, its block and its place


def tile(kernel: Kernel, target: Target) -> Tiled:
    if kernel.dots:
        return _product(kernel, target)
    if kernel.shares:
        return _rows_in_turn(kernel, target)
    if kernel.row and _wants_whole_columns(kernel):
        return _whole_columns(kernel, target)
    if kernel.row:
        return _columns(kernel, target) if reduces_columns(kernel) else _rows(kernel, target)
    return _transposing(kernel) or _pointwise(kernel, target)


def _flattened(kernel: Kernel, *groups: Group) -> tuple[Kernel, tuple[Dim, ...]]:
    mapping: dict[Axis, Index] = {}
    dims = []
    for name, axes, block, place in groups:
        if axes or place is not None:
            flat = Axis(name, product(axis.extent for axis in axes))
            mapping |= digits_of(flat, axes)
            dims.append(Dim(flat, block, place))
    return kernel.map(Substitution(mapping), [dim.axis for dim in dims]), tuple(dims)


def _length(row: Axis) -> int:
    return row.extent if type(row.extent) is int else max(hint(row.extent), _SYMBOLIC_AT_LEAST)


def _pointwise(kernel: Kernel, target: Target) -> Tiled:
    most = target.elements_per_program
    count = hint(kernel.numel)
    block = power_of_two(count // target.processors, most // 4, most)
    if any(load.dtype.itemsize == 1 and load.dtype != torch.bool for load in kernel.loads):
        # Expanding narrow numbers loads so little that each thread needs several loads in flight to cover their delay.
        loaded = sum(hint(product(axis.extent for axis in load.axes)) * load.dtype.itemsize for load in kernel.loads)
        block *= power_of_two(min(round(2 * count / loaded), count // (16 * most * target.processors)), 1, 4)
    return Tiled(*_flattened(kernel, ("x", kernel.axes, min(block, power_of_two(count)), 0)), warps=4)


def _transposing(kernel: Kernel) -> Tiled | None:
    """Square tiles, where accesses disagree on which axis runs through memory, so that all of them stay wide."""
    accesses = [store.index for store in kernel.stores] + [load.index for load in kernel.loads]
    lacking = {index: [axis.extent for axis in kernel.axes if axis not in index.axes] for index in accesses}
    packed = [load.index for load in kernel.loads if load.dtype == torch.int32]  # a word holds up to 16 neighbours
    whole = [i for i in accesses if not lacking[i] or (i in packed and hint(product(lacking[i])) <= 16)]
    unit = list(dict.fromkeys(axis for index in whole for axis in kernel.axes if index.stride(axis) == 1))
    if len(unit) < 2 or min(hint(axis.extent) for axis in unit[:2]) < 8:
        return None
    x, y = unit[:2]
    side = 64 if hint(kernel.numel) >= 1 << 20 else 32
    in_a_word = any(x not in index.axes for index in whole)  # then it is too short by itself
    xs = [*(axis for axis in kernel.axes if in_a_word and axis is not y and whole[0].stride(axis) == x.extent), x]
    others = [axis for axis in kernel.axes if axis not in (*xs, y)]
    blocks = [power_of_two(hint(product(axis.extent for axis in axes)), 8, side) for axes in ([y], xs)]
    return Tiled(
        *_flattened(kernel, ("b", others, 1, None), ("y", [y], blocks[0], 0), ("x", xs, blocks[1], 1)), warps=4
    )


def _rows(kernel: Kernel, target: Target) -> Tiled:
    assert kernel.row is not None
    rows, length = hint(kernel.numel), _length(kernel.row)
    live = max(1, sum(kernel.row in load.axes and len(load.axes) > 1 for load in kernel.loads))
    whole = type(kernel.row.extent) is int and length <= LONGEST_HELD_ROW // (1 if live <= 2 else 2)
    row_block = power_of_two(length) if whole else power_of_two(length, 16, 4096)
    if not whole and rows >= 8 * target.processors and not any(kernel.row in it.index.axes for it in kernel.stores):
        row_block = min(row_block, 2048)  # fewer warps wait for each other at every turn's maximum
    # Short rows share a program, as long as that leaves every processor some.
    block = power_of_two(min(2 * target.elements_per_program // row_block, rows // (2 * target.processors)), 1, 256)
    block = max(block, min(target.elements_per_program // 8 // row_block, power_of_two(rows)))
    per_thread = 16 if rows // block >= 2 * target.processors else 8
    warps = power_of_two(block * row_block // (32 * per_thread), 1 if rows > 4096 else 4, 16)
    return Tiled(*_flattened(kernel, ("x", kernel.axes, block, 0)), warps=warps, row_block=row_block)


def _rows_in_turn(kernel: Kernel, target: Target) -> Tiled:
    assert kernel.row is not None
    row_block = power_of_two(hint(kernel.row.extent))
    block = power_of_two(2048 // row_block)
    warps = 4 if row_block <= 2048 else 16
    # Tiles that are loaded ahead wait in shared memory. Triton loads none across an index check or a barrier.
    nbytes = sum(block * row_block * load.dtype.itemsize for load in kernel.loads if kernel.row in load.axes)
    turns = min(1 + target.shared_memory * 3 // 8 // max(nbytes, 1), 4)
    kernel, dims = _flattened(kernel, ("x", kernel.axes, block, 0))
    return Tiled(kernel, dims, warps, row_block, turns_in_flight=turns)


def _columns(kernel: Kernel, target: Target) -> Tiled:
    assert kernel.row is not None
    columns, length = hint(kernel.numel), _length(kernel.row)
    block = min(power_of_two(columns // target.processors, 8, 64), power_of_two(columns))
    row_block = power_of_two(length, 2, 4 * target.elements_per_program // block)
    warps = power_of_two(block * row_block // (32 * 16), 4, 8)
    if warps == 8 and length > row_block:
        # Much arithmetic takes many registers for each element, and many programs take turns better if they are small.
        if sum(isinstance(node, Apply) for node in kernel.nodes) > _MUCH_ARITHMETIC:
            row_block //= 2
        elif columns // block >= 6 * target.processors:
            row_block, warps = row_block // 2, 4
    return Tiled(*_flattened(kernel, ("x", kernel.axes, block, 0)), warps=warps, row_block=row_block)


def _wants_whole_columns(kernel: Kernel) -> bool:
    """Whether its accesses disagree on the axis that runs through memory, or it walks down its columns again."""
    assert kernel.row is not None
    units = set(unit_axes(kernel, [*kernel.loads, *kernel.stores]))
    across = [axis for axis in units if axis is not kernel.row and hint(axis.extent) >= 8]
    again = any(find(Reduce, [store.value]) and kernel.row in store.value.axes for store in kernel.stores)
    is_held = type(kernel.row.extent) is int and 8 <= kernel.row.extent <= LONGEST_HELD_COLUMN
    return is_held and bool(across) and (kernel.row in units or again)


def _whole_columns(kernel: Kernel, target: Target) -> Tiled:
    """A tile that is wide both ways and stays in registers, so that every access is wide and is made once."""
    assert kernel.row is not None
    unit = next(axis for axis in unit_axes(kernel, [*kernel.loads, *kernel.stores]) if axis is not kernel.row)
    row_block, columns = power_of_two(hint(kernel.row.extent)), hint(kernel.numel)
    block = min(power_of_two(columns // (2 * target.processors), 8, max(8192 // row_block, 16)), 128)
    axes = [*(axis for axis in kernel.axes if axis is not unit), unit]
    warps = power_of_two(block * row_block // (32 * 16), 4, 16)
    return Tiled(*_flattened(kernel, ("x", axes, block, 0)), warps=warps, row_block=row_block)


def _fills_device(kernel: Kernel, target: Target) -> bool:
    tiling = kernel.dots[0].tiling
    b, m, n = (product(axis.extent for axis in axes) for axes in product_axes(kernel))
    return hint(b * ceil_div(m, tiling.block_m) * ceil_div(n, tiling.block_n)) >= target.processors * 2 // 3


def is_too_narrow_to_share(kernel: Kernel, target: Target) -> bool:
    """Whether two products, each with half of this one's tile, would be slower by more than a launch costs."""
    dot = kernel.dots[0]
    if dot.tiling.block_m < 64:
        return False
    if kernel.axes[-1] in product_axes(kernel)[2]:
        return dot.tiling.block_n <= 32 and hint(dot.axis.extent) >= 1024
    return not _fills_device(kernel, target)  # the operands have swapped, and it is the rows that would be halved


def _product(kernel: Kernel, target: Target) -> Tiled:
    tiling, count = kernel.dots[0].tiling, len(kernel.dots)
    batch, rows, columns = product_axes(kernel)
    if tiling.block_m == 1:
        groups: list[Group] = [("b", batch + rows, 1, None), ("n", columns, max(tiling.block_n // count, 1), 0)]
        return Tiled(*_flattened(kernel, *groups), warps=tiling.warps, row_block=tiling.block_k, tiling=tiling)
    lefts, rights = len({dot.left for dot in kernel.dots}), len({dot.right for dot in kernel.dots})
    block_m, block_n = tiling.block_m, tiling.block_n
    # The choice was made for one product. Two share its block, unless that would slow a kernel that fills the device.
    if rights > 1:
        block_n = max(block_n // rights, 16)
    elif lefts > 1 and not (_fills_device(kernel, target) and block_m == 64):
        block_m = max(block_m // lefts, 16)
    itemsize = kernel.dots[0].left.dtype.itemsize
    stage = int((lefts * block_m * (tiling.left_bytes or itemsize) + rights * block_n * itemsize) * tiling.block_k)
    tiling = replace(tiling, stages=max(1, min(tiling.stages, target.shared_memory * 7 // 8 // stage)))
    groups = [("b", batch, 1, None), ("n", columns, block_n, 1), ("m", rows, block_m, 0)]
    return Tiled(*_flattened(kernel, *groups), warps=tiling.warps, tiling=tiling)
