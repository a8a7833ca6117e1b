"""Keeps a compiled graph's bindings within their limits, and finds the one for each call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

from torch.profiler import record_function

from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.quick_calls import below_autograd, is_profiling, without_autocast
from fxpasses.executable.definition import Executable
from fxpasses.runtime.admission import Popularity
from fxpasses.runtime.binding import Binding, ExactStages, KeyedWeights
from fxpasses.runtime.capture_safety import CaptureSafety
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.options import RunOptions
from fxpasses.runtime.ranges import Fit, SizeRange
from fxpasses.runtime.routine import Label
from fxpasses.runtime.sizing import SizedExecutable
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.streams import StreamState
from fxpasses.runtime.weights import WeightWatch

_MAX_STREAM_STATES = 8
_REMEMBERED_RANGES = 256

Key = tuple[SizeRange, tuple[int, ...]]  # with the weights' addresses


class Binder:
    """Where a method returns a string, that is the reason why the call has no graph, and nothing has run."""

    def __init__(
        self,
        executable: Executable,
        kernels: KernelCache,
        options: RunOptions,
        monitor: SlowPathMonitor,
        safety: CaptureSafety,
        at_true_sizes: Callable[[Fit], SizedExecutable],
    ) -> None:
        self.kernels, self.options, self.monitor, self.at_true_sizes = kernels, options, monitor, at_true_sizes
        self.is_whole = bool(executable.conditions)
        self.kind, self.can_grow = executable.kind, bool(executable.needed_symbols)
        used = {root for run in executable.runs for root in run.used_roots}
        self.weights = WeightWatch([i for i, it in enumerate(executable.inputs) if it.role == "weight" and i in used])
        self.sizing = lru_cache(_REMEMBERED_RANGES)(partial(_sizing, kernels, safety))
        # Weak, so that one which an interrupt keeps from coming back makes room for another.
        self.states: WeakSet[StreamState] = WeakSet()
        self.idle: dict[Any, list[StreamState]] = {}
        self.popularity = Popularity(options.max_recordings)
        self.instances = Popularity(options.max_recordings)  # by their weights' addresses
        self.lock = threading.RLock()

    def replay(self, fit: Fit, args: list[Any], label: Label | None = None) -> list[Any] | str:
        if fit.range is None:
            return "capture_sizes"
        self.monitor.calls += 1
        if self.monitor.calls >= self.popularity.next_halving:
            self._halve()
        stream = self.kernels.backend.stream(self.kernels.device)
        try:
            state = self.idle[stream].pop()  # atomic, and gives a thread or a nested call memory of its own
        except (KeyError, IndexError):
            if (new := self._new_state(stream)) is None:
                return "many_streams"
            state = new
        try:
            static = self.weights.static
            clue = fit.range, args[static[-1]].data_ptr() if static else self.weights.marks(static, args)
            binding = state.likely.get(clue)
            if binding is None or not binding.has_its_weights(args):
                if isinstance(found := self._find(state, fit, static, args), str):
                    return found
                binding = state.likely[clue] = found
            binding.uses += 1
            if fit.exact:
                exact = binding.exact.get(fit.exact) or self._exact(binding, fit)
                if isinstance(exact, str):
                    if self.is_whole or not binding.ranged:
                        return exact
                    self.monitor.ran_uncaptured(exact, len(binding.exact_positions), fit.tuned.exact_ops)
                    exact = binding.unrecorded
                exact.uses += 1
                if exact is not binding.chosen:
                    binding.choose(exact)
            if fit is not binding.fit:
                binding.resize(fit)
            if label or is_profiling():
                binding.names["label"] = label or record_function
                return fit.tuned.routine(binding.around.weights, True).function(binding.names)(args)
            return binding.run(args)
        finally:
            self.idle[stream].append(state)

    def record_ahead(self, fit: Fit, weights: list[Any]) -> str | None:
        if fit.range is None or all(run.exact for run in fit.tuned.executable.runs) or not fit.range.is_possible:
            return None
        stream = self.kernels.backend.stream(self.kernels.device)
        with self.lock:
            state = self.idle[stream].pop() if self.idle.get(stream) else self._new_state(stream)
        if state is None:
            return "many_streams"
        try:
            if isinstance(binding := self._find(state, fit, self.weights.static, weights, is_warm=True), str):
                return binding
            binding.resize(fit)
            with below_autograd(), without_autocast():
                binding.record_ahead(weights)
            return None
        finally:
            self.idle[stream].append(state)

    def _new_state(self, stream: Any) -> StreamState | None:
        with self.lock:
            if len(self.states) >= _MAX_STREAM_STATES:
                return None
            self.idle.setdefault(stream, [])
            self.states.add(state := StreamState(self.kernels, stream, self.kind, self.can_grow))
            return state

    def _bindings(self) -> list[Binding]:
        return [binding for state in self.states for binding in state.bindings.values()]

    def _halve(self) -> None:
        with self.lock:
            bindings = self._bindings()
            self.popularity.halve([*bindings, *(stages for binding in bindings for stages in binding.exact.values())])

    def _find(
        self, state: StreamState, fit: Fit, static: Sequence[int], args: list[Any], is_warm: bool = False
    ) -> Binding | str:
        assert fit.range is not None
        key = fit.range, self.weights.marks(static, args)
        if (binding := state.bindings.get(key)) and binding.has_memory:
            return binding
        with self.lock, private_apis_for("recording graphs"):
            if binding is None:
                if self.weights.notice(args):  # older keys are of another form, and so never match again
                    for each in self.states:
                        each.likely.clear()
                reason = self._novelty(key, fit)
                if (reason and not is_warm) or static is not self.weights.static:
                    return reason or "new_weights"
                if not self._has_vacancy(key):
                    return "max_recordings"
            sizing = self.sizing(fit.range)
            others = sum(other.nbytes for other in self.states if other is not state)
            if not state.make_room(sizing.needs, self.options.max_recording_bytes - others):
                return "max_recording_bytes"
            if binding is None:
                weights = KeyedWeights(tuple(static), key[1], self.weights.storages(args))
                binding = Binding(fit, sizing, weights, state.stream, self.monitor, self.at_true_sizes)
                binding.uses = self.popularity.uses[key] - 1
                self.monitor.settled()
            state.house(binding)
            return binding

    def _novelty(self, key: Key, fit: Fit) -> str | None:
        """What is new about this call, which is then the warm-up."""
        is_first, knows_weights = not self.popularity.uses, self.instances.count(key[1])
        knows_key, knows_thread = self.popularity.count(key), self.popularity.knows_thread()
        self.monitor.instances = len(self.instances.uses)
        if fit.exact and not (knows_key and knows_thread):
            self.popularity.count((key, fit.exact))
        if knows_key:
            return None if knows_thread else "new_thread"
        return "first_call" if is_first else "new_sizes" if knows_weights else "new_weights"

    def _has_vacancy(self, key: Key) -> bool:
        """A call that is using the binding that gives way keeps it alive until it ends."""
        held = [(state, binding) for state in self.states for binding in state.bindings.values()]
        if (has_room := len(held) < self.options.max_recordings) or not held:
            return has_room
        state, rarest = min(held, key=lambda pair: (not pair[1].is_dead, pair[1].uses))
        if not (self.popularity.displaces(key, rarest) or any(ref.expired() for ref in rarest.weights)):
            return False
        self.popularity.remember(rarest.key, rarest)
        state.forget(rarest.key)
        return True

    def _exact(self, binding: Binding, fit: Fit) -> ExactStages | str:
        """The same rules, for the stages that need recordings for each size."""
        with self.lock:
            key = binding.key, fit.exact
            if not self.popularity.count(key):
                return "new_sizes"
            held = [(each, sizes) for each in self._bindings() for sizes in each.exact]
            if held and len(held) >= self.options.max_recordings:
                owner, sizes = min(held, key=lambda pair: (not pair[0].is_dead, pair[0].exact[pair[1]].uses))
                if not (owner.is_dead or self.popularity.displaces(key, owner.exact[sizes])):
                    return "max_recordings"
                self.popularity.remember((owner.key, sizes), owner.exact.pop(sizes))
            if not self.is_whole:  # whose sizes replay in pieces meanwhile
                self.monitor.recorded(fit.tuned.exact_ops)
            return binding.add_exact(fit, self.popularity.uses[key] - 1)


def _sizing(kernels: KernelCache, safety: CaptureSafety, sizes: SizeRange) -> SizedExecutable:
    return SizedExecutable(sizes.tuned.executable, sizes.tops, kernels, safety, sizes.most)
