"""The step that stands for a generated partition once it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from fxpasses.codegen.ir.program import Buffer
from fxpasses.compat.probing import private_apis_for
from fxpasses.devices import BrokenCapture
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.errors import DeviceError
from fxpasses.runtime.pace import Pace
from fxpasses.runtime.recording import Recording
from fxpasses.runtime.script import Piece, Script
from fxpasses.runtime.sizing import SizedPiece
from fxpasses.runtime.tensors import require_memory
from fxpasses.runtime.work import library_buffers

if TYPE_CHECKING:
    from fxpasses.runtime.lane import SharedMemory

_ALWAYS_STAGED_BYTES = 1 << 20  # copying this much costs less than the chance of recording again
_PINNED_RECORDINGS, _MAX_RECORDINGS = 3, 6
_LOW_ADDRESS = 1 << 40  # a tensor whose storage was freed has its offset for an address


def _is_ours(script: Script, root: int) -> bool:
    """Whether it is a constant, or lives in memory that we keep from call to call."""
    return root in script.constants or (root in script.owned and script.owned[root].home != "fresh")


def staged_at_first(script: Script, piece: Piece, nbytes: Callable[[Buffer], int]) -> set[Buffer]:
    """The small buffers that library calls touch and that have no reason to stay where they are."""

    def is_steady(root: int) -> bool:
        return root in script.static or root in script.saved or _is_ours(script, root)

    touched = library_buffers(piece.program)
    return {
        b for b in touched if touched[b] and not is_steady(piece.places[b][0]) and nbytes(b) <= _ALWAYS_STAGED_BYTES
    }


def watched_roots(script: Script, piece: Piece, static: Set[int]) -> list[int]:
    """The roots whose addresses every call must read. The others' are known, unless an op has had them since."""

    def is_known(root: int) -> bool:
        return root in static or _is_ours(script, root)

    return [root for root in piece.used_roots if root in script.exposed[piece] or not is_known(root)]


def launch_failed(status: object) -> NoReturn:
    raise DeviceError(f"launching a graph failed with the device's error {status}")


class Replay:
    """A partition's recordings. While `watched` holds the watched roots' addresses, `launch` is all that it takes."""

    def __init__(
        self, sized: SizedPiece, memory: SharedMemory, static: Set[int], scratch_start: int, pace: Pace
    ) -> None:
        self.sized, self.memory, self.scratch_start, self.pace = sized, memory, scratch_start, pace
        script, piece = sized.script, sized.piece
        lent, exposed = script.lending.views, script.exposed[piece]
        self.loans = [root for root in piece.used_roots if root in lent and root not in exposed]
        roots = watched_roots(script, piece, static) + self.loans
        place = {root: i for i, root in enumerate(roots)}
        given = {root: i for i, root in enumerate(piece.slots)}
        self.given = [given[root] for root in roots]
        self.moving = {
            b: place[root] for b, (root, _) in piece.places.items() if root in place and b in sized.work.users
        }
        self.staged = staged_at_first(script, piece, sized.work.nbytes) & set(self.moving)
        self.loose: set[int] = set()
        self.recordings: list[Recording] = []
        self.launch: Callable[[], object] = lambda: None
        self.forget_addresses()

    def forget_addresses(self) -> None:
        self.watched: tuple[int, ...] | None = None
        self.lent: list[int] | None = None

    def follow(self, watched: tuple[int, ...], *roots: Tensor) -> bool:
        """Makes `launch` serve the watched roots at these addresses, if a recording can."""
        if watched and min(watched) < _LOW_ADDRESS:
            for root in roots:
                require_memory(root)
        return self.lent is not None and self._switch([*watched, *self.lent])

    def _switch(self, addresses: list[int]) -> bool:
        self.forget_addresses()
        for recording in self.recordings:
            if recording.follow(addresses):
                count = len(addresses) - len(self.loans)
                self.launch, self.lent = recording.graph.launch, addresses[count:]
                self.watched = tuple(addresses[:count])  # last, since it alone lets the routine launch
                return True
        return False

    def renew(self, roots: Sequence[Tensor]) -> bool:
        """Runs the partition when `follow` cannot serve it. Returns whether it had to do without a graph."""
        sized, addresses = self.sized, [roots[i].data_ptr() for i in self.given]
        assert sized.vetting is not None
        if self._switch(addresses):
            if status := self.launch():
                launch_failed(status)
            return False
        broken, is_forbidden = None, sized.vetting.forbids(sized.work)
        if len(self.recordings) < _MAX_RECORDINGS and not is_forbidden:
            try:
                self._record(roots, addresses)
                return False
            except BrokenCapture as error:
                broken = error.args
        self.pace.ran_uncaptured("unsafe_op" if broken or is_forbidden else "moving_tensors", 1)
        sized.run(roots)
        if broken:
            sized.vetting.forbid(broken[0], f"cannot be recorded in a graph ({broken[1]})")
        return True

    @private_apis_for("recording graphs")
    def _record(self, roots: Sequence[Tensor], addresses: list[int]) -> None:
        work, memory = self.sized.work, self.memory
        self.loose.update(i for i, address in enumerate(addresses) if address % 16)
        for earlier in self.recordings:
            self.loose.update(i for i, address in enumerate(earlier.addresses) if (address - addresses[i]) % 16)
            if len(self.recordings) >= _PINNED_RECORDINGS:
                moved = {i for i in earlier.pinned if earlier.addresses[i] != addresses[i]}
                stageable = (buffer for buffer, can in library_buffers(work.program).items() if can)
                self.staged.update(buffer for buffer in stageable if self.moving.get(buffer) in moved)
        recording = Recording(work, self.moving, addresses, self.staged, self.loose)
        backend, device = work.kernels.backend, work.kernels.device
        with backend.record(device, memory.stream, memory.pool.handle, work.calls) as recorder:
            recording.record(recorder, self.sized.memory(roots), (memory.arena, self.scratch_start))
        self.recordings.append(recording)
        self._switch(addresses)
        COUNTERS.captures += 1
