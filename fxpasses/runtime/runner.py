"""The function that torch calls. It picks the routine for this call's sizes and weights, and runs it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
from fxpasses.options import Options
from fxpasses.runtime.admission import Admission, run_eagerly
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.lane import Binding, Lane
from fxpasses.runtime.pace import Pace
from fxpasses.runtime.routine import Routine, write_routine
from fxpasses.runtime.script import Script
from fxpasses.runtime.sizing import Sizing
from fxpasses.runtime.verification import verified
from fxpasses.runtime.vetting import Vetting

_MAX_LANES = 8
_REMEMBERED_KEYS, _REMEMBERED_SIZINGS = 4096, 256
_IDLE_CALLS = 64  # times max_recordings: a binding unused for so long gives way to a new one
_REPLACEMENTS = 2  # a weight that is freed and replaced more often than this is treated like any other input

Key = tuple[tuple[int, ...], tuple[int, ...]]  # the symbols' values, and the weights' addresses


class Runner:
    """`lines` gives the user's line for each op, by name, in the order of the graph."""

    def __init__(
        self, script: Script, kernels: Kernels, options: Options, lines: Mapping[str, str], is_backward: bool
    ) -> None:
        self.script, self.kernels, self.options = script, kernels, options
        self.backend, self.device, self.partitions = kernels.backend, script.device, len(script.pieces)
        self.never = _why_never_recorded(script, self.backend, options)
        self.readers = [_reader(*place) for place in script.symbols.values()]
        self.static = tuple(sorted(script.static & {root for piece in script.pieces for root in piece.used_roots}))
        self.pace = Pace(options, next(iter(lines.values()), None), is_backward)
        vetting = None if self.never else Vetting(self.backend, lines)
        # These do not refer to the runner, so that dropping it frees its memory at once.
        self.sizing = lru_cache(_REMEMBERED_SIZINGS)(partial(_sizing, script, kernels, vetting))
        self.admission = lru_cache(_REMEMBERED_SIZINGS)(partial(_admission, script)) if is_backward else None
        self.routine = cache(partial(write_routine, script, self.backend))
        self.uncaptured = lru_cache(_REMEMBERED_SIZINGS)(
            partial(_uncaptured, self.sizing, self.routine, options.verify)
        )
        self.lanes: WeakSet[Lane] = WeakSet()  # one that an interrupt keeps from coming back makes room for another
        self.idle: dict[Any, list[Lane]] = {}
        self.seen: dict[Key, None] = {}
        self.seen_weights: dict[tuple[int, ...], None] = {}
        self.threads: set[int] = set()
        self.last_weights: dict[int, tuple[int, StorageWeakRef]] = {}
        self.replacements: Counter[int] = Counter()
        self.lock = threading.RLock()

    def __call__(self, args: list[Any]) -> list[Any]:
        backend, device, pace = self.backend, self.device, self.pace
        if (switch := backend.switch_to(device)) is not None:
            with switch:
                return self(args)
        sizes = tuple([read(args) for read in self.readers]) if self.readers else ()
        if self.admission and (obstacle := self.admission(sizes).obstacle(args)):
            return self._run_eagerly(obstacle, args)
        if self.never or backend.is_capturing(device):
            return self._run_uncaptured(self.never or "outer_capture", sizes, args)
        pace.calls += 1
        stream = backend.stream(device)
        try:
            lane = self.idle[stream].pop()  # atomic, and gives a thread or a nested call a lane of its own
        except (KeyError, IndexError):
            if (new := self._new_lane(stream)) is None:
                return self._run_uncaptured("many_streams", sizes, args)
            lane = new
        try:
            static = self.static
            clue = sizes, args[static[-1]].data_ptr() if static else 0
            binding = lane.likely.get(clue)
            if binding is None or not binding.has_its_weights(args):
                key = sizes, tuple([args[slot].data_ptr() for slot in static])
                found = lane.bindings.get(key) or self._bind(lane, key, static, args)
                if isinstance(found, str):
                    return self._run_uncaptured(found, sizes, args)
                binding = lane.likely[clue] = found
            binding.last_call = pace.calls
            if is_profiling():
                return self.routine(frozenset(static), True).function(binding.names)(args)
            return binding.run(args)
        finally:
            self.idle[stream].append(lane)

    def _run_uncaptured(self, reason: str, sizes: tuple[int, ...], args: list[Any]) -> list[Any]:
        if self.partitions:
            self.pace.ran_uncaptured(reason, self.partitions)
        return self.uncaptured(sizes, is_profiling())(args)

    def _run_eagerly(self, reason: str, args: list[Any]) -> list[Any]:
        if self.partitions:
            runs_eagerly(reason, self.pace.line)
        return run_eagerly(self.script.eager or self.script, self.backend, args)

    def _new_lane(self, stream: Any) -> Lane | None:
        with self.lock:
            if len(self.lanes) >= _MAX_LANES:
                return None
            self.idle.setdefault(stream, [])
            self.lanes.add(lane := Lane(self.kernels, stream))
            return lane

    @private_apis_for("recording graphs")
    def _bind(self, lane: Lane, key: Key, static: Sequence[int], args: list[Any]) -> Binding | str:
        """A binding for a key on its second call, if there is room. Otherwise, the reason why there is none."""
        with self.lock:
            self._notice_replaced_weights(static, key[1], args)
            if reason := self._novelty(key) or (static is not self.static and "new_weights"):
                return reason
            if not self._has_vacancy(lane):
                return "max_recordings"
            sizing = self.sizing(key[0])
            others = sum(other.nbytes for other in self.lanes if other is not lane)
            if not lane.make_room(sizing.needs, self.options.max_recording_bytes - others):
                return "max_recording_bytes"
            names = lane.names(sizing, set(static), self.pace)
            run = self.routine(frozenset(static), False).function(names)
            weights = [self.last_weights[slot][1] for slot in static]
            lane.bindings[key] = Binding(run, names, weights, address_test(static, key[1]))
            self.pace.recorded()
            return lane.bindings[key]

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
        self.pace.instances = len(self.seen_weights)
        return reason

    def _notice_replaced_weights(self, static: Sequence[int], addresses: Sequence[int], args: list[Any]) -> None:
        """Tells a tensor that is replaced on every call, such as a growing cache, from another instance's weight."""
        for slot, address in zip(static, addresses, strict=True):
            last = self.last_weights.get(slot)
            if last is None or last[0] != address or last[1].expired():
                self.replacements[slot] += last is not None and last[1].expired()
                self.last_weights[slot] = address, StorageWeakRef(args[slot].untyped_storage())
        settled = tuple(slot for slot in self.static if self.replacements[slot] <= _REPLACEMENTS)
        if len(settled) < len(self.static):
            self.static = settled  # older keys are longer, and so never match again
            for lane in self.lanes:
                lane.likely.clear()

    def _has_vacancy(self, lane: Lane) -> bool:
        limit = self.options.max_recordings
        if sum(len(each.bindings) for each in self.lanes) < limit:
            return True
        if lane.bindings:
            key, oldest = min(lane.bindings.items(), key=lambda item: item[1].last_call)
            is_idle = self.pace.calls - oldest.last_call > _IDLE_CALLS * limit
            if is_idle or any(ref.expired() for ref in oldest.weights):
                lane.forget(key)
                return True
        return False


def _remember(seen: dict[Any, None], key: Any) -> None:
    seen[key] = None
    if len(seen) > _REMEMBERED_KEYS:
        del seen[next(iter(seen))]


def _why_never_recorded(script: Script, backend: DeviceBackend, options: Options) -> str | None:
    if not (script.pieces and backend.records_graphs):
        return "device"
    return "verify" if options.verify else None if options.capture else "capture_off"


def _admission(script: Script, sizes: tuple[int, ...]) -> Admission:
    return Admission(script, dict(zip(script.symbols, sizes, strict=True)))


def _reader(index: int, kind: str, dim: int) -> Callable[[list[Any]], int]:
    if kind == "value":
        return lambda args: args[index]
    method = getattr(Tensor, kind)
    return lambda args: method(args[index], dim)


def _sizing(script: Script, kernels: Kernels, vetting: Vetting | None, sizes: tuple[int, ...]) -> Sizing:
    return Sizing(script, dict(zip(script.symbols, sizes, strict=True)), kernels, vetting)


def _uncaptured(
    sizing: Callable[..., Sizing], routine: Callable[..., Routine], verify: bool, sizes: tuple[int, ...], labelled: bool
) -> Callable[[list[Any]], list[Any]]:
    sized = sizing(sizes)
    pieces = {f"piece{i}": verified(piece) if verify else piece.run for i, piece in sized.pieces.items()}
    return routine(None, labelled).function(sized.names | pieces)
