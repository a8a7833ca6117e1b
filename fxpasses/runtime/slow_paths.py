"""Counts the runs that have no graph, by reason, and warns when a compiled graph does not settle into replays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.notices import warn
from fxpasses.runtime.options import RunOptions

_UNCAPTURED = "Calls of a compiled graph keep running with no CUDA graph, which is several times slower"
_FEWER_RANGES = "Call fxpasses.warm_up before the traffic comes, or give the option capture_sizes."
_FEWER_SIZES = "{} needs a recording for each exact size. Name it in split_ops, or pad the inputs to a few fixed sizes."

# For each cause that a user may not know of: how many slow calls are let pass, and what is then said. The other
# reasons were asked for, happen once, or have a warning of their own.
_ADVICE = {
    "new_sizes": (32, f"{_UNCAPTURED}: their sizes keep changing. {{fewer}}"),
    "new_weights": (160, f"{_UNCAPTURED}: their weights keep changing. Copy new values into the same tensors."),
    "new_thread": (32, f"{_UNCAPTURED}: each comes from a new thread. Use a pool of threads."),
    "max_recordings": (
        8,
        f"{_UNCAPTURED}: it already has recordings for {{options.max_recordings}} sets of sizes and weights. "
        "{fewer} Or raise the option max_recordings.",
    ),
    "max_recording_bytes": (
        8,
        f"{_UNCAPTURED}: their buffers would take more than {{options.max_recording_bytes}} bytes. "
        "Raise the option max_recording_bytes.",
    ),
    "capture_sizes": (
        32,
        f"{_UNCAPTURED}: each has had a symbolic size above the last of capture_sizes. "
        "That option limits every such size, so add a larger top.",
    ),
    "many_streams": (8, f"{_UNCAPTURED}: they come on too many streams, or too many at once. Use at most eight."),
    "moving_tensors": (
        32,
        f"{_UNCAPTURED}: a library call touches a tensor that keeps moving. Pass the same tensor, and copy into it.",
    ),
    # More than a deliberate warm-up of every batch size takes.
    "recording": (72, "A compiled graph keeps being recorded for new sizes, which is slow. {fewer}"),
}
_SET_BY_THE_FORWARD = ("new_sizes", "max_recordings", "recording")
_GROWS_WITH_INSTANCES = ("new_sizes", "recording")
_FORGOTTEN_A_CALL = 0.1  # so nothing is said while fewer than one call in ten is slow


class SlowPathMonitor:
    def __init__(self, options: RunOptions, line: str | None, is_backward: bool) -> None:
        self.options, self.line, self.is_backward = options, line, is_backward
        self.calls = 0
        self.instances = 1  # of a module that share this graph, each of which meets every size
        self.levels: dict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))  # and the call that each is as of
        self.has_warned = False

    def ran_uncaptured(self, reason: str, partitions: int, exact_ops: Sequence[str] = ()) -> None:
        """`exact_ops` are those that keep partitions from serving a range."""
        COUNTERS.uncaptured_runs += partitions
        COUNTERS.uncaptured_reasons[reason] += partitions
        if reason in _ADVICE and not (reason == "capture_sizes" and self.calls):  # once some call was within them
            self._add(reason, 1, exact_ops)

    def settled(self) -> None:
        """The call that first had these sizes and weights has proved to be a warm-up."""
        for reason in ("new_sizes", "new_weights"):
            self._add(reason, -1)

    def recorded(self, exact_ops: Sequence[str]) -> None:
        """For one exact size."""
        self._add("new_sizes", -1)
        self._add("recording", 1, exact_ops)

    def _add(self, reason: str, amount: int, exact_ops: Sequence[str] = ()) -> None:
        level, then = self.levels[reason]
        level = max(level - (self.calls - then) * _FORGOTTEN_A_CALL, 0) + amount
        self.levels[reason] = level, self.calls
        patience, advice = _ADVICE[reason]
        if reason in _GROWS_WITH_INSTANCES:
            patience *= self.instances
        if (
            amount > 0
            and level > patience
            and not self.has_warned
            and not (self.is_backward and reason in _SET_BY_THE_FORWARD)
        ):
            self.has_warned = True
            fewer = _FEWER_SIZES.format(exact_ops[0].removesuffix(".default")) if exact_ops else _FEWER_RANGES
            warn(advice.format(options=self.options, fewer=fewer), self.line)
