"""What stands for a captured stage once it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import NoReturn

from torch import Tensor

from fxpasses.compat.probing import private_apis_for
from fxpasses.devices import BrokenCapture
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.errors import DeviceError
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.stages import RunPlan
from fxpasses.runtime.memory import StreamMemory
from fxpasses.runtime.recording import Recording
from fxpasses.runtime.sizing import SizedRun
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.tensors import require_memory

_ALWAYS_STAGED_BYTES = 1 << 20  # copying this much costs less than the chance of recording again
_PINNED_RECORDINGS, _MAX_RECORDINGS = 3, 6
_LOW_ADDRESS = 1 << 40  # a tensor whose storage was freed has its offset for an address


def _is_ours(executable: Executable, root: int) -> bool:
    """Whether it is a constant, or lives in memory that we keep from call to call."""
    return root in executable.constants or (root in executable.buffers and executable.buffers[root].home != "escaping")


def staged_at_first(executable: Executable, step: RunPlan, symbols: Symbols) -> set[int]:
    """The small buffers that library calls touch and that have no reason to stay where they are."""

    def is_steady(root: int) -> bool:
        is_input = root < len(executable.inputs)
        return executable.inputs[root].role != "argument" if is_input else _is_ours(executable, root)

    plan = step.plan
    movable = (b for b, can in plan.library_buffers.items() if can and not is_steady(step.places[b][0]))
    return {b for b in movable if value_at(plan.buffers[b].nbytes, symbols) <= _ALWAYS_STAGED_BYTES}


def watched_roots(executable: Executable, step: RunPlan, weights: Set[int]) -> list[int]:
    """The roots whose addresses every call must read. The others' are known, unless an op has had them since."""

    def is_known(root: int) -> bool:
        return root in weights or _is_ours(executable, root)

    return [root for root in step.used_roots if root in executable.exposed[step] or not is_known(root)]


def launch_failed(status: object) -> NoReturn:
    raise DeviceError(f"launching a graph failed with the device's error {status}")


class StageReplayer:
    """A stage's recordings. While `watched` holds the watched roots' addresses, `launch` is all that it takes."""

    def __init__(
        self, run: SizedRun, memory: StreamMemory, weights: Set[int], scratch_start: int, monitor: SlowPathMonitor
    ) -> None:
        self.run, self.memory, self.scratch_start, self.monitor = run, memory, scratch_start, monitor
        executable, step = run.executable, run.step
        exposed = executable.exposed[step]
        self.pooled = [root for root in step.used_roots if root in executable.pooled and root not in exposed]
        roots = watched_roots(executable, step, weights) + self.pooled
        place = {root: i for i, root in enumerate(roots)}
        given = {root: i for i, root in enumerate(step.values)}
        self.given = [given[root] for root in roots]
        self.moving = {b: place[root] for b, (root, _) in step.places.items() if root in place and b in step.plan.users}
        self.staged = staged_at_first(executable, step, run.sized.symbols) & set(self.moving)
        self.loose: set[int] = set()
        self.recordings: list[Recording] = []
        self.launch: Callable[[], object] = lambda: None
        self.forget_addresses()

    def forget_addresses(self) -> None:
        self.watched: tuple[int, ...] | None = None
        self.pooled_at: list[int] | None = None

    def follow(self, watched: tuple[int, ...], *roots: Tensor) -> bool:
        """Makes `launch` serve the watched roots at these addresses, if a recording can."""
        if watched and min(watched) < _LOW_ADDRESS:
            for root in roots:
                require_memory(root)
        return self.pooled_at is not None and self._switch([*watched, *self.pooled_at])

    def _switch(self, addresses: list[int]) -> bool:
        self.forget_addresses()
        for recording in self.recordings:
            if recording.follow(addresses):
                count = len(addresses) - len(self.pooled)
                self.launch, self.pooled_at = recording.graph.launch, addresses[count:]
                self.watched = tuple(addresses[:count])  # last, since it alone lets the routine launch
                return True
        return False

    def renew(self, roots: Sequence[Tensor]) -> bool:
        """Runs the stage when `follow` cannot serve it. Returns whether it had to do without a graph."""
        run, addresses = self.run, [roots[i].data_ptr() for i in self.given]
        assert run.safety is not None
        if self._switch(addresses):
            if status := self.launch():
                launch_failed(status)
            return False
        broken, is_forbidden = None, run.safety.forbids(run.step.plan)
        if len(self.recordings) < _MAX_RECORDINGS and not is_forbidden:
            try:
                self._record(roots, addresses)
                return False
            except BrokenCapture as error:
                broken = error.args
        self.monitor.ran_uncaptured("unsafe_op" if broken or is_forbidden else "moving_tensors", 1)
        run.run(roots)
        if broken:
            run.safety.forbid(broken[0], f"cannot be recorded in a graph ({broken[1]})")
        return True

    @private_apis_for("recording graphs")
    def _record(self, roots: Sequence[Tensor], addresses: list[int]) -> None:
        sized, memory = self.run.sized, self.memory
        self.loose.update(i for i, address in enumerate(addresses) if address % 16)
        for earlier in self.recordings:
            self.loose.update(i for i, address in enumerate(earlier.addresses) if (address - addresses[i]) % 16)
            if len(self.recordings) >= _PINNED_RECORDINGS:
                moved = {i for i in earlier.pinned if earlier.addresses[i] != addresses[i]}
                stageable = (buffer for buffer, can in sized.plan.library_buffers.items() if can)
                self.staged.update(buffer for buffer in stageable if self.moving.get(buffer) in moved)
        recording = Recording(sized, self.moving, addresses, self.staged, self.loose)
        backend, device = sized.kernels.backend, sized.kernels.device
        with backend.record(device, memory.stream, memory.pool.handle, sized.plan.calls) as recorder:
            recording.record(recorder, self.run.memory(roots), (memory.arena, self.scratch_start))
        self.recordings.append(recording)
        self._switch(addresses)
        COUNTERS.captures += 1
