"""Choose the gap between cuts that each step runs in.

With n cuts, in their fixed order, gap g lies before cut g, and gap n after the last. A step's window is the range of
gaps that its dependencies allow. docs/partitioning.md argues why the number of partitions is the minimum.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

from fxpasses.diagnostics.wording import format_bytes
from fxpasses.partition.dataflow import GRAPH_INPUT, Dataflow, FlowStep
from fxpasses.partition.placement import place

# Reordering may raise the estimated peak by this share, or by this many bytes, whichever is more.
MEMORY_SHARE = 0.10
MEMORY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Group:
    """The steps of one partition, in the order that they run."""

    steps: list[FlowStep]
    capturable: bool


def schedule(flow: Dataflow) -> tuple[list[Group], list[str]]:
    """The partitions in run order, and notes for the plan."""
    groups = wanted = _arrange(flow, reach=None)
    if sum(storage.nbytes for storage in flow.storages) <= MEMORY_BYTES:
        return groups, []
    original = peak_memory(flow, flow.steps)
    limit = original + max(MEMORY_BYTES, int(original * MEMORY_SHARE))
    peak = wanted_peak = peak_memory(flow, _flatten(groups))
    reach = sum(bool(step.reasons) for step in flow.steps)
    while peak > limit and reach > 0:
        reach //= 2
        groups = _arrange(flow, reach)
        peak = peak_memory(flow, _flatten(groups))
    if groups is wanted:
        return groups, []
    counts = [sum(group.capturable for group in candidate) for candidate in (wanted, groups)]
    return groups, [
        f"Reordering was held back: it would raise the estimated peak memory from {format_bytes(original)} to "
        f"{format_bytes(wanted_peak)}. This plan peaks at {format_bytes(peak)}, with {counts[1]} capturable "
        f"partitions where {counts[0]} were possible."
    ]


def peak_memory(flow: Dataflow, order: list[FlowStep]) -> int:
    """The most bytes that the graph's own tensors hold at once, if each is freed after its last use."""
    position = {step.index: place for place, step in enumerate(order)}
    change = [0] * (len(order) + 1)
    for storage in flow.storages:
        if storage.maker != GRAPH_INPUT:
            first = position[storage.maker]
            last = (
                len(order) - 1 if storage.is_returned else max(map(position.__getitem__, storage.users), default=first)
            )
            change[first] += storage.nbytes
            change[last + 1] -= storage.nbytes
    return max(accumulate(change))


def _flatten(groups: list[Group]) -> list[FlowStep]:
    return [step for group in groups for step in group.steps]


def _arrange(flow: Dataflow, reach: int | None) -> list[Group]:
    """With `reach`, no step that computes or allocates moves past more cuts than that."""
    steps = flow.steps
    cuts = [step for step in steps if step.reasons]
    home = list(accumulate((bool(step.reasons) for step in steps), initial=0))[:-1]  # each step's original gap
    first, last = _windows(flow, home, len(cuts), reach)
    opened = _fewest_gaps([(last[s.index], first[s.index]) for s in steps if s.effects.launches and not s.reasons])

    # From here on, positions are stages: indices into `opened`. Cuts, and views that can reach no open gap, do not
    # move, and count as part of the stage before them.
    low, high, preferred, stays = [], [], [], []
    for step, gap, start, end in zip(steps, home, first, last, strict=True):
        start, end, stage = bisect_left(opened, start), bisect_right(opened, end) - 1, bisect_right(opened, gap) - 1
        stays.append(bool(step.reasons) or start > end)
        low.append(stage if stays[-1] else start)
        high.append(stage if stays[-1] else end)
        preferred.append(stage)
    stages = place(flow, low, high, preferred)

    gaps: list[list[FlowStep]] = [[] for _ in range(len(cuts) + 1)]
    for step in steps:
        if not step.reasons:
            gaps[home[step.index] if stays[step.index] else opened[stages[step.index]]].append(step)
    return _group(gaps, cuts)


def _windows(flow: Dataflow, home: list[int], count: int, reach: int | None) -> tuple[list[int], list[int]]:
    """The first and the last gap that each step can run in."""
    steps = flow.steps
    first, last = [0] * len(steps), [count] * len(steps)
    for step in steps:
        index = step.index
        if step.reasons:  # what follows a cut starts in the next gap; what precedes it ends in this one
            first[index], last[index] = home[index] + 1, home[index]
            continue
        if reach is not None and (step.effects.launches or step.effects.base is None):
            first[index], last[index] = max(0, home[index] - reach), min(count, home[index] + reach)
        for earlier in step.after:
            if first[earlier] > first[index]:
                first[index] = first[earlier]
    for step in reversed(steps):
        for earlier in step.after:
            if last[step.index] < last[earlier]:
                last[earlier] = last[step.index]
    return first, last


def _fewest_gaps(windows: list[tuple[int, int]]) -> list[int]:
    """The fewest gaps such that each (last, first) window holds one: take the end of each window still missed."""
    opened: list[int] = []
    for last, first in sorted(set(windows)):
        if not opened or opened[-1] < first:
            opened.append(last)
    return opened


def _group(gaps: list[list[FlowStep]], cuts: list[FlowStep]) -> list[Group]:
    """A named cut stands alone. Automatic cuts, and views between them, share a partition."""
    groups: list[Group] = []
    shareable = False
    for index, gap in enumerate(gaps):
        for steps in (gap, cuts[index : index + 1]):
            if not steps:
                continue
            capturable = any(step.effects.launches and not step.reasons for step in steps)
            alone = capturable or any(reason.kind == "named" for reason in steps[0].reasons)
            if shareable and not alone:
                groups[-1].steps.extend(steps)
            else:
                groups.append(Group(steps, capturable))
            shareable = not alone
    return groups
