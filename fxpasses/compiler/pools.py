"""Decides which of an Executable's buffers take turns in the same memory."""

from __future__ import annotations

import dataclasses

from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import value_at
from fxpasses.executable.joining import joined_lives


def with_pools(executable: Executable) -> Executable:
    """A shared root takes the smallest free pool that would hold it at the plans' hints, else a new one."""
    hints = {name: value for plan in executable.plans for name, value in plan.hints.items()}
    buffers, lives = dict(executable.buffers), joined_lives(executable)
    sizes: list[int] = []
    busy_until: dict[int, int] = {}
    for root, buffer in executable.buffers.items():
        if buffer.home in ("private", "escaping"):
            continue
        (first, last), pool, nbytes = lives[root], len(sizes), value_at(buffer.nbytes, hints)
        if buffer.home == "shared":
            free = [n for n, end in busy_until.items() if end < first and sizes[n] >= nbytes]
            pool = min(free, key=sizes.__getitem__, default=pool)
            busy_until[pool] = last
        if pool == len(sizes):
            sizes.append(nbytes)
        buffers[root] = dataclasses.replace(buffer, pool=pool)
    return dataclasses.replace(executable, buffers=buffers)
