"""The built-in heuristics. They time nothing: they read the shape and the card's properties.

Small products are bound by latency, so the aim is one wave: the smallest tile that gives each processor at most one
program, and a split of K where even that leaves most of them idle. The limits were fitted on an H100 and an H200.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from fxpasses.codegen.ir.sizes import power_of_two
from fxpasses.codegen.templates.problem import Problem
from fxpasses.executable.target import Target

Candidates = Iterator[dict[str, int]]
Tile = tuple[int, int]  # rows and columns of the result

_FEW_ROWS = 32  # up to here the operands swap, so that the weights fill the matrix unit's 64 rows
_LONG_LOAD = 350_000  # bytes that one program may load before a second kernel is the lesser cost
_STREAMING_LOAD = 1 << 20  # bytes a program, past which the library is faster on many rows
_SHORT_K = 384
_SMALL_OPERANDS = 1 << 23  # bytes
# Up to this many multiplications, a slower template costs less than a partition that is recorded for each size.
_WORTH_A_RANGE = 1 << 32


def ranking(p: Problem, target: Target) -> list[str]:
    """The templates, the most promising first."""
    names = dict.fromkeys([_favourite(p, target), "aten", "tiled", "decompose_k", "matvec"])
    return [name for name in names if name != "aten" or p.has_library]


def _favourite(p: Problem, target: Target) -> str:
    fastest = _fastest(p, target)
    most = _WORTH_A_RANGE if _uses_matrix_unit(p) and p.aligned else _WORTH_A_RANGE >> 4
    if fastest != "aten" or p.pads or p.batch * p.m * p.n * p.k > most:
        return fastest
    return "decompose_k" if _split(p, target, _one_wave(p, target)) > 1 else "tiled"


def _fastest(p: Problem, target: Target) -> str:
    if min(p.m, p.n) == 1 and _rows_are_contiguous(p) and p.batch * max(p.m, p.n) * 2048 >= min(p.k, 1 << 17):
        return "matvec"
    if _is_deep(p):
        return "decompose_k" if p.m * p.n <= (256 * 256 if _uses_matrix_unit(p) else 64 * 64) else "aten"
    work = p.batch * p.m * p.n * p.k
    if not _uses_matrix_unit(p) or not p.aligned:
        return "tiled" if work <= 1 << 22 and p.k <= 512 else "aten"
    if _is_short(p, target) and p.fused and not p.absorbed:
        return "tiled"
    tile = _one_wave(p, target)
    if p.m > 64:
        # Here the library's larger tiles win, unless the product is short or there is a kernel to be saved.
        alone = _count(p, tile, p.n)
        if alone > target.processors or (tile == (64, 128) and (p.k > 1024 or work > 1 << 29)):
            return "aten"
        if p.absorbed and work >= 1 << 29:
            return "aten"
        if sum(tile) * p.k * p.dtype.itemsize > _STREAMING_LOAD * _split(p, target, tile):
            return "aten"
    if not p.fused and p.m > _FEW_ROWS and work > (1 << 27 if min(p.m, p.n) > 128 else 1 << 30):
        return "aten"
    return "decompose_k" if _split(p, target, tile) > 1 else "tiled"


def _uses_matrix_unit(p: Problem) -> bool:
    return p.dtype != torch.float32 or p.tf32


def _rows_are_contiguous(p: Problem) -> bool:
    return (p.a_strides[1] if p.n < p.m else p.b_strides[0]) == 1


def _is_deep(p: Problem) -> bool:
    return p.k >= max(1024, 16 * p.batch * max(p.m, p.n))


def _is_short(p: Problem, target: Target) -> bool:
    """Many tiles with few steps each. Writing the result is then the cost, and an epilogue saves doing so twice."""
    is_large = p.m > 64 and p.n >= 64 and _count(p, (64, 128), p.n) > 2 * target.processors
    return is_large and p.k <= _SHORT_K and "k" not in p.symbolic and p.dtype.itemsize == 2


def _count(p: Problem, tile: Tile, columns: int) -> int:
    return p.batch * -(-p.m // tile[0]) * -(-columns // tile[1])


def _tiles(p: Problem) -> list[Tile]:
    """From the smallest to the largest."""
    if p.m <= _FEW_ROWS:
        rows = power_of_two(p.m, 16)
        return [(rows, 16)] * (p.columns <= 1024) + [(rows, 64)]
    return [(64, columns) for columns in (16, 32, 64, 128) if columns <= power_of_two(p.n, 16)][
        p.k >= 3072 and p.n > 16 :
    ]


def _one_wave(p: Problem, target: Target) -> Tile:
    tiles = _tiles(p)
    return next((tile for tile in tiles if _count(p, tile, p.columns) <= target.processors), tiles[-1])


def _split(p: Problem, target: Target, tile: Tile) -> int:
    room = target.processors // _count(p, tile, p.columns)
    long = sum(tile) * p.k * p.dtype.itemsize > _LONG_LOAD
    most = max(min(room, p.k // 256), 1) if long or (room >= 3 and p.k >= 1024) else 1
    return even_split(p, most, 128)


def even_split(p: Problem, most: int, block_k: int) -> int:
    """The nearest split that gives each share whole blocks, if one is near."""
    return next((split for split in range(most, most // 2, -1) if p.k % (split * block_k) == 0), most)


def splits_around(best: int) -> Iterable[int]:
    return dict.fromkeys(max(split, 2) for split in (best, best // 2, 2 * best))


def _parameters(p: Problem, target: Target, tile: Tile, split: int) -> dict[str, int]:
    swap = p.m <= _FEW_ROWS and tile[1] >= 64
    length, programs = -(-p.k // split), _count(p, tile, p.columns) * split
    # Shorter blocks give a short product a pipeline at all, and suit one that does nothing but stream its operands.
    short = 128 < length <= 256 or (_is_deep(p) and length >= 1024 and programs <= 4 * split)
    least_k = max(16, 32 // p.dtype.itemsize)
    block_k = power_of_two(length, least_k, (128 if short else 256) // p.dtype.itemsize)
    # A lone program may take most of its processor's shared memory; otherwise two should fit. With few rows and a
    # full device, a short pipeline leaves room for the next kernel to start early, which gains more than depth does.
    room = target.shared_memory * 7 // 8 if programs <= target.processors else target.shared_memory // 2
    depth = 4 if p.m <= _FEW_ROWS and programs >= target.processors * 7 // 8 else 6
    if room < 4 * sum(tile) * block_k * p.dtype.itemsize:
        block_k = max(block_k // 2, least_k)
    stages = max(2, min(depth, -(-length // block_k), room // (sum(tile) * block_k * p.dtype.itemsize)))
    block_m, block_n = tile[::-1] if swap else tile
    return {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": block_k,
        "stages": stages,
        "swap": int(swap),
        "prefetch": 512,
    }


def matvec(p: Problem, target: Target) -> Candidates:
    if min(p.m, p.n) > 8:
        return
    swap, outputs = int(p.n < p.m), max(p.m, p.n)
    if not _rows_are_contiguous(p):
        yield {"block_n": power_of_two(outputs, 1, 64), "block_k": power_of_two(p.k, 1, 64), "swap": swap}
    elif p.k > 8192 or "k" in p.symbolic:
        block_k = 2048 if p.dtype.itemsize == 1 else 512
        yield from ({"block_n": rows, "block_k": block_k, "swap": swap, "prefetch": block_k} for rows in (4, 8))
    else:
        # A program holds its rows whole, and so can load them before the kernel ahead of it has finished.
        block_k = power_of_two(p.k, 16)
        best = 1 if block_k > 4096 else 2 if outputs <= 16 * target.processors else max(4, 1024 // block_k)
        for rows in dict.fromkeys([best, 1, 2, 4, 8]):
            yield {"block_n": rows, "block_k": block_k, "warps": 8 if block_k >= 4096 else 4, "swap": swap}


def tiled(p: Problem, target: Target) -> Candidates:
    if _is_short(p, target):  # several programs share a processor, so that one stores while another multiplies
        tile = 64, power_of_two(p.n, 64, 128)
        yield _parameters(p, target, tile, 1) | {"block_k": 32 if p.k % 64 else 64, "stages": 3, "warps": 4}
    larger = [(128, 128)] * (min(p.m, p.n) >= 128)
    for tile in dict.fromkeys([_one_wave(p, target), *_tiles(p), *larger]):
        yield _parameters(p, target, tile, 1) | {"warps": 8 if tile in larger else 4}


def decompose_k(p: Problem, target: Target) -> Candidates:
    if _is_deep(p):
        small = (p.m + p.n) * p.k * p.batch * p.dtype.itemsize <= _SMALL_OPERANDS
        tile = power_of_two(p.m, 16, 32 if small else 64), power_of_two(p.n, 16, 32 if small else 64)
        room = target.processors * (2 if small else 1) // _count(p, tile, p.n)
        best = power_of_two(min(room, p.k // 128) + 1) // 2
    else:
        tile = _one_wave(p, target)
        best = _split(p, target, tile)
    for k_split in splits_around(best):
        yield {"k_split": k_split, **_parameters(p, target, tile, k_split)}


def aten(p: Problem, target: Target) -> Candidates:
    yield {}


HEURISTICS = {"decompose_k": decompose_k, "matvec": matvec, "tiled": tiled, "aten": aten}
