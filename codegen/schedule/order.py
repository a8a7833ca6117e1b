"""A program's steps in an order in which they can run. No question or change walks the whole program."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.program import ExpandedStep, conflicts

_SPACING = 1 << 64
_MAX_DELAYED = 32  # a merge that holds up more steps than this keeps too much alive, and takes long to check


class Order:
    """Each step has a rank, with gaps between. `steps`, and each buffer's readers and writers, are sorted by it."""

    def __init__(self, steps: Iterable[ExpandedStep]) -> None:
        self.steps: list[ExpandedStep] = []
        self.ranks: dict[ExpandedStep, int] = {}
        self.rank = self.ranks.__getitem__
        self.readers: dict[Buffer, list[ExpandedStep]] = defaultdict(list)
        self.writers: dict[Buffer, list[ExpandedStep]] = defaultdict(list)
        for i, step in enumerate(steps):
            self._enter(step, i * _SPACING)

    def _lists_of(self, step: ExpandedStep) -> list[list[ExpandedStep]]:
        return [self.steps, *(self.readers[b] for b in step.reads), *(self.writers[b] for b in step.writes)]

    def _enter(self, step: ExpandedStep, rank: int) -> None:
        self.ranks[step] = rank
        for steps in self._lists_of(step):
            insort(steps, step, key=self.rank)

    def _index(self, steps: list[ExpandedStep], step: ExpandedStep) -> int:
        return bisect_left(steps, self.rank(step), key=self.rank)

    def remove(self, step: ExpandedStep) -> None:
        for steps in self._lists_of(step):
            del steps[self._index(steps, step)]
        del self.ranks[step]

    def following(self, step: ExpandedStep, count: int) -> list[ExpandedStep]:
        start = self._index(self.steps, step) + 1
        return self.steps[start : start + count]

    def replace(self, old: ExpandedStep, new: Sequence[ExpandedStep]) -> None:
        def room() -> int:
            return next((self.rank(step) - self.rank(old) for step in self.following(old, 1)), _SPACING)

        if room() < len(new):
            self.ranks.update((step, i * _SPACING) for i, step in enumerate(self.steps))
        start, gap = self.rank(old), room() // max(len(new), 1)
        self.remove(old)
        for i, step in enumerate(new):
            self._enter(step, start + i * gap)

    def delayed_by_merging(self, first: ExpandedStep, second: ExpandedStep) -> list[ExpandedStep] | None:
        """The steps between the two that need the first, or None if one of them must precede the second."""
        found: dict[ExpandedStep, None] = {}
        unvisited = [first]
        while unvisited:
            for step in self._successors(unvisited.pop(), self.rank(second)):
                if step not in found:
                    if len(found) == _MAX_DELAYED or conflicts(step, second):
                        return None
                    found[step] = None
                    unvisited.append(step)
        return sorted(found, key=self.rank)

    def _successors(self, step: ExpandedStep, end: int) -> Iterator[ExpandedStep]:
        """The later steps that conflict with it, up to the rank `end`."""
        rivals = [self.readers[buffer] for buffer in step.writes] + [self.writers[buffer] for buffer in step.reads]
        for steps in rivals + [self.writers[buffer] for buffer in step.writes if not buffer.in_parts]:
            for i in range(bisect_right(steps, self.rank(step), key=self.rank), len(steps)):
                if self.rank(steps[i]) >= end:
                    break
                yield steps[i]
