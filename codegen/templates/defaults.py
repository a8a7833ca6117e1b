"""The built-in heuristics. They time nothing: they read the shape and the card's properties."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxpasses.codegen.ir.sizes import power_of_two
from fxpasses.codegen.target import Target
from fxpasses.codegen.templates.problem import Problem

Candidates = Iterator[dict[str, int]]


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(power_of_two(value), high))


def _tiles(p: Problem, block_m: int, block_n: int) -> int:
    return p.batch * -(-p.m // block_m) * -(-p.n // block_n)


def ranking(p: Problem, target: Target) -> list[str]:
    """The templates, the most promising first."""
    rest = ["aten", "tiled", "decompose_k", "matvec"]
    return list(dict.fromkeys([_favourite(p, target), *rest]))


def _favourite(p: Problem, target: Target) -> str:
    if p.symbolic - {"k"}:
        return "aten"  # one tile cannot suit every size, and the library picks again for each
    if _vector(p) is not None and max(p.m, p.n) * p.batch >= target.processors:
        return "matvec"
    if p.k >= 1024 and _tiles(p, 64, 64) <= 8:
        return "decompose_k"
    if p.dtype == torch.float32 and not p.tf32:
        return "tiled" if p.batch * p.m * p.n * p.k <= 1 << 22 else "aten"
    if p.m > 4096 or p.batch * p.m * p.n * p.k > 1 << 30:
        return "aten"
    return "decompose_k" if p.k >= 2048 and _tiles(p, 64, 64) <= target.processors // 4 else "tiled"


def _vector(p: Problem) -> int | None:
    """The `swap` that makes this a vector times a matrix whose rows are contiguous, if there is one."""
    if p.m == 1 and "m" not in p.symbolic and p.b_strides[0] == 1:
        return 0
    return 1 if p.n == 1 and "n" not in p.symbolic and p.a_strides[1] == 1 else None


def matvec(p: Problem, target: Target) -> Candidates:
    if min(p.m, p.n) > 8:
        return
    swap = int(p.n < p.m)
    outputs = max(p.m, p.n)
    if (p.a_strides[1] if swap else p.b_strides[0]) != 1:
        yield {"block_n": _clamp(outputs, 1, 64), "block_k": _clamp(p.k, 1, 64), "swap": swap}
        return
    block_k = _clamp(p.k, 16, 8192)
    block_n = _clamp(min(16384 // block_k, outputs // (2 * target.processors)), 2, 16)
    for rows in dict.fromkeys([block_n, 2, 4, 8]):
        yield {"block_n": rows, "block_k": block_k, "warps": 8 if rows * block_k > 16384 else 4, "swap": swap}


def _tile(p: Problem, target: Target, block_m: int, block_n: int, length: int) -> dict[str, int]:
    block_k = _clamp(length, 16, 256 // p.dtype.itemsize)
    stage = (block_m + block_n) * block_k * p.dtype.itemsize
    stages = max(2, min(5, -(-length // block_k), target.shared_memory // 2 // stage))
    return {"block_m": block_m, "block_n": block_n, "block_k": block_k, "stages": stages}


def tiled(p: Problem, target: Target) -> Candidates:
    shapes = [(128, 128), (64, 128), (64, 64), (64, 32), (32, 32), (16, 32)]
    shapes = list(dict.fromkeys((_clamp(p.m, 16, m), _clamp(p.n, 16, n)) for m, n in shapes))
    filling = [shape for shape in shapes if _tiles(p, *shape) >= target.processors * 2 // 3]
    for shape in dict.fromkeys([*filling[:1], *shapes[::-1]]):
        yield _tile(p, target, *shape, p.k)


def decompose_k(p: Problem, target: Target) -> Candidates:
    block_m, block_n = _clamp(p.m, 16, 64), _clamp(p.n, 16, 64)
    best = _clamp(min(target.processors // _tiles(p, block_m, block_n), p.k // 128), 2, 256)
    for k_split in dict.fromkeys([best, max(best // 2, 2), 2 * best]):
        yield {"k_split": k_split, **_tile(p, target, block_m, block_n, -(-p.k // k_split))}


def aten(p: Problem, target: Target) -> Candidates:
    yield {}


HEURISTICS = {"decompose_k": decompose_k, "matvec": matvec, "tiled": tiled, "aten": aten}
