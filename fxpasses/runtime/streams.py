"""The memory and the recordings of one compiled graph on one stream. One call at a time uses them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from fxpasses.executable.definition import GraphKind
from fxpasses.runtime.binding import Binding
from fxpasses.runtime.buffers import BufferPool
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.memory import GraphPool, StreamMemory, graph_pool, training_pool

_GROWTH = 1.25  # so that sizes which keep rising make library calls be recorded again only a few times
_OUTGROWN_BYTES = 1 << 20  # this much outgrown memory is cheaper to keep than its recordings are to move


class StreamState:
    def __init__(self, kernels: KernelCache, stream: Any, kind: GraphKind, can_grow: bool) -> None:
        self.kernels, self.stream, self.kind, self.can_grow = kernels, stream, kind, can_grow
        self.bindings: dict[Any, Binding] = {}
        self.likely: dict[Any, Binding] = {}  # by the range and one weight's address, which are quicker to read
        self.pools: dict[int, BufferPool] = {}
        self.memory: StreamMemory | None = None
        self.outgrown = 0  # bytes that older bindings still hold

    @property
    def nbytes(self) -> int:
        return sum(self.memory.capacities.values()) if self.memory else 0

    def make_room(self, needs: Mapping[Hashable, int], budget: int) -> bool:
        """Grows the memory if that is needed and allowed."""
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
            self.likely, self.outgrown = {}, 0
            for binding in self.bindings.values():
                binding.leave_memory()
        pool = self._graph_pool(capacities["library"], reserve)
        self.pools, self.memory = {}, None
        nbytes = capacities["crossing"] + capacities["scratch"] * (not pool.holds_scratch)
        with torch.inference_mode(False):
            arena = torch.empty(nbytes, dtype=torch.uint8, device=self.kernels.device)
        self.memory = StreamMemory(self.stream, capacities, arena, pool)
        return True

    def _graph_pool(self, nbytes: int, reserve: int) -> GraphPool:
        if self.memory and self.outgrown and not self.memory.pool.is_common:
            return self.memory.pool
        where = self.kernels.backend, self.kernels.device, self.stream
        # A pool never gives back what has been outgrown.
        shared = None if self.can_grow else training_pool(*where, trains=self.kind != "inference")
        return shared or graph_pool(*where, nbytes, reserve)

    def house(self, binding: Binding) -> None:
        """Gives it the memory, which must have room for it."""
        memory, executable = self.memory, binding.sizing.executable
        assert memory is not None
        # Each instance of a layer may be holding a buffer until its backward; two more cover gradient accumulation.
        keep = len({addresses for _, addresses in self.bindings if addresses != binding.key[1]}) + 3
        for number, layouts in executable.pool_layouts.items():
            if number not in self.pools:
                self.pools[number] = BufferPool(memory.capacities[number], layouts[0].dtype, executable.device)
            self.pools[number].keep = keep
        binding.enter_memory(memory, self.pools)
        self.bindings[binding.key] = binding

    def forget(self, key: Any) -> None:
        self.likely.clear()
        del self.bindings[key]
