"""Adds up a profile: in all, and for each distinct kernel, library call and cut."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fxpasses.diagnostics.records import Partition, StepInfo, Timing
from fxpasses.viz.graphs import DrawnGraph
from fxpasses.viz.text import common_modules, cut_name, signature


@dataclass(frozen=True)
class Profile:
    """The time of a whole call. The host and the GPU work at once, so the one that takes longer is the limit."""

    total: Timing

    @property
    def limit(self) -> str:
        return "GPU" if (self.total.gpu_us or 0.0) > self.total.host_us else "host"

    def clocks(self, timing: Timing) -> tuple[float, float]:
        """Its time on the side that is the limit, and on the other."""
        gpu_us = timing.gpu_us or 0.0
        return (gpu_us, timing.host_us) if self.limit == "GPU" else (timing.host_us, gpu_us)

    def share(self, timing: Timing) -> float:
        whole = self.clocks(self.total)[0]
        return self.clocks(timing)[0] / whole if whole else 0.0


def read_profile(graphs: Sequence[DrawnGraph]) -> Profile | None:
    total = added(map(graph_time, graphs))
    return Profile(total) if total else None


def graph_time(graph: DrawnGraph) -> Timing | None:
    return added(timing.total for timing in graph.timings.values())


def added(timings: Iterable[Timing | None]) -> Timing | None:
    """None if nothing was timed. The bandwidth is all bytes over all time, of those that have one."""
    known = [timing for timing in timings if timing]
    if not known:
        return None
    on_gpu = [timing.gpu_us for timing in known if timing.gpu_us is not None]
    rates = [(t.bytes_per_second, us) for t in known if t.bytes_per_second and (us := t.gpu_us or t.host_us)]
    bandwidth = sum(rate * us for rate, us in rates) / sum(us for _, us in rates) if rates else None
    return Timing(sum(timing.host_us for timing in known), sum(on_gpu) if on_gpu else None, bandwidth)


def profile_figures(graphs: Sequence[DrawnGraph]) -> dict[str, Any] | None:
    """As the report's JSON has it, with the longest row first."""
    if (profile := read_profile(graphs)) is None:
        return None
    alike: dict[Hashable, list[_Timed]] = {}
    for key, timed in (each for graph in graphs for each in _timed(graph)):
        alike.setdefault(key, []).append(timed)
    sums = [(timing, group) for group in alike.values() if (timing := added(each.timing for each in group))]
    sums.sort(key=lambda pair: profile.clocks(pair[0]), reverse=True)
    rows = [
        {
            "kind": group[0].kind,
            "name": group[0].name,
            "shapes": group[0].shapes,
            "source": group[0].source,
            "modules": common_modules(module for each in group for module in each.modules),
            "count": len(group),
            "gpu_us": timing.gpu_us,
            "host_us": timing.host_us,
            "share": profile.share(timing),
            "bytes_per_second": timing.bytes_per_second,
        }
        for timing, group in sums
    ]
    return {"gpu_us": profile.total.gpu_us, "host_us": profile.total.host_us, "limit": profile.limit, "rows": rows}


@dataclass(frozen=True)
class _Timed:
    kind: str  # "kernel", "library", "cut" or "partition"
    name: str
    timing: Timing
    modules: Sequence[str]
    shapes: str | None = None
    source: str | None = None


def _timed(graph: DrawnGraph) -> Iterator[tuple[Hashable, _Timed]]:
    """The smallest things that have a time, each with a key that is equal for those that share a row."""
    for partition in graph.plan.partitions:
        if steps := [(step, timing) for step, timing in graph.timed_steps(partition) if timing]:
            yield from (_step(step, timing) for step, timing in steps)
        elif timing := graph.time_of(partition):
            yield _whole(partition, timing)


def _step(step: StepInfo, timing: Timing) -> tuple[Hashable, _Timed]:
    kind, shapes = "kernel" if step.kernel else "library", signature(step)
    key = kind, step.name, None if step.kernel else shapes
    return key, _Timed(kind, step.name, timing, step.modules, shapes or None)


def _whole(partition: Partition, timing: Timing) -> tuple[Hashable, _Timed]:
    modules = [node.module for node in partition.nodes if node.module]
    if not partition.is_cut:
        return partition.fingerprint or id(partition), _Timed("partition", partition.name, timing, modules)
    name, source = cut_name(partition), partition.reasons[0].source
    return (name, source), _Timed("cut", name, timing, modules, source=source)
