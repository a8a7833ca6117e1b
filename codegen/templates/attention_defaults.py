"""The built-in heuristics for attention. The limits were fitted on an H100."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxpasses.codegen.ir.sizes import power_of_two
from fxpasses.codegen.templates.defaults import Candidates
from fxpasses.codegen.templates.problem import AttentionProblem
from fxpasses.executable.target import Target

_DECODING = 16  # queries
_SHORT = 256  # keys, up to which neither splitting them nor looking at the mask first pays
_MIDDLING = 2048


def ranking(p: AttentionProblem, target: Target) -> list[str]:
    """Without "aten" where timing on made-up data could not show what the library loses."""
    own = ["split_keys", "online_softmax"] if _shares(p, target) > 1 else ["online_softmax", "split_keys"]
    own = own if p.has_softmax else ["online_softmax"]
    is_decoding, longest = p.m <= _DECODING, max(p.m, p.n)
    needs_a_range = bool(p.symbolic) and not p.pads and longest <= _MIDDLING
    if not p.has_library or (p.masked and is_decoding) or (p.op == "sdpa" and needs_a_range):
        return own
    is_ours = p.op == "softmax" or p.has_bias or p.m <= 4 * _DECODING or longest <= 2 * _SHORT
    return [*own, "aten"] if is_ours else ["aten", *own]


def _rows(p: AttentionProblem) -> int:
    return p.m * p.group


def _programs(p: AttentionProblem, block_m: int) -> int:
    return p.batch // p.group * -(-_rows(p) // block_m)


def _shares(p: AttentionProblem, target: Target) -> int:
    """A power of two, so that their merge needs no mask."""
    if p.n <= _SHORT or p.m > 4 * _DECODING:
        return 1
    wanted = min(2 * target.processors // _programs(p, power_of_two(_rows(p), 16, 64)), p.n // 64, 64)
    return 1 << max(wanted, 1).bit_length() - 1


def _tiles(p: AttentionProblem, target: Target) -> Iterator[tuple[int, int, int, int]]:
    """Rows, columns, warps and stages. The last ones fit any card."""
    head = power_of_two(p.k, 16)
    if p.dtype == torch.float32:
        yield from [(64, 64, 4, 2) if head <= 64 else (128, 32, 8, 2)] * (p.has_softmax and head <= 128)
        yield from [(64, 32, 4, 2)] * (head <= 64) + [(32, 32, 4, 2)] * (head <= 128)
    elif not p.has_softmax:
        yield from [(64, 32, 4, 5)] * (head <= 64 and p.op == "flex_keys")
        yield from [(64, 64, 4, 3), (128, 32, 4, 3)] * (head <= 64)
        yield 64, 64, 8 if head > 128 and p.op == "flex_keys" else 4, 2
        yield from [(64, 32, 4 if head <= 128 else 8, 2), (32, 32, 4, 2)]
    else:
        yield from [(16, 32 if p.k >= 128 else 64, 2, 3)] * (_rows(p) <= 16 and p.n > _SHORT)
        is_diagonal = p.masked and not p.has_bias and p.op == "sdpa"  # of which narrow blocks skip more
        yield from [(64, 64 if is_diagonal else 128, 4, 2)] * (head <= 64 and p.n <= 2 * _SHORT)
        if head > 64 and _programs(p, 128) >= 2 * target.processors and p.n > _SHORT:
            yield (128, 128, 8, 3) if head == 128 else (128, 64, 8, 2)
        yield from [(64, 64, 4, 3), (128, 64, 4, 3), (64, 64, 4, 2), (64, 128, 4, 2), (64, 32, 4, 2)]
    yield from [(32, 16, 4, 2), (16, 16, 4, 1)]


def online_softmax(p: AttentionProblem, target: Target) -> Candidates:
    most_m, most_n = (power_of_two(min(size, block), 16) for size, block in zip((_rows(p), p.n), p.blocks, strict=True))
    tiles = dict.fromkeys((min(m, most_m), min(n, most_n), *rest) for m, n, *rest in _tiles(p, target))
    for block_m, block_n, warps, stages in tiles:
        is_busy = _programs(p, block_m) > 2 * target.processors  # so that the look at the mask delays nothing
        skip = int(p.masked and p.n > (block_n if is_busy else _SHORT))
        yield {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": stages, "skip": skip}


def split_keys(p: AttentionProblem, target: Target) -> Candidates:
    best = _shares(p, target)
    for k_split in dict.fromkeys(max(shares, 2) for shares in (best, best // 2)) if p.m <= 4 * _DECODING else ():
        yield from ({"k_split": k_split, **parameters} for parameters in online_softmax(p, target))


HEURISTICS = {"online_softmax": online_softmax, "split_keys": split_keys}
