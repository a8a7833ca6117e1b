"""The step that stands for a generated partition once it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fxpasses.codegen.ir.program import Buffer
from fxpasses.counters import COUNTERS
from fxpasses.devices import BrokenCapture
from fxpasses.runtime.recording import Recording
from fxpasses.runtime.script import Piece, Script
from fxpasses.runtime.work import library_buffers

if TYPE_CHECKING:
    from fxpasses.runtime.lane import Lane
    from fxpasses.runtime.sizing import SizedPiece

Frame = list[Any]

_address = Tensor.data_ptr

_ALWAYS_STAGED_BYTES = 1 << 20  # copying this much costs less than the chance of recording again
_PINNED_RECORDINGS, _MAX_RECORDINGS = 3, 6


def staged_at_first(script: Script, piece: Piece, nbytes: Callable[[Buffer], int]) -> set[Buffer]:
    """The small buffers that library calls touch and that have no reason to stay where they are."""
    steady = {*script.static, *script.saved, *script.constants}
    steady.update(root for root, owned in script.owned.items() if owned.home != "fresh")
    touched = library_buffers(piece.program)
    return {b for b in touched if touched[b] and piece.places[b][0] not in steady and nbytes(b) <= _ALWAYS_STAGED_BYTES}


class Replay:
    """Checks the addresses of the roots that may move, and launches the recording that serves them."""

    def __init__(self, sized: SizedPiece, lane: Lane, fixed: Set[int], scratch_start: int) -> None:
        self.sized, self.memory, self.scratch_start = sized, lane.memory, scratch_start
        used = {buffer: root for buffer, (root, _) in sized.places.items() if buffer in sized.work.users}
        self.roots = list(dict.fromkeys(root for root in used.values() if root not in fixed))
        self.moving = {buffer: self.roots.index(root) for buffer, root in used.items() if root not in fixed}
        self.staged = staged_at_first(sized.script, sized.piece, sized.work.nbytes) & set(self.moving)
        self.loose: set[int] = set()
        self.recordings: list[Recording] = []
        self.addresses: list[int] | None = None
        self.launch: Callable[[], object] = lambda: None

    def __call__(self, frame: Frame) -> None:
        addresses = [*map(_address, map(frame.__getitem__, self.roots))]
        if addresses != self.addresses and not self._switch(addresses):
            self._record(frame, addresses)
            return
        self.launch()
        COUNTERS.replays += 1

    def _switch(self, addresses: list[int]) -> bool:
        for recording in self.recordings:
            self.addresses = None  # in case the driver refuses
            if recording.follow(addresses):
                self.addresses, self.launch = addresses, recording.graph.launch
                return True
        return False

    def _record(self, frame: Frame, addresses: list[int]) -> None:
        sized, memory = self.sized, self.memory
        if len(self.recordings) >= _MAX_RECORDINGS or sized.vetting.forbids(sized.work):
            sized.run(frame)
            return
        self.loose.update(i for i, address in enumerate(addresses) if address % 16)
        for earlier in self.recordings:
            self.loose.update(i for i, address in enumerate(earlier.addresses) if (address - addresses[i]) % 16)
            if len(self.recordings) >= _PINNED_RECORDINGS:
                moved = {i for i in earlier.pinned if earlier.addresses[i] != addresses[i]}
                self.staged.update(
                    b for b, can in library_buffers(sized.work.program).items() if can and self.moving.get(b) in moved
                )
        recording = Recording(sized.work, self.moving, addresses, self.staged, self.loose)
        kernels = sized.work.kernels
        try:
            with kernels.backend.record(kernels.device, memory.stream, memory.pool, sized.work.calls) as recorder:
                recording.record(recorder, sized.memory(frame), (memory.arena, self.scratch_start))
        except BrokenCapture as broken:
            name, cause = broken.args
        else:
            self.recordings.append(recording)
            self.addresses, self.launch = addresses, recording.graph.launch
            COUNTERS.captures += 1
            COUNTERS.replays += 1
            return
        sized.run(frame)
        sized.vetting.forbid(name, f"cannot be recorded in a graph ({cause})")
