"""Finds what repeats in a sequence, so that 80 layers can be drawn as one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

# A period is looked for among this many later occurrences of an item, which keeps the search linear. A layer in which
# every item recurs more often than this stays unfolded.
_PERIODS_TRIED = 24


@dataclass(frozen=True)
class Repeat:
    """`count` equal runs of `period` items from `start`. `body` is the first run, itself folded."""

    start: int
    period: int
    count: int
    body: tuple[int | Repeat, ...]


@dataclass(frozen=True)
class Place:
    """Where an item went: the item that is drawn for it, and which run it is of each repeat around it."""

    drawn: int
    runs: tuple[tuple[Repeat, int], ...] = ()


class Folding:
    """A sequence as a tree of repeats, whose leaves are positions in it."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self._keys = [numbers.setdefault(key, len(numbers)) for key in keys]
        self._next = [len(keys)] * len(keys)  # where each item's key next occurs
        last: dict[int, int] = {}
        for position, key in enumerate(self._keys):
            if key in last:
                self._next[last[key]] = position
            last[key] = position
        self.tree = self._fold(0, len(keys))
        self.places = list(_places(self.tree))

    def shared_runs(self, first: int, second: int) -> list[tuple[Repeat, int, int]]:
        """The repeats that are drawn around both items, outermost first, with the run that each item is in."""
        pairs = zip(self.places[first].runs, self.places[second].runs)
        return [(repeat, run, other_run) for (repeat, run), (other, other_run) in pairs if repeat is other]

    def _fold(self, start: int, stop: int) -> tuple[int | Repeat, ...]:
        items: list[int | Repeat] = []
        while start < stop:
            period, count = self._longest_repeat(start, stop)
            items.append(Repeat(start, period, count, self._fold(start, start + period)) if count > 1 else start)
            start += period * count
        return tuple(items)

    def _longest_repeat(self, start: int, stop: int) -> tuple[int, int]:
        """The period and count of the repeat from `start` that hides the most items."""
        keys, best, hidden, again = self._keys, (1, 1), 0, start
        for _ in range(_PERIODS_TRIED):
            again = self._next[again]
            period = again - start
            if again + period > stop:
                break
            end = again
            while end < stop and keys[end] == keys[end - period]:
                end += 1
            count = (end - start) // period
            if period * (count - 1) > hidden:
                best, hidden = (period, count), period * (count - 1)
        return best


def _places(tree: Sequence[int | Repeat]) -> Iterator[Place]:
    for item in tree:
        if isinstance(item, int):
            yield Place(item)
        else:
            inner = list(_places(item.body))
            for run in range(item.count):
                yield from (Place(place.drawn, ((item, run), *place.runs)) for place in inner)
