"""Decides which keys have recordings when there are more keys than room, by how often each has come of late."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from typing import Protocol

_REMEMBERED_KEYS = 4096
_HALF_LIFE = 64  # times max_recordings: after so many calls every count is halved


class Resident(Protocol):
    uses: int


class Popularity:
    """Counts the calls of keys that have no recording. Those that have one count their own."""

    def __init__(self, limit: int) -> None:
        self.half_life = self.next_halving = _HALF_LIFE * max(limit, 1)
        self.uses: dict[Hashable, int] = {}  # the latest last
        self.threads: set[int] = set()

    def count(self, key: Hashable) -> bool:
        """Returns whether the key has come before."""
        before = self.uses.pop(key, None)
        self.uses[key] = (before or 0) + 1
        if len(self.uses) > _REMEMBERED_KEYS:
            del self.uses[next(iter(self.uses))]
        return before is not None

    def remember(self, key: Hashable, resident: Resident) -> None:
        """It gives up its recording, and keeps its count."""
        self.uses[key] = resident.uses

    def knows_thread(self) -> bool:
        known = threading.get_ident() in self.threads
        self.threads.add(threading.get_ident())
        return known

    def displaces(self, key: Hashable, resident: Resident) -> bool:
        """The margin is one that keys which come equally often do not reach, so a cycle over them never thrashes."""
        return self.uses.get(key, 0) > 2 * resident.uses + 2

    def halve(self, residents: Iterable[Resident]) -> None:
        self.next_halving += self.half_life
        self.uses = {key: uses // 2 for key, uses in self.uses.items()}
        for resident in residents:
            resident.uses //= 2
