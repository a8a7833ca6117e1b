"""Process-wide counters."""

from __future__ import annotations

from dataclasses import dataclass, replace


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


COUNTERS = Stats()


def stats() -> Stats:
    """A snapshot of the counters."""
    return replace(COUNTERS)
