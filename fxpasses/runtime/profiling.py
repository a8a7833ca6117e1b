"""Times the stages and the steps of running graphs, for `explain(profile=True)`.

No one kind of call shows everything. A profiler slows the host, and a replay hides its steps, so there are three.
"""

from __future__ import annotations

import bisect
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Literal, TypeVar

import torch

from fxpasses.diagnostics.records import PartitionTiming, Timing
from fxpasses.executable.definition import Executable
from fxpasses.executable.stages import RunPlan

if TYPE_CHECKING:
    from fxpasses.runtime.launching import SizedPlan

T = TypeVar("T")
Place = tuple[str, int | None]  # a stage's name, and one of its steps or None for all of it
Times = dict[Place, float]  # microseconds
# The host's time in a call as users make it; the same, with each step launched alone; the device's time for each step.
Kind = Literal["usual", "steps", "device"]

_SETTLING, _TIMED = 2, 3  # calls


class Stopwatch:
    """One graph's times. While a runner holds one, it runs as `kind` says, and tells it of each stage and step."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.kind: Kind = "usual"
        self.times: Times = defaultdict(float)  # of the call in progress
        self.nbytes: Times = defaultdict(float)
        self.calls: dict[Kind, list[Times]] = defaultdict(list)
        self.labels: dict[str, Place] = {}

    @contextmanager
    def label(self, stage: str, step: int | None = None) -> Iterator[None]:
        if self.kind == "device":
            self.labels[name := f"fxpasses {id(self)} {stage} {step}"] = stage, step
            with torch.profiler.record_function(name):
                yield
            _wait_for(self.executable.device)  # or a kernel could start early, and count its wait for this one
        else:
            start = time.perf_counter()
            yield
            self.times[stage, step] += (time.perf_counter() - start) * 1e6

    def each_step(self, stage: str, sized: SizedPlan, steps: Iterable[T]) -> Iterator[T]:
        for i, (step, footprint) in enumerate(zip(steps, sized.plan.footprints, strict=True)):
            self.nbytes[stage, i] += footprint.bytes_if_memory_bound({**sized.plan.hints, **sized.symbols})
            with self.label(stage, i):
                yield step

    def timings(self) -> dict[str, PartitionTiming] | None:
        """None if the graph did not run."""
        usual, alone, device = (_medians(self.calls[kind][-_TIMED:]) for kind in ("usual", "steps", "device"))
        on_device = bool(self.calls["device"])

        def timing(place: Place, host: float) -> Timing:
            seconds, nbytes = (device[place] if on_device else alone[place]) / 1e6, self.nbytes[place]
            return Timing(host, device[place] if on_device else None, nbytes / seconds if nbytes and seconds else None)

        found = {}
        for stage in self.executable.stages:
            count = len(run.plan.steps) if isinstance(run := stage.steps[-1], RunPlan) else 0
            host, steps = usual[stage.name, None], [(stage.name, i) for i in range(count)]
            total = sum(alone[step] for step in steps)
            shares = tuple(timing(step, host * alone[step] / total) for step in steps) if total else ()
            found[stage.name] = PartitionTiming(timing((stage.name, None), host), shares)
        return found if any(self.calls["usual"][-_TIMED:]) else None


def time_calls(call: Callable[[], object], stopwatches: Callable[[], Sequence[Stopwatch]]) -> None:
    """Calls the model again and again. `stopwatches` is asked each time, for a call may compile another graph."""
    # The profiler comes last, because launches stay slower once it has been on.
    for kind, count in (("usual", _SETTLING + _TIMED), ("steps", 1 + _TIMED), ("device", _TIMED)):
        for _ in range(count):
            watches = [it for it in stopwatches() if kind != "device" or it.executable.device.type != "cpu"]
            if watches:
                _time_call(call, watches, kind)  # type: ignore[arg-type]


def _time_call(call: Callable[[], object], watches: Sequence[Stopwatch], kind: Kind) -> None:
    for watch in watches:
        _wait_for(watch.executable.device)
        watch.kind, watch.times, watch.nbytes = kind, defaultdict(float), defaultdict(float)
    with torch.profiler.profile(acc_events=True) if kind == "device" else nullcontext() as profiler:
        call()
    for watch in watches:
        watch.calls[kind].append(dict(watch.times) if profiler is None else _device_times(profiler, watch.labels))


def _device_times(profiler: torch.profiler.profile, labels: Mapping[str, Place]) -> Times:
    """Work on the device counts for the labels that were open when the host asked for it."""
    events = profiler.events() or ()
    on_host = [event for event in events if event.device_type.name == "CPU"]
    spent: dict[int, float] = defaultdict(float)  # by the id that the work shares with the driver's call
    for event in events:
        if event.device_type.name != "CPU" and not event.is_user_annotation:
            spent[event.id] += event.time_range.elapsed_us()
    # Ops are numbered too, and apart from the driver's calls, so their ids mean nothing here.
    asked = sorted((it.time_range.start, spent[it.id]) for it in on_host if it.id in spent and _is_driver_call(it.name))
    starts = [start for start, _ in asked]
    times: Times = defaultdict(float)
    for event in (event for event in on_host if event.name in labels):
        first, end = (bisect.bisect(starts, at) for at in (event.time_range.start, event.time_range.end))
        times[labels[event.name]] += sum(us for _, us in asked[first:end])
    return times


def _is_driver_call(name: str) -> bool:
    return name.isidentifier() and any(word in name for word in ("Launch", "Memcpy", "Memset"))


def _medians(calls: Sequence[Times]) -> Times:
    places = {place for times in calls for place in times}
    return defaultdict(float, {it: statistics.median(times.get(it, 0) for times in calls) for it in places})


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
