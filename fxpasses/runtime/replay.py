"""What stands for a captured stage once it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NoReturn

from torch import Tensor

from fxpasses.compat.probing import private_apis_for
from fxpasses.devices import BrokenCapture, Recorder
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.errors import DeviceError
from fxpasses.executable.definition import Executable
from fxpasses.executable.kernels import POINTER_ALIGNMENT
from fxpasses.executable.stages import RunPlan
from fxpasses.runtime.buffers import is_given_up
from fxpasses.runtime.memory import StreamMemory
from fxpasses.runtime.recording import Recording
from fxpasses.runtime.sizing import SizedExecutable, SizedRun, is_ours, staged_at_first
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.table import SizeTable
from fxpasses.runtime.tensors import require_memory

_PINNED_RECORDINGS, _MAX_RECORDINGS = 3, 6
_LOW_ADDRESS = 1 << 40  # a tensor whose storage was freed has its offset for an address


def watched_roots(executable: Executable, step: RunPlan, weights: Set[int]) -> list[int]:
    """The roots whose addresses every call must read. The others' are known, unless an op has had them since."""

    def is_known(root: int) -> bool:
        return root in weights or is_ours(executable, root)

    return [root for root in step.used_roots if root in executable.exposed[step] or not is_known(root)]


def expendable_roots(executable: Executable, step: RunPlan) -> dict[int, int]:
    """The saved activations that the stage is the last to read, by their buffers."""
    return {buffer: root for buffer, root in executable.hosts[step].items() if root < len(executable.inputs)}


def launch_failed(status: object) -> NoReturn:
    raise DeviceError(f"launching a graph failed with the device's error {status}")


@dataclass(eq=False)
class Surroundings:
    """What the stages of one binding share. It does not refer to them, so dropping the binding frees it at once."""

    weights: Set[int]
    table: SizeTable
    scratch_start: int
    monitor: SlowPathMonitor
    at_true_sizes: Callable[[], SizedExecutable]  # those of the call at hand
    memory: StreamMemory | None = None


class UncapturedStage:
    """Stands for a stage that has no recording at these exact sizes."""

    watched: tuple[int, ...] | None = None

    def __init__(self, position: int, around: Surroundings) -> None:
        self.position, self.around = position, around

    def forget_addresses(self) -> None:
        pass

    def leave_memory(self) -> None:
        pass

    def offer(self, saved: tuple[Tensor, ...]) -> None:
        pass

    def follow(self, watched: tuple[int, ...], *roots: Tensor) -> bool:
        return False

    def renew(self, roots: Sequence[Tensor]) -> bool:
        """Runs the stage when `follow` cannot serve it. Returns whether it had to do without a graph."""
        self.around.at_true_sizes().runs[self.position].run(roots)
        return True


class StageReplayer(UncapturedStage):
    """A stage's recordings. While `watched` holds the watched roots' addresses, `launch` is all that it takes.

    A recording knows the addresses of the watched roots, then those of the pooled ones, and last the arena's.
    """

    def __init__(self, position: int, around: Surroundings, run: SizedRun) -> None:
        super().__init__(position, around)
        self.run, executable, step = run, run.executable, run.step
        watched = watched_roots(executable, step, around.weights)
        roots = watched + pooled_roots(executable, step)
        self.count = len(watched)
        given = {root: i for i, root in enumerate(step.values)}
        self.given = [given[root] for root in roots]
        place, arena, plan = {root: i for i, root in enumerate(roots)}, len(roots), step.plan
        self.moving = {b: place[root] for b, (root, _) in step.places.items() if root in place and b in plan.users}
        for buffer in (plan.users.keys() & step.places.keys()) - self.moving.keys():
            # A weight may be copied for its padding. Then there are library calls, and the arena stays put too.
            if step.places[buffer][0] in executable.buffers or buffer in step.padded_buffers:
                self.moving[buffer] = arena
        self.overwritten, self.may_overwrite = run.saved_hosts(list(expendable_roots(executable, step))), True
        self.staged = staged_at_first(executable, step, run.sized.nbytes)
        self.loose: set[int] = set()
        self.recordings: list[Recording] = []
        self.launch: Callable[[], object] = lambda: None
        self.forget_addresses()

    def forget_addresses(self) -> None:
        self.watched = None
        self.unwatched: list[int] | None = None

    def leave_memory(self) -> None:
        """Our kernels can be pointed at the memory that takes its place. Library calls must be recorded again."""
        self.forget_addresses()
        if self.run.step.plan.calls:
            self.recordings, self.launch = [], lambda: None

    def offer(self, saved: tuple[Tensor, ...]) -> None:
        """Learns whether this call's saved activations may be overwritten. A retained graph, for one, holds them."""
        may_overwrite = all(is_given_up(saved, *each) for each in self.overwritten)
        if may_overwrite != self.may_overwrite:
            self.forget_addresses()
            self.may_overwrite = may_overwrite

    def follow(self, watched: tuple[int, ...], *roots: Tensor) -> bool:
        """Makes `launch` serve the watched roots at these addresses, if a recording can."""
        if watched and min(watched) < _LOW_ADDRESS:
            for root in roots:
                require_memory(root)
        return self.unwatched is not None and self._switch([*watched, *self.unwatched])

    def _switch(self, addresses: list[int]) -> bool:
        self.forget_addresses()
        for recording in self.recordings:
            if (self.may_overwrite or not recording.scratch.lodgers) and recording.follow(addresses):
                self.launch, self.unwatched = recording.graph.launch, addresses[self.count :]
                self.watched = tuple(addresses[: self.count])  # last, since it alone lets the routine launch
                return True
        return False

    def _addresses(self, roots: Sequence[Tensor]) -> list[int]:
        assert self.around.memory is not None
        return [*(roots[i].data_ptr() for i in self.given), self.around.memory.arena.data_ptr()]

    def renew(self, roots: Sequence[Tensor]) -> bool:
        step, safety = self.run.step, self.run.safety
        assert safety is not None
        if self._switch(self._addresses(roots)):
            if status := self.launch():
                launch_failed(status)
            return False
        broken, reason = None, safety.obstacle(step)
        if len(self.recordings) < _MAX_RECORDINGS and not reason:
            try:
                self._record(roots, self.run.sized.kernels.backend.record)
                return False
            except BrokenCapture as error:
                broken, reason = error.args, "unsafe_op"
        self.around.monitor.ran_uncaptured(reason or "moving_tensors", 1)
        super().renew(roots)
        if broken:
            safety.forbid(broken[0], f"cannot be recorded in a graph ({broken[1]})")
        return True

    def record_ahead(self, roots: Sequence[Tensor], stand_in: Tensor) -> None:
        """Records it with no call at hand, if that runs none of the user's ops. `stand_in` is any unknown root."""
        step, safety, record = self.run.step, self.run.safety, self.run.sized.kernels.backend.record_ahead
        unknown = {buffer for buffer, root in zip(step.places, roots, strict=True) if root is stand_in}
        if self.recordings or not step.plan.steps or record is None or safety is None:
            return
        if (unknown - self.staged) & step.plan.library_buffers.keys() or safety.obstacle(step):
            return
        if not any(call.opaque for call in step.plan.calls):
            with suppress(BrokenCapture):  # the first call will meet it too, and warn
                self._record(roots, record, unknown)

    @private_apis_for("recording graphs")
    def _record(
        self,
        roots: Sequence[Tensor],
        record: Callable[..., AbstractContextManager[Recorder]],
        unknown: Set[int] = frozenset(),
    ) -> None:
        sized, around, addresses = self.run.sized, self.around, self._addresses(roots)
        padded, outside, memory = self.run.step.padded_buffers, self.run.memory(roots), around.memory
        assert memory is not None
        # The last recording must serve any address. So it stages all that it can, and uses no hosts, which pin it too.
        arena, is_last = len(addresses) - 1, len(self.recordings) == _MAX_RECORDINGS - 1
        self.loose.update(i for i, address in enumerate(addresses) if address % POINTER_ALIGNMENT)
        for earlier in self.recordings:
            self.loose.update(
                i for i, address in enumerate(earlier.addresses) if (address - addresses[i]) % POINTER_ALIGNMENT
            )
            if len(self.recordings) >= _PINNED_RECORDINGS:
                moved = {i for i in earlier.pinned if earlier.addresses[i] != addresses[i] or (is_last and i < arena)}
                stageable = (buffer for buffer, can in sized.plan.library_buffers.items() if can)
                self.staged.update(buffer for buffer in stageable if self.moving.get(buffer) in moved)
        for buffer in padded & outside.keys():
            root, start = outside[buffer]
            if start + sized.nbytes(buffer) > root.untyped_storage().nbytes():
                self.staged.add(buffer)
        self.run.rehearse({buffer: place for buffer, place in outside.items() if buffer not in unknown})
        is_as_planned = not self.run.hosts or (self.may_overwrite and not is_last)
        scratch = sized.scratch(self.run.hosts if is_as_planned else frozenset())
        block = (memory.arena, around.scratch_start) if is_as_planned and not memory.pool.holds_scratch else None
        moving = self.moving | {buffer: self.moving[host] for buffer, (host, _) in scratch.lodgers.items()}
        moving |= dict.fromkeys(scratch.offsets if block else (), arena)
        recording = Recording(sized, scratch, around.table, moving, addresses, self.staged, self.loose)
        with record(sized.kernels.device, memory.stream, memory.pool.handle, sized.plan.calls) as recorder:
            recording.record(recorder, outside, block)
        self.recordings.append(recording)
        self._switch(addresses)
        COUNTERS.captures += 1


def pooled_roots(executable: Executable, step: RunPlan) -> list[int]:
    """Those whose address changes only when their pool gives out another buffer."""
    return [root for root in step.used_roots if root in executable.pooled and root not in executable.exposed[step]]
