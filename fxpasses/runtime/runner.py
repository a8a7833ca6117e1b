"""The function that torch calls. It picks the routine for this call's sizes and weights, and runs it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from torch import Tensor

from fxpasses.options import Options
from fxpasses.runtime import compat
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.lane import Binding, Lane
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
    def __init__(self, script: Script, kernels: Kernels, options: Options) -> None:
        self.script, self.kernels, self.options = script, kernels, options
        self.backend, self.device = kernels.backend, script.device
        self.records = bool(script.pieces) and self.backend.records_graphs and options.capture and not options.verify
        self.readers = [_reader(*place) for place in script.symbols.values()]
        self.static = tuple(sorted(script.static & {root for piece in script.pieces for root in piece.used_roots}))
        vetting = Vetting(self.backend) if self.records else None
        # These do not refer to the runner, so that dropping it frees its memory at once.
        self.sizing = lru_cache(_REMEMBERED_SIZINGS)(partial(_sizing, script, kernels, vetting))
        self.routine = cache(partial(write_routine, script, self.backend))
        self.uncaptured = lru_cache(_REMEMBERED_SIZINGS)(
            partial(_uncaptured, self.sizing, self.routine, options.verify)
        )
        self.lanes: list[Lane] = []
        self.idle: dict[Any, list[Lane]] = {}
        self.calls = 0
        self.seen: dict[Key, None] = {}
        self.threads: set[int] = set()
        self.last_weights: dict[int, tuple[int, compat.StorageWeakRef]] = {}
        self.replacements: Counter[int] = Counter()
        self.lock = threading.Lock()

    def __call__(self, args: list[Any]) -> list[Any]:
        backend, device = self.backend, self.device
        if (switch := backend.switch_to(device)) is not None:
            with switch:
                return self(args)
        sizes = tuple([read(args) for read in self.readers]) if self.readers else ()
        profiling = compat.is_profiling()
        if not self.records or backend.is_capturing(device):
            return self.uncaptured(sizes, profiling)(args)
        stream = backend.stream(device)
        try:
            lane = self.idle[stream].pop()  # atomic, and gives a thread or a nested call a lane of its own
        except (KeyError, IndexError):
            if len(self.lanes) >= _MAX_LANES:
                return self.uncaptured(sizes, profiling)(args)
            lane = Lane(self.kernels, stream)
            self.lanes.append(lane)
            self.idle.setdefault(stream, [])
        try:
            self.calls += 1
            static = self.static
            clue = sizes, args[static[-1]].data_ptr() if static else 0
            binding = lane.likely.get(clue)
            if binding is None or not binding.has_its_weights(args):
                key = sizes, tuple([args[slot].data_ptr() for slot in static])
                binding = lane.bindings.get(key) or self._bind(lane, key, static, args)
                if binding is None:
                    return self.uncaptured(sizes, profiling)(args)
                lane.likely[clue] = binding
            binding.last_call = self.calls
            run = self.routine(frozenset(static), True).function(binding.names) if profiling else binding.run
            return run(args)
        finally:
            self.idle[stream].append(lane)

    def _bind(self, lane: Lane, key: Key, static: Sequence[int], args: list[Any]) -> Binding | None:
        """A binding for a key on its second call, if there is room."""
        with self.lock:
            self._notice_replaced_weights(static, key[1], args)
            # Libraries set up a thread's handles on first use, which a capture does not allow.
            warm = key in self.seen and threading.get_ident() in self.threads
            self.threads.add(threading.get_ident())
            self.seen[key] = None
            if len(self.seen) > _REMEMBERED_KEYS:
                del self.seen[next(iter(self.seen))]
            if not warm or static is not self.static or not self._has_vacancy(lane):
                return None
            sizing = self.sizing(key[0])
            others = sum(other.nbytes for other in self.lanes if other is not lane)
            if not lane.make_room(sizing.needs, self.options.max_recording_bytes - others):
                return None
            names = lane.names(sizing, set(static))
            run = self.routine(frozenset(static), False).function(names)
            weights = [self.last_weights[slot][1] for slot in static]
            lane.bindings[key] = Binding(run, names, weights, compat.address_test(static, key[1]))
            return lane.bindings[key]

    def _notice_replaced_weights(self, static: Sequence[int], addresses: Sequence[int], args: list[Any]) -> None:
        """Tells a tensor that is replaced on every call, such as a growing cache, from another instance's weight."""
        for slot, address in zip(static, addresses, strict=True):
            last = self.last_weights.get(slot)
            if last is None or last[0] != address or last[1].expired():
                self.replacements[slot] += last is not None and last[1].expired()
                self.last_weights[slot] = address, compat.StorageWeakRef(args[slot].untyped_storage())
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
            if self.calls - oldest.last_call > _IDLE_CALLS * limit or any(ref.expired() for ref in oldest.weights):
                lane.forget(key)
                return True
        return False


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
