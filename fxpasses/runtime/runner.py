"""The function that torch calls. It picks the routine for this call's sizes and weights, and runs it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.compat.address_guard import address_test
from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.quick_calls import is_profiling
from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.notices import runs_eagerly
from fxpasses.executable.definition import Executable, Symbol
from fxpasses.executable.formulas import Symbols
from fxpasses.runtime.arguments import ArgumentChecker
from fxpasses.runtime.capture_safety import CaptureSafety
from fxpasses.runtime.eager import run_eagerly
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.launching import kernels_of
from fxpasses.runtime.options import RunOptions
from fxpasses.runtime.routine import HostRoutine, write_routine
from fxpasses.runtime.sizing import SizedExecutable
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.streams import BoundRoutine, StreamState
from fxpasses.runtime.verification import verified

_MAX_STREAM_STATES = 8
_REMEMBERED_KEYS, _REMEMBERED_SIZINGS = 4096, 256
_IDLE_CALLS = 64  # times max_recordings: a binding unused for so long gives way to a new one
_REPLACEMENTS = 2  # a weight that is freed and replaced more often than this is treated like any other input

Key = tuple[tuple[int, ...], tuple[int, ...]]  # the symbols' values, and the weights' addresses


class Runner:
    """Takes the list of an Executable's arguments, which it overwrites, and returns the list of its outputs."""

    def __init__(self, executable: Executable, kernels: KernelCache, options: RunOptions) -> None:
        self.executable, self.kernels, self.options = executable, kernels, options
        self.backend, self.device, self.partitions = kernels.backend, executable.device, len(executable.runs)
        if executable.plans:
            kernels.prepare(kernels_of(executable.plans), executable)
        self.never = _why_never_recorded(executable, self.backend, options)
        self.readers = [_reader(symbol) for symbol in executable.key_symbols]
        used = {root for run in executable.runs for root in run.used_roots}
        self.static = tuple(i for i, it in enumerate(executable.inputs) if it.role == "weight" and i in used)
        is_backward = executable.kind == "backward"
        self.monitor = SlowPathMonitor(options, next(iter(executable.lines.values()), None), is_backward)
        safety = None if self.never else CaptureSafety(self.backend, executable.lines)
        # These do not refer to the runner, so that dropping it frees its memory at once.
        self.sizing = lru_cache(_REMEMBERED_SIZINGS)(partial(_sizing, executable, kernels, safety))
        self.checker = lru_cache(_REMEMBERED_SIZINGS)(partial(_checker, executable)) if is_backward else None
        self.routine = cache(partial(write_routine, executable, self.backend))
        self.uncaptured = lru_cache(_REMEMBERED_SIZINGS)(partial(_uncaptured, self.sizing, self.routine))
        # Weak, so that one which an interrupt keeps from coming back makes room for another.
        self.states: WeakSet[StreamState] = WeakSet()
        self.idle: dict[Any, list[StreamState]] = {}
        self.seen: dict[Key, None] = {}
        self.seen_weights: dict[tuple[int, ...], None] = {}
        self.threads: set[int] = set()
        self.last_weights: dict[int, tuple[int, StorageWeakRef]] = {}
        self.replacements: Counter[int] = Counter()
        self.lock = threading.RLock()

    def __call__(self, args: list[Any]) -> list[Any]:
        backend, device, monitor = self.backend, self.device, self.monitor
        if (switch := backend.switch_to(device)) is not None:
            with switch:
                return self(args)
        sizes = tuple([read(args) for read in self.readers]) if self.readers else ()
        if self.checker and (obstacle := self.checker(sizes).obstacle(args)):
            return self._run_eagerly(obstacle, args)
        if self.never or backend.is_capturing(device):
            return self._run_uncaptured(self.never or "outer_capture", sizes, args)
        monitor.calls += 1
        stream = backend.stream(device)
        try:
            state = self.idle[stream].pop()  # atomic, and gives a thread or a nested call memory of its own
        except (KeyError, IndexError):
            if (new := self._new_state(stream)) is None:
                return self._run_uncaptured("many_streams", sizes, args)
            state = new
        try:
            static = self.static
            clue = sizes, args[static[-1]].data_ptr() if static else 0
            binding = state.likely.get(clue)
            if binding is None or not binding.has_its_weights(args):
                key = sizes, tuple([args[i].data_ptr() for i in static])
                found = state.bindings.get(key) or self._bind(state, key, static, args)
                if isinstance(found, str):
                    return self._run_uncaptured(found, sizes, args)
                binding = state.likely[clue] = found
            binding.last_call = monitor.calls
            if is_profiling():
                return self.routine(frozenset(static), True).function(binding.names)(args)
            return binding.run(args)
        finally:
            self.idle[stream].append(state)

    def _run_uncaptured(self, reason: str, sizes: tuple[int, ...], args: list[Any]) -> list[Any]:
        if self.partitions:
            self.monitor.ran_uncaptured(reason, self.partitions)
        return self.uncaptured(sizes, is_profiling())(args)

    def _run_eagerly(self, reason: str, args: list[Any]) -> list[Any]:
        if self.partitions:
            runs_eagerly(reason, self.monitor.line)
        return run_eagerly(self.executable.fallback or self.executable, args, self._invoke)

    def _invoke(self, op: Any, args: Any, kwargs: Any) -> Any:
        return (self.backend.adapt(op) or op)(*args, **kwargs)

    def sources(self) -> dict[str, str]:
        """The text of the host routine that a first call runs, and of the one that replays, if there is one."""
        replay = {} if self.never else {"replay": self.routine(frozenset(self.static), False).source}
        return {"uncaptured": self.routine(None, False).source, **replay}

    def _new_state(self, stream: Any) -> StreamState | None:
        with self.lock:
            if len(self.states) >= _MAX_STREAM_STATES:
                return None
            self.idle.setdefault(stream, [])
            self.states.add(state := StreamState(self.kernels, stream))
            return state

    @private_apis_for("recording graphs")
    def _bind(self, state: StreamState, key: Key, static: Sequence[int], args: list[Any]) -> BoundRoutine | str:
        """A binding for a key on its second call, if there is room. Otherwise, the reason why there is none."""
        with self.lock:
            self._notice_replaced_weights(static, key[1], args)
            if reason := self._novelty(key) or (static is not self.static and "new_weights"):
                return reason
            if not self._has_vacancy(state):
                return "max_recordings"
            sizing = self.sizing(key[0])
            others = sum(other.nbytes for other in self.states if other is not state)
            if not state.make_room(sizing.needs, self.options.max_recording_bytes - others):
                return "max_recording_bytes"
            names = state.names(sizing, set(static), self.monitor)
            run = self.routine(frozenset(static), False).function(names)
            weights = [self.last_weights[i][1] for i in static]
            state.bindings[key] = BoundRoutine(run, names, weights, address_test(static, key[1]))
            self.monitor.recorded()
            return state.bindings[key]

    def _novelty(self, key: Key) -> str | None:
        """What is new about this call, which is then the warm-up."""
        reason = None
        if key not in self.seen:
            reason = "first_call" if not self.seen else "new_sizes" if key[1] in self.seen_weights else "new_weights"
        elif threading.get_ident() not in self.threads:
            reason = "new_thread"  # libraries set up a thread's handles on first use, which a capture does not allow
        self.threads.add(threading.get_ident())
        _remember(self.seen, key)
        _remember(self.seen_weights, key[1])
        self.monitor.instances = len(self.seen_weights)
        return reason

    def _notice_replaced_weights(self, static: Sequence[int], addresses: Sequence[int], args: list[Any]) -> None:
        """Tells a tensor that is replaced on every call, such as a growing cache, from another instance's weight."""
        for i, address in zip(static, addresses, strict=True):
            last = self.last_weights.get(i)
            if last is None or last[0] != address or last[1].expired():
                self.replacements[i] += last is not None and last[1].expired()
                self.last_weights[i] = address, StorageWeakRef(args[i].untyped_storage())
        settled = tuple(i for i in self.static if self.replacements[i] <= _REPLACEMENTS)
        if len(settled) < len(self.static):
            self.static = settled  # older keys are longer, and so never match again
            for state in self.states:
                state.likely.clear()

    def _has_vacancy(self, state: StreamState) -> bool:
        limit = self.options.max_recordings
        if sum(len(each.bindings) for each in self.states) < limit:
            return True
        if state.bindings:
            key, oldest = min(state.bindings.items(), key=lambda item: item[1].last_call)
            is_idle = self.monitor.calls - oldest.last_call > _IDLE_CALLS * limit
            if is_idle or any(ref.expired() for ref in oldest.weights):
                state.forget(key)
                return True
        return False


def _remember(seen: dict[Any, None], key: Any) -> None:
    seen[key] = None
    if len(seen) > _REMEMBERED_KEYS:
        del seen[next(iter(seen))]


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


def _symbols(executable: Executable, sizes: tuple[int, ...]) -> Symbols:
    return {symbol.name: size for symbol, size in zip(executable.key_symbols, sizes, strict=True)}


def _checker(executable: Executable, sizes: tuple[int, ...]) -> ArgumentChecker:
    return ArgumentChecker(executable, _symbols(executable, sizes))


def _sizing(
    executable: Executable, kernels: KernelCache, safety: CaptureSafety | None, sizes: tuple[int, ...]
) -> SizedExecutable:
    return SizedExecutable(executable, _symbols(executable, sizes), kernels, safety)


def _uncaptured(
    sizing: Callable[..., SizedExecutable], routine: Callable[..., HostRoutine], sizes: tuple[int, ...], labelled: bool
) -> Callable[[list[Any]], list[Any]]:
    sized, stages = sizing(sizes), {}
    for i, run in sized.runs.items():
        name, references = sized.executable.stages[i].name, sized.executable.references
        stages[f"stage{i}"] = verified(run, name, references[name]) if references else run.run
    return routine(None, labelled).function(sized.names | stages)
