"""Decides which of an Executable's buffers take turns in the same memory."""

from __future__ import annotations

import dataclasses

from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import value_at


def with_pools(executable: Executable) -> Executable:
    """A shared root takes the smallest free pool that would hold it at the traced sizes, else a new one."""
    traced = {name: value for plan in executable.plans for name, value in plan.hints.items()}
    buffers = dict(executable.buffers)
    sizes: list[int] = []
    busy_until: dict[int, int] = {}
    for root, buffer in executable.buffers.items():
        if buffer.home in ("private", "escaping"):
            continue
        (first, last), pool, nbytes = executable.lives[root], len(sizes), value_at(buffer.nbytes, traced)
        if buffer.home == "shared":
            free = [n for n, end in busy_until.items() if end < first and sizes[n] >= nbytes]
            pool = min(free, key=sizes.__getitem__, default=pool)
            busy_until[pool] = last
        if pool == len(sizes):
            sizes.append(nbytes)
        buffers[root] = dataclasses.replace(buffer, pool=pool)
    return dataclasses.replace(executable, buffers=buffers)
