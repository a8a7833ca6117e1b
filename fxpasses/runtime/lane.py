"""The memory and the recordings of one compiled graph on one stream. One call at a time uses a lane."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.loans import Lender, Seat
from fxpasses.runtime.pace import Pace
from fxpasses.runtime.replay import Replay
from fxpasses.runtime.sizing import Sizing
from fxpasses.runtime.tensors import window

_GROWTH = 1.5  # so that sizes which keep rising make us record everything again only a few times
_OUTGROWN_BYTES = 1 << 20  # this much outgrown memory is cheaper to keep than its recordings are to make again


@dataclass
class Binding:
    """The replaying routine, with its globals, for one set of sizes and of weights' addresses."""

    run: Callable[[list[Any]], list[Any]]
    names: dict[str, Any]
    weights: list[StorageWeakRef]
    has_its_weights: Callable[[list[Any]], bool]  # of a call's arguments
    last_call: int = 0


@dataclass(frozen=True)
class Pool:
    """Where library calls allocate. None of that outlives one launch, so all graphs on a stream could share it."""

    handle: Any
    is_common: bool


# An allocator reserves megabytes for even the smallest pool. A large one is not shared, so that it goes with its graph.
_COMMON_POOL_BYTES = 16 << 20
_COMMON_POOLS: WeakValueDictionary[Hashable, Pool] = WeakValueDictionary()


@dataclass(frozen=True)
class SharedMemory:
    """What all of a lane's recordings run on, whatever their sizes."""

    stream: Any
    capacities: Mapping[Hashable, int]
    arena: torch.Tensor
    pool: Pool


class Lane:
    def __init__(self, kernels: Kernels, stream: Any) -> None:
        self.kernels, self.stream = kernels, stream
        self.bindings: dict[Any, Binding] = {}
        self.likely: dict[Any, Binding] = {}  # by the sizes and one weight's address, which are quicker to read
        self.lenders: dict[int, Lender] = {}
        self.shared: SharedMemory | None = None
        self.outgrown = 0  # bytes that older bindings still hold

    @property
    def nbytes(self) -> int:
        return sum(self.shared.capacities.values()) if self.shared else 0

    def make_room(self, needs: Mapping[Hashable, int], budget: int) -> bool:
        """Grows the memory if that is needed and allowed. Recordings hold addresses, so the old ones go with it."""
        had = self.shared.capacities if self.shared else {}
        if all(need <= had.get(key, -1) for key, need in needs.items()):
            return True
        exact = {key: max(had.get(key, 0), needs.get(key, 0)) for key in {**had, **needs}}
        roomy = {key: int(size * _GROWTH) if size > had.get(key, size) else size for key, size in exact.items()}
        capacities = next((option for option in (roomy, exact) if sum(option.values()) <= budget), None)
        if capacities is None:
            return False
        reserve = capacities["pool"] if had else 0
        self.outgrown += self.nbytes
        if self.outgrown > _OUTGROWN_BYTES:
            self.bindings, self.likely, self.outgrown = {}, {}, 0
        keeps_pool = self.shared and self.bindings and not self.shared.pool.is_common
        pool = self.shared.pool if self.shared and keeps_pool else self._pool(capacities["pool"], reserve)
        self.lenders, self.shared = {}, None
        with torch.inference_mode(False):
            arena = torch.empty(capacities["arena"], dtype=torch.uint8, device=self.kernels.device)
        self.shared = SharedMemory(self.stream, capacities, arena, pool)
        return True

    def _pool(self, nbytes: int, reserve: int) -> Pool:
        backend, device = self.kernels.backend, self.kernels.device
        if nbytes > _COMMON_POOL_BYTES:
            return Pool(backend.memory_pool(device, self.stream, reserve), False)
        key = id(backend), device, self.stream
        pool = _COMMON_POOLS[key] = _COMMON_POOLS.get(key) or Pool(backend.memory_pool(device, self.stream, 0), True)
        return pool

    def forget(self, key: Any) -> None:
        del self.bindings[key]
        self.likely.clear()

    def names(self, sizing: Sizing, static: Set[int], pace: Pace) -> dict[str, Any]:
        """The globals of a replaying routine. The memory must have room for these sizes."""
        script, memory = sizing.script, self.shared
        assert memory is not None
        names = dict(sizing.names)
        for root, offset in sizing.crossing.offsets.items():
            own = window(memory.arena, offset, sizing.nbytes(root))
            names[f"x{root}"] = sizing.sized(script.owned[root].layout).on(own)
        # Each instance of a layer may be holding a loan until its backward; two more cover gradient accumulation.
        keep = len({addresses for _, addresses in self.bindings}) + 3
        seats = []
        for number, layouts in enumerate(script.lending.layouts):
            if number not in self.lenders:
                self.lenders[number] = Lender(memory.capacities[number], layouts[0].dtype, script.device)
            self.lenders[number].keep = keep
            seats.append(Seat(number, self.lenders[number], [sizing.sized(layout) for layout in layouts]))
            names |= seats[-1].names()
        for i, sized in sizing.pieces.items():
            replay = names[f"piece{i}"] = Replay(sized, memory, static, sizing.crossing.nbytes, pace)
            for root in replay.loans:
                seats[script.lending.views[root][0]].replays.append(replay)
        return names
