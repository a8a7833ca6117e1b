"""The memory and the recordings of one compiled graph on one stream. One call at a time uses them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.runtime.buffers import BufferPool, PoolClaim
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.memory import StreamMemory, graph_pool
from fxpasses.runtime.replay import StageReplayer
from fxpasses.runtime.sizing import SizedExecutable
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.tensors import view_of, window

_GROWTH = 1.5  # so that sizes which keep rising make us record everything again only a few times
_OUTGROWN_BYTES = 1 << 20  # this much outgrown memory is cheaper to keep than its recordings are to make again


@dataclass
class BoundRoutine:
    """The replaying routine, with its globals, for one set of sizes and of weights' addresses."""

    run: Callable[[list[Any]], list[Any]]
    names: dict[str, Any]
    weights: list[StorageWeakRef]
    has_its_weights: Callable[[list[Any]], bool]  # of a call's arguments
    last_call: int = 0


class StreamState:
    def __init__(self, kernels: KernelCache, stream: Any) -> None:
        self.kernels, self.stream = kernels, stream
        self.bindings: dict[Any, BoundRoutine] = {}
        self.likely: dict[Any, BoundRoutine] = {}  # by the sizes and one weight's address, which are quicker to read
        self.pools: dict[int, BufferPool] = {}
        self.memory: StreamMemory | None = None
        self.outgrown = 0  # bytes that older bindings still hold

    @property
    def nbytes(self) -> int:
        return sum(self.memory.capacities.values()) if self.memory else 0

    def make_room(self, needs: Mapping[Hashable, int], budget: int) -> bool:
        """Grows the memory if that is needed and allowed. Recordings hold addresses, so the old ones go with it."""
        had = self.memory.capacities if self.memory else {}
        if all(need <= had.get(key, -1) for key, need in needs.items()):
            return True
        exact = {key: max(had.get(key, 0), needs.get(key, 0)) for key in {**had, **needs}}
        roomy = {key: int(size * _GROWTH) if size > had.get(key, size) else size for key, size in exact.items()}
        capacities = next((option for option in (roomy, exact) if sum(option.values()) <= budget), None)
        if capacities is None:
            return False
        reserve = capacities["library"] if had else 0
        self.outgrown += self.nbytes
        if self.outgrown > _OUTGROWN_BYTES:
            self.bindings, self.likely, self.outgrown = {}, {}, 0
        keeps_pool = self.memory and self.bindings and not self.memory.pool.is_common
        new_pool = partial(graph_pool, self.kernels.backend, self.kernels.device, self.stream)
        pool = self.memory.pool if self.memory and keeps_pool else new_pool(capacities["library"], reserve)
        self.pools, self.memory = {}, None
        with torch.inference_mode(False):
            arena = torch.empty(capacities["arena"], dtype=torch.uint8, device=self.kernels.device)
        self.memory = StreamMemory(self.stream, capacities, arena, pool)
        return True

    def forget(self, key: Any) -> None:
        del self.bindings[key]
        self.likely.clear()

    def names(self, sizing: SizedExecutable, weights: Set[int], monitor: SlowPathMonitor) -> dict[str, Any]:
        """The globals of a replaying routine. The memory must have room for these sizes."""
        executable, memory = sizing.executable, self.memory
        assert memory is not None
        names = dict(sizing.names)
        for root, offset in sizing.crossing.offsets.items():
            own = window(memory.arena, offset, sizing.nbytes(root))
            names[f"x{root}"] = view_of(own, 0, sizing.sized(executable.buffers[root].layout))
        # Each instance of a layer may be holding a buffer until its backward; two more cover gradient accumulation.
        keep = len({addresses for _, addresses in self.bindings}) + 3
        claims = {}
        for number, layouts in executable.pool_layouts.items():
            if number not in self.pools:
                self.pools[number] = BufferPool(memory.capacities[number], layouts[0].dtype, executable.device)
            self.pools[number].keep = keep
            claims[number] = PoolClaim(number, self.pools[number], [sizing.sized(layout) for layout in layouts])
            names |= claims[number].names()
        for i, run in sizing.runs.items():
            replayer = names[f"stage{i}"] = StageReplayer(run, memory, weights, sizing.crossing.nbytes, monitor)
            for root in replayer.pooled:
                claims[executable.pooled[root][0]].on_move.append(replayer.forget_addresses)
        return names
