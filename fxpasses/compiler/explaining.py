"""Gathers the report of one call of `explain`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fxpasses.compiler.describing import placed
from fxpasses.compiler.report import GraphRecord, Report
from fxpasses.diagnostics import notices
from fxpasses.runtime.profiling import Stopwatch, time_calls
from fxpasses.runtime.runner import Runner


class Witness:
    """The observer of the backend that compiles for it."""

    def __init__(self) -> None:
        self.graphs: list[tuple[GraphRecord, Runner]] = []

    def __call__(self, record: GraphRecord, runner: Runner) -> None:
        self.graphs.append((record, runner))

    def report_of(self, call: Callable[[], object], profile: bool) -> Report:
        with notices.collecting() as warned:
            call()
            if profile:
                time_calls(call, self._stopwatches)
        records = [replace(it, timings=run.stopwatch.timings()) if run.stopwatch else it for it, run in self.graphs]
        self.graphs.clear()  # Dynamo may keep the backend, which must not keep the graphs' memory
        known = {(it.message, it.source) for record in records for it in record.warnings}
        # These came while the graphs ran. Each goes to the first graph that has its line, or else to the first of all.
        for notice in (notice for notice in warned if records and notice not in known):
            found = [placed([notice], record.plan) for record in records]
            i = next((i for i, (warning,) in enumerate(found) if warning.partitions), 0)
            records[i] = replace(records[i], warnings=records[i].warnings + found[i])
        return Report(tuple(records))

    def _stopwatches(self) -> list[Stopwatch]:
        for _, runner in self.graphs:
            runner.stopwatch = runner.stopwatch or Stopwatch(runner.executable)
        return [runner.stopwatch for _, runner in self.graphs if runner.stopwatch]
