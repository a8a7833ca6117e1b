"""Process-wide counters."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any


class Counts(dict[str, int]):
    """Counts by reason, which subtract as the other fields do. `dataclasses.asdict` would garble a Counter."""

    def __missing__(self, reason: str) -> int:
        return 0

    def __sub__(self, earlier: Counts) -> Counts:
        return Counts({reason: count - earlier[reason] for reason, count in self.items() if count != earlier[reason]})


@dataclass(slots=True)
class Stats:
    """Counts since the process began. Subtract two snapshots' fields to count one stretch of work."""

    captures: int = 0  # partitions recorded as a graph
    replays: int = 0  # launches of a recorded graph
    uncaptured_runs: int = 0  # runs of a capturable partition without a graph
    cache_hits: int = 0  # graphs whose code all came from the disk cache
    cache_misses: int = 0  # graphs for which it did not
    partitions_lowered: int = 0
    kernels_compiled: int = 0
    candidates_timed: int = 0  # by autotuning
    uncaptured_reasons: Counts = field(default_factory=Counts)  # they add up to uncaptured_runs
    eager_calls: Counts = field(default_factory=Counts)  # calls of a whole graph that ran none of our kernels

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A snapshot that an earlier release pickled lacks the later fields."""
        Stats.__init__(self, **state[1])


COUNTERS = Stats()


def stats() -> Stats:
    """A snapshot of the counters."""
    reasons, eager = Counts(COUNTERS.uncaptured_reasons), Counts(COUNTERS.eager_calls)
    return replace(COUNTERS, uncaptured_reasons=reasons, eager_calls=eager)
