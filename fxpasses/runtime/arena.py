"""Packs buffers into one block, so that those which are not alive together share memory."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

ALIGNMENT = 256


@dataclass(frozen=True)
class Life:
    key: int
    nbytes: int
    first: int  # the first and the last step that use it
    last: int


@dataclass(frozen=True)
class Packing:
    nbytes: int
    offsets: dict[int, int]
    heirs: list[tuple[int, int]]  # (earlier, later) wherever one buffer takes over memory from another


def pack(lives: Iterable[Life], room: int | None = None) -> Packing:
    """Gives each buffer, in order of birth, the lowest gap that it fits. One that would pass `room` is left out."""
    alive: list[tuple[int, int, int, Life]] = []  # by start; the third field only breaks ties
    past: list[tuple[int, int, int]] = []
    offsets, heirs, total = {}, [], 0
    for count, life in enumerate(sorted(lives, key=lambda life: (life.first, -life.nbytes))):
        past += [(start, end, old.key) for start, end, _, old in alive if old.last < life.first]
        alive = [entry for entry in alive if entry[3].last >= life.first]
        size, low = -(-life.nbytes // ALIGNMENT) * ALIGNMENT, 0
        for start, end, _, _ in alive:
            if start - low >= size:
                break
            low = max(low, end)
        if room is not None and low + life.nbytes > room:
            continue
        high = low + size
        heirs += [(key, life.key) for start, end, key in past if start < high and low < end]
        past = [(start, end, key) for start, end, key in past if start < low or high < end]
        bisect.insort(alive, (low, high, count, life))
        offsets[life.key], total = low, max(total, high)
    return Packing(total, offsets, heirs)
