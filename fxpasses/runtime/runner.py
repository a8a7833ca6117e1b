"""The function that torch calls. It picks the routine for this call's sizes and weights, and runs it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.profiler import record_function

from fxpasses.compat.quick_calls import is_profiling
from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.notices import runs_eagerly
from fxpasses.executable.definition import Executable, Symbol
from fxpasses.executable.formulas import Symbols
from fxpasses.runtime.arguments import ArgumentChecker
from fxpasses.runtime.binder import Binder
from fxpasses.runtime.capture_safety import CaptureSafety
from fxpasses.runtime.eager import run_eagerly
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.launching import kernels_of
from fxpasses.runtime.options import RunOptions
from fxpasses.runtime.ranges import Fit, PlanSource, Ranges
from fxpasses.runtime.routine import Label, write_routine
from fxpasses.runtime.sizing import SizedExecutable
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.verification import verified

if TYPE_CHECKING:
    from fxpasses.runtime.profiling import Stopwatch

_REMEMBERED_FITS, _REMEMBERED_SIZINGS = 4096, 256

# While a warm-up runs, each is told of every call that could be recorded: the runner, the symbols and the arguments.
LISTENERS: list[Callable[[Runner, Symbols, list[Any]], None]] = []


class Runner:
    """Takes the list of an Executable's arguments, which it overwrites, and returns the list of its outputs."""

    def __init__(
        self,
        executable: Executable,
        kernels: KernelCache,
        options: RunOptions,
        source: PlanSource | None = None,
        pieces: CaptureSafety | None = None,
    ) -> None:
        self.executable, self.options = executable, options
        self.backend, self.device = kernels.backend, executable.device
        if executable.plans:
            kernels.prepare(kernels_of(executable.plans), executable)
        self.never = _why_never_recorded(executable, self.backend, options)
        self.readers = [_reader(symbol) for symbol in executable.needed_symbols]
        is_backward = executable.kind == "backward"
        self.monitor = SlowPathMonitor(options, next(iter(executable.lines.values()), None), is_backward)
        self.safety = CaptureSafety(self.backend, executable.lines, pieces)
        self.ranges = Ranges(executable, self.backend, source, options.capture_sizes)
        # These do not refer to the runner, so that dropping it frees its memory at once.
        self.fit = lru_cache(_REMEMBERED_FITS)(self.ranges.fit)
        sizing = lru_cache(_REMEMBERED_SIZINGS)(partial(_at_true_sizes, kernels, None if self.never else self.safety))
        self.uncaptured = lru_cache(_REMEMBERED_SIZINGS)(partial(_uncaptured, sizing))
        self.checker = ArgumentChecker(executable) if is_backward else None
        self.binder = Binder(executable, kernels, options, self.monitor, self.safety, sizing)
        self.stopwatch: Stopwatch | None = None
        self.whole = None
        if executable.whole and options.conditions and not _why_never_recorded(executable.whole, self.backend, options):
            self.whole = Runner(executable.whole, kernels, options, source, self.safety)

    def __call__(self, args: list[Any]) -> list[Any]:
        if (switch := self.backend.switch_to(self.device)) is not None:
            with switch:
                return Runner.__call__(self, args)
        sizes = tuple([read(args) for read in self.readers]) if self.readers else ()
        if self.checker and (obstacle := self.checker.obstacle(sizes, args)):
            return self._run_eagerly(obstacle, args)
        if self.stopwatch:
            return self._run_timed(self.stopwatch, self.fit(sizes), args)
        if LISTENERS and not self.never:
            for listen in list(LISTENERS):
                listen(self, dict(zip(self.ranges.symbols, sizes, strict=True)), args)
        if self.whole and all(says_yes() for says_yes in self.options.conditions):
            if (results := self.whole.run_whole(args)) is not None:
                return results
        fit = self.fit(sizes)
        if self.never or self.backend.is_capturing(self.device):
            return self._run_uncaptured(self.never or "outer_capture", fit, args)
        if not isinstance(outcome := self.binder.replay(fit, args), str):
            return outcome
        # These sizes may fit where their range's top does not.
        if outcome == "max_recording_bytes" and (alone := self.fit(sizes, False)).range is not fit.range:
            outcome = self.binder.replay(alone, args)
        return self._run_uncaptured(outcome, fit, args) if isinstance(outcome, str) else outcome

    def run_whole(self, args: list[Any]) -> list[Any] | None:
        """Of the runner of a whole form. None leaves the call to the pieces, which are quicker than no graph."""
        if self.safety.forbidden or self.backend.is_capturing(self.device):
            return None
        sizes = tuple([read(args) for read in self.readers]) if self.readers else ()
        if self.checker and self.checker.obstacle(sizes, args):
            return None
        fit = self.fit(sizes)
        if not isinstance(outcome := self.binder.replay(fit, args), str):
            return outcome
        needs_watching = any(map(self.safety.obstacle, fit.tuned.executable.runs))
        return self._run_uncaptured(outcome, fit, args) if needs_watching else None

    def record_ahead(self, symbols: Symbols, weights: list[Any]) -> str | None:
        """Records the range of these sizes with no call at hand. Returns the reason, if there is no room for it."""
        with self.backend.switch_to(self.device) or nullcontext():
            return self.binder.record_ahead(self.fit(tuple([symbols[name] for name in self.ranges.symbols])), weights)

    def _run_uncaptured(self, reason: str, fit: Fit, args: list[Any]) -> list[Any]:
        if partitions := len(fit.tuned.executable.runs):
            self.monitor.ran_uncaptured(reason, partitions, fit.tuned.exact_ops)
        return self.uncaptured(fit, record_function if is_profiling() else None)(args)

    def _run_timed(self, watch: Stopwatch, fit: Fit, args: list[Any]) -> list[Any]:
        """Always in pieces, as the report shows it."""
        if watch.kind != "usual":
            return self.uncaptured(fit, watch.label, watch)(args)
        outcome = self.never or self.binder.replay(fit, args, watch.label)
        return self.uncaptured(fit, watch.label)(args) if isinstance(outcome, str) else outcome

    def _run_eagerly(self, reason: str, args: list[Any]) -> list[Any]:
        if self.executable.runs:
            runs_eagerly(reason, self.monitor.line)
        return run_eagerly(self.executable.fallback or self.executable, args, self._invoke)

    def _invoke(self, op: Any, args: Any, kwargs: Any) -> Any:
        return (self.backend.adapt(op) or op)(*args, **kwargs)

    def sources(self) -> dict[str, str]:
        """The text of the host routine that a first call runs, and of the one that replays, if there is one."""
        write = partial(write_routine, self.executable, self.backend, labelled=False)
        replay = {} if self.never else {"replay": write(frozenset(self.binder.weights.static)).source}
        return {"uncaptured": write(None).source, **replay}


def _why_never_recorded(executable: Executable, backend: DeviceBackend, options: RunOptions) -> str | None:
    if not (executable.runs and backend.records_graphs):
        return "device"
    return "verify" if executable.references else None if options.capture else "capture_off"


def _reader(symbol: Symbol) -> Callable[[list[Any]], int]:
    index, dim = symbol.input, symbol.dim
    if symbol.read == "value":
        return lambda args: args[index]
    method = getattr(Tensor, symbol.read)
    return lambda args: method(args[index], dim)


def _at_true_sizes(kernels: KernelCache, safety: CaptureSafety | None, fit: Fit) -> SizedExecutable:
    return SizedExecutable(fit.tuned.executable, fit.symbols, kernels, safety)


def _uncaptured(
    sizing: Callable[[Fit], SizedExecutable], fit: Fit, label: Label | None, watch: Stopwatch | None = None
) -> Callable[[list[Any]], list[Any]]:
    """`watch` times each step."""
    sized, names = sizing(fit), dict[str, Any](label=label)
    for i, run in sized.runs.items():
        name, references = sized.executable.stages[i].name, sized.executable.references
        plain = partial(run.run, each=partial(watch.each_step, name, run.sized)) if watch else run.run
        names[f"stage{i}"] = verified(run, name, references[name]) if references else plain
    return fit.tuned.routine(None, label is not None).function(fit.tuned.names.fixed | fit.names | names)
