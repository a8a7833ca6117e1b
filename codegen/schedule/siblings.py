"""Lets independent kernels share one launch, each on its own range of programs."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fxpasses.codegen.ir.program import ScheduledStep, depths, predecessors
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import Call, Siblings, Tiled
from fxpasses.executable.target import Target

_MAX_MEMBERS, _MAX_SHAPES, _MAX_BUFFERS = 16, 4, 160
_LITTLE_BYTES = 1 << 16
_EARLY = 3  # the most steps by which one that holds much memory runs before it is needed


def share_launches(steps: Sequence[Tiled | Call], target: Target) -> Iterator[ScheduledStep]:
    """The steps in an order in which they can run, with the Tiled kernels gathered into launches."""
    before = predecessors(steps)
    kernels = {i: step for i, step in enumerate(steps) if isinstance(step, Tiled)}
    open_groups: dict[Any, list[list[int]]] = defaultdict(list)
    group_of: list[list[int]] = []
    earliest = depths(before)
    due = _due(steps, before, earliest)
    for i, (step, depth) in enumerate(zip(steps, earliest, strict=True)):
        group: list[int] = []
        if isinstance(step, Tiled):
            tiling = step.tiling and (step.tiling.template, step.tiling.stages)
            groups = open_groups[depth, step.warps, tiling]
            with_room = (g for g in groups[-8:] if len(g) < _MAX_MEMBERS and abs(due[g[0]] - due[i]) <= _EARLY)
            group = next((g for g in with_room if _fits([kernels[j] for j in g], step, target)), group)
            if not group:
                groups.append(group)
        group.append(i)
        group_of.append(group)
    for group in _in_order(group_of, before):
        first = steps[group[0]]
        yield first if isinstance(first, Call) else Siblings(tuple(kernels[i] for i in group))


def _due(steps: Sequence[Tiled | Call], before: list[set[int]], earliest: list[int]) -> list[int]:
    """The depth at which each step is needed or, if it would hold little memory until then, at which it can run.

    What a backward recomputes could all run at its start. Sharing one launch would keep every layer's alive at once.
    """
    latest: dict[int, int] = {}
    for i in reversed(range(len(steps))):
        for j in before[i]:
            needed = latest.setdefault(i, earliest[i]) - 1
            latest[j] = min(latest.get(j, needed), needed)
    held = [sum(hint(b.nbytes) for b in step.reads | step.writes if b.role in ("scratch", "result")) for step in steps]
    little = max(_LITTLE_BYTES // 2, max(held, default=0) // 16)
    waits = (held[i] > little and latest.get(i, depth) > depth + _EARLY for i, depth in enumerate(earliest))
    return [latest[i] if is_late else earliest[i] for i, is_late in enumerate(waits)]


def _fits(group: list[Tiled], new: Tiled, target: Target) -> bool:
    members = [*group, new]
    shapes = {(member.dims, member.kernel.op_names) for member in members}
    buffers = sum(len(member.reads | member.writes) for member in members)
    if len(shapes) > _MAX_SHAPES or buffers > _MAX_BUFFERS:
        return False
    related = any(member.writes & new.writes or (new.tiling and member.reads & new.reads) for member in group)
    # A kernel that fills the device gains nothing from company, and would be held to the others' registers.
    small = all(hint(member.programs) <= 4 * target.processors for member in members)
    if len(shapes) == 1 and all(map(_makes_little, members)):  # one body, as for an optimizer's weights of one size
        return True
    return (related and (small or new.lane is None)) or (small and (len(shapes) == 1 or new.tiling is None))


def _makes_little(tiled: Tiled) -> bool:
    """Whether it takes next to no more memory for running early, and is no product."""
    made = sum(hint(buffer.nbytes) for buffer in tiled.writes if buffer.role != "input")
    return made <= _LITTLE_BYTES and not (tiled.tiling or tiled.lane)


def _in_order(group_of: list[list[int]], before: list[set[int]]) -> Iterator[list[int]]:
    """The groups in program order, as far as their members' dependencies allow."""
    waits: dict[int, set[int]] = {group[0]: set() for group in group_of}
    releases: dict[int, set[int]] = defaultdict(set)
    for i, earlier in enumerate(before):
        for j in earlier:
            waits[group_of[i][0]].add(group_of[j][0])
            releases[group_of[j][0]].add(group_of[i][0])
    ready = [leader for leader, missing in waits.items() if not missing]
    while ready:
        leader = heapq.heappop(ready)
        yield group_of[leader]
        for follower in releases[leader]:
            waits[follower].remove(leader)
            if not waits[follower]:
                heapq.heappush(ready, follower)
