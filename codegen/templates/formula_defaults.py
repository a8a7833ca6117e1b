"""The built-in heuristics for a product whose operand is a formula. The limits were fitted on an H100.

Unpacking costs instructions and not bytes, so these want several programs on each processor where others want one.
"""

from __future__ import annotations

import torch

from fxpasses.codegen.ir.sizes import power_of_two
from fxpasses.codegen.ir.tiling import FEW_USES
from fxpasses.codegen.templates.defaults import Candidates, even_split, splits_around
from fxpasses.codegen.templates.problem import Problem
from fxpasses.executable.target import Target


def _sides(p: Problem) -> tuple[int, int]:
    """The formula's own rows or columns, and those of the other operand, which each of its elements is used for."""
    return (p.m, p.n) if p.formula == "a" else (p.n, p.m)


def is_worth_fusing(p: Problem) -> bool:
    """Each tile of uses computes the formula again. Past a few, storing it once for the library is quicker."""
    if p.shuffled:  # only with so few is the other operand put in its order in registers, and not by single loads
        return _sides(p)[1] <= FEW_USES
    if p.dtype == torch.float32 and not p.tf32:
        return _sides(p)[1] <= 64
    return _sides(p)[1] <= (128 if p.bits < 8 * p.dtype.itemsize else 64)


def ranking(p: Problem, target: Target) -> list[str]:
    first = "matvec" if _sides(p)[1] == 1 and p.run else "decompose_k" if _split(p, target) > 1 else "tiled"
    return list(dict.fromkeys([first, "tiled", "decompose_k", "matvec", "aten"]))


def _unpacks_cheaply(p: Problem) -> bool:
    """Its threads unpack two numbers along K at a time. Then memory is the limit, and long blocks keep it busy."""
    return p.bits < 8 and p.run * p.bits > 64 and p.dtype.itemsize == 2 and _sides(p)[1] <= FEW_USES


def _unpacks_rows(p: Problem) -> bool:
    """A thread has to hold the four rows that share 16 bits, which takes a tile of 128."""
    return p.bits < 8 and p.across and not p.run and p.dtype.itemsize == 2 and _sides(p)[1] <= 64


def _launch_rows(p: Problem) -> int:
    return max(_sides(p)[0], p.columns * (p.formula == "b"))


def _tile(p: Problem, target: Target) -> tuple[int, int, int]:
    own, uses = _sides(p)
    is_large = _unpacks_cheaply(p) and not p.shuffled  # a large tile of shuffled words goes through shared memory
    is_tall = _unpacks_rows(p) or (is_large and p.batch * _launch_rows(p) > 2 * 64 * target.processors)
    length = 256 if is_large and p.k % 256 == 0 else 128
    return power_of_two(own, 16, 128 if is_tall else 64), power_of_two(uses, 16, 128), length


def _split(p: Problem, target: Target) -> int:
    uses, (rows, columns, length) = _sides(p)[1], _tile(p, target)
    programs = p.batch * -(-_launch_rows(p) // rows) * -(-uses // columns)
    waves = 2 if uses > 32 else 4 if p.bits > 8 else 8 if p.bits > 4 or uses > 16 else 16
    shortest = 512 if uses <= 16 else 1024  # or the partial sums would be as large as the weights
    enough = 256  # programs, past which K is cut at most eight ways
    if p.shuffled:
        waves, shortest, enough = 7 if uses <= 16 else 4, 256, 512
    elif _unpacks_cheaply(p):
        waves, shortest = 3 if uses <= 16 else 2, 512
    elif _unpacks_rows(p):
        waves, shortest = 4, 512
    most = max(min(waves * target.processors // programs, p.k // shortest, max(8, enough // programs)), 1)
    return even_split(p, most, length)


def _tiles(p: Problem, target: Target, split: int) -> Candidates:
    """The formula is on the left, where the matrix unit takes it from registers."""
    rows, columns, length = _tile(p, target)
    deep = (rows, columns) != (128, 32) if _unpacks_cheaply(p) else split == 1  # so that two fit on a processor
    for most, stages in dict.fromkeys(((length, 3 + deep), (128, 3 + deep), (64, 3), (32, 2))):
        block_k = power_of_two(-(-p.k // split), 32, most)
        tile = {"block_m": rows, "block_n": columns, "block_k": block_k, "stages": stages}
        yield tile | {
            "warps": 2 if p.bits == 8 and columns == 16 else 4,
            "swap": int(p.formula == "b"),
            "prefetch": 1024,
        }


def matvec(p: Problem, target: Target) -> Candidates:
    if _sides(p)[1] > 1 or not p.run:
        return
    run = 1 if "k" in p.symbolic else next(n for n in (64, 32, 16, 8, 4, 2, 1) if n <= p.run and p.k % n == 0)
    common, whole = {"run": run, "swap": int(p.formula == "a")}, power_of_two(p.k, run)
    if p.across:
        block_k = min(whole, 32 * run)
        yield {"block_n": 8, "block_k": block_k, "warps": max(block_k // run // 4, 1), **common}
    # A program that holds its rows whole can load them before the kernel ahead of it has finished. That pays for
    # weights of 8 bits, and is slower for those of 4.
    in_bytes = p.bits == 8
    block_k = min(whole, (128 if in_bytes else 64) * run)
    looped = {"block_k": block_k, "warps": max(block_k // run // 32, 1), "prefetch": 4096 if in_bytes else block_k}
    for rows in (2, 4) if in_bytes else (4, 8, 2):
        if in_bytes and whole <= 256 * run and "k" not in p.symbolic:
            yield {"block_n": rows, "block_k": whole, "warps": max(whole // run // 64, 1), **common}
        yield {"block_n": rows, **looped, **common}


def tiled(p: Problem, target: Target) -> Candidates:
    return _tiles(p, target, 1)


def decompose_k(p: Problem, target: Target) -> Candidates:
    for k_split in splits_around(_split(p, target)):
        yield from ({"k_split": k_split, **tile} for tile in _tiles(p, target, k_split))


HEURISTICS = {"decompose_k": decompose_k, "matvec": matvec, "tiled": tiled}
