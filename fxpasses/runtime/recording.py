"""One recorded graph of one stage, and how it follows tensors that move.

Our own kernels are pointed at the new address. A library call cannot be, so what it touches is either *pinned* (the
recording serves only that address) or *staged* (the call sees a private copy, which a kernel of ours fills or empties).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from itertools import compress, count
from operator import ne
from typing import Any

from torch import Tensor

from fxpasses.devices import BrokenCapture, KernelTask, Recorder
from fxpasses.executable.formulas import Formula
from fxpasses.executable.helpers import BLOCK, COPY, SIZED_COPY
from fxpasses.executable.kernels import POINTER_ALIGNMENT, Variant
from fxpasses.runtime.launching import INT32_LIMIT, Memory, SizedCall, SizedPlan
from fxpasses.runtime.scratch import ScratchMap
from fxpasses.runtime.table import SizeTable
from fxpasses.runtime.tensors import window


class Recording:
    """`moving` maps each buffer that may move to the position of its root in `addresses`."""

    def __init__(
        self,
        sized: SizedPlan,
        scratch: ScratchMap,
        table: SizeTable | None,
        moving: Mapping[int, int],
        addresses: Sequence[int],
        staged: Set[int],
        loose: Set[int],
    ) -> None:
        self.sized, self.table, self.moving, self.addresses = sized, table, moving, list(addresses)
        self.scratch, self.staged, self.loose = scratch, frozenset(staged), frozenset(loose)
        self.pinned = {moving[b] for b in sized.plan.library_buffers if b in moving and b not in staged}
        self.pinned |= {moving[b] for call in sized.plan.calls for b in call.buffers if b in scratch.lodgers}
        self.tasks: list[tuple[Any, KernelTask]] = []
        self.uses: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # a root's tasks, arguments and offsets
        self.unsettled: list[int] = []  # the roots that an interrupted `follow` may have left anywhere

    def follow(self, addresses: list[int]) -> bool:
        """Points the graph at these addresses, or returns False if it cannot serve them."""
        old = self.addresses
        moved = [*compress(count(), map(ne, addresses, old))]
        for i in moved:
            if i in self.pinned or ((addresses[i] - old[i]) % POINTER_ALIGNMENT and i not in self.loose):
                return False
        self.unsettled += moved
        changed = set()
        for i in self.unsettled:
            for task, argument, offset in self.uses[i]:
                self.tasks[task][1].arguments[argument] = addresses[i] + offset
                changed.add(task)
        for task in changed:
            self.graph.update(*self.tasks[task])
        self.addresses = addresses
        self.unsettled = []
        return True

    def record(self, recorder: Recorder, memory: Memory, arena: tuple[Tensor, int] | None) -> None:
        """With no arena, the scratch lies in memory that the recorder provides."""
        self.write(recorder, memory, arena or (recorder.allocate(self.scratch.nbytes), 0))
        self.graph = recorder.finish()

    def write(
        self, recorder: Recorder, outside: Memory, arena: tuple[Tensor, int], first: Sequence[Any] = ()
    ) -> list[Any]:
        """Hands every step to the recorder, after the handles in `first`, and returns the steps' handles."""
        sized, plan = self.sized, self.sized.plan
        memory = outside | {buffer: (arena[0], arena[1] + offset) for buffer, offset in self.scratch.offsets.items()}
        memory |= {buffer: (outside[host][0], offset) for buffer, (host, offset) in self.scratch.lodgers.items()}
        for buffer in {
            buffer for call in plan.calls for buffer in call.buffers if plan.buffers[buffer].role == "scratch"
        }:
            memory[buffer] = window(*memory[buffer], sized.nbytes(buffer)), 0
        staged = [buffer for buffer in plan.users if buffer in self.staged and sized.nbytes(buffer)]
        memory.update({buffer: (recorder.allocate(sized.nbytes(buffer)), 0) for buffer in staged})
        copied_in = {
            b: self._copy(recorder, b, memory[b], outside[b], first) for b in staged if plan.buffers[b].role == "input"
        }
        direct = {buffer: root for buffer, root in self.moving.items() if buffer not in staged}
        loose = {buffer for buffer, root in direct.items() if root in self.loose}

        handles: list[Any] = []
        for i, step in enumerate(sized.steps):
            before = [handles[j] for j in self.scratch.after[i]] or list(first)
            copies = [copied_in[buffer] for buffer in step.step.buffers if buffer in copied_in]
            if isinstance(step, SizedCall):
                try:
                    handle, results = recorder.call(step, step.arguments(memory), before + copies)
                except BrokenCapture as broken:
                    raise BrokenCapture(step.step.name, *broken.args) from broken.__cause__
                step.keep(results, memory)
                del results
                handles.append(handle)
            else:
                overlaps = not copies and len(before) == 1
                task = step.task(sized.kernels, memory, self.table, overlaps, loose)
                roots = {argument: direct[p.buffer] for argument, p in step.pointers if p.buffer in direct}
                handles.append(self._kernel(recorder, task, before + copies, roots))
            for buffer in sized.dead[i]:
                del memory[buffer]
        for buffer in staged:
            if plan.buffers[buffer].role == "output":
                writers = [handles[i] for i in plan.users[buffer]]
                handles.append(self._copy(recorder, buffer, outside[buffer], memory[buffer], writers))
        return handles

    def _kernel(self, recorder: Recorder, task: KernelTask, after: Sequence[Any], roots: Mapping[int, int]) -> Any:
        handle = recorder.kernel(task, after)
        for argument, root in roots.items():
            self.uses[root].append((len(self.tasks), argument, task.arguments[argument] - self.addresses[root]))
        self.tasks.append((handle, task))
        return handle

    def _copy(
        self,
        recorder: Recorder,
        buffer: int,
        to: tuple[Tensor, int],
        source: tuple[Tensor, int],
        after: Sequence[Any],
    ) -> Any:
        spec, most, root = self.sized.plan.buffers[buffer], self.sized.nbytes(buffer), self.moving[buffer]
        outer = int(spec.role == "input")
        arguments = [tensor.data_ptr() + start for tensor, start in (to, source)]
        kernel, nbytes = COPY, most
        if isinstance(spec.nbytes, Formula) and self.table:
            kernel, nbytes = SIZED_COPY, self.table.addresses[spec.nbytes, False]
        misaligned = frozenset([outer] if arguments[outer] % POINTER_ALIGNMENT or root in self.loose else [])
        function = self.sized.kernels.get(kernel, Variant(misaligned, most >= INT32_LIMIT))
        task = KernelTask(function, -(-most // BLOCK), [*arguments, nbytes])
        return self._kernel(recorder, task, after, {outer: root})
