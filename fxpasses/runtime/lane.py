"""The memory and the recordings of one compiled graph on one stream. One call at a time uses a lane."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.runtime.compat import StorageWeakRef
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.loans import Borrow, Lender, Request
from fxpasses.runtime.replay import Replay
from fxpasses.runtime.script import Piece, Show
from fxpasses.runtime.sizing import Routine, Sizing
from fxpasses.runtime.tensors import Layout

_GROWTH = 1.5  # so that sizes which keep rising make us record everything again only a few times
_OUTGROWN_BYTES = 1 << 20  # this much outgrown memory is cheaper to keep than its recordings are to make again


@dataclass
class Binding:
    """The routine for one set of sizes and of weights' addresses."""

    routine: Routine
    weights: list[StorageWeakRef]
    last_call: int = 0


@dataclass(frozen=True)
class SharedMemory:
    """What all of a lane's recordings run on, whatever their sizes."""

    stream: Any
    capacities: Mapping[Hashable, int]
    arena: torch.Tensor
    pool: Any


class Lane:
    def __init__(self, kernels: Kernels, stream: Any) -> None:
        self.kernels, self.stream = kernels, stream
        self.bindings: dict[Any, Binding] = {}
        self.lenders: dict[Hashable, Lender] = {}
        self.shared: SharedMemory | None = None
        self.outgrown = 0  # bytes that older bindings still hold

    @property
    def memory(self) -> SharedMemory:
        assert self.shared is not None
        return self.shared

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
            self.bindings, self.outgrown = {}, 0
        pool = self.shared.pool if self.shared and self.bindings else None
        self.lenders, self.shared = {}, None
        backend, device = self.kernels.backend, self.kernels.device
        with torch.inference_mode(False):
            arena = torch.empty(capacities["arena"], dtype=torch.uint8, device=device)
        self.shared = SharedMemory(
            self.stream, capacities, arena, pool or backend.memory_pool(device, self.stream, reserve)
        )
        return True

    def bind(self, key: tuple[Any, Any], sizing: Sizing, static: Set[int], weights: list[StorageWeakRef]) -> Binding:
        binding = self.bindings[key] = Binding(self._routine(sizing, static), weights)
        # Each instance of a layer may be holding a loan until its backward; two more cover gradient accumulation.
        instances = len({addresses for _, addresses in self.bindings})
        for lender in self.lenders.values():
            lender.keep = instances + 2
        return binding

    def _routine(self, sizing: Sizing, static: Set[int]) -> Routine:
        """Decides everything that a replayed call will do. `static` roots have their addresses in the binding's key."""
        script, plan = sizing.script, sizing.plan
        routine = Routine(sizing.frame.copy(), [], [])
        for root, offset in plan.crossing.offsets.items():
            routine.frame[root] = sizing.layouts[root].on(self.memory.arena, offset)
        lent = {root for root, owned in script.owned.items() if owned.home == "lent"}
        tensors = {root: [(root, sizing.layouts[root])] for root in plan.lenders}
        for stage in script.stages:
            if isinstance(stage, Show) and stage.root in lent:
                tensors[stage.root].append((stage.slot, stage.layout.at(sizing.symbols)))
        fixed = {*static, *script.constants, *plan.crossing.offsets}

        for stage, dead in zip(script.stages, script.dead, strict=True):
            dead = tuple(slot for slot in dead if slot not in plan.crossing.offsets)
            if isinstance(stage, Piece):
                for home in ("lent", "kept"):
                    if roots := [root for root in stage.made if script.owned[root].home == home]:
                        requests = [Request(self._lender(plan.lenders[r], tensors[r]), tensors[r]) for r in roots]
                        routine.add(Borrow(requests, detach=home == "kept"), stage.partition)
                if fresh := [root for root in stage.made if script.owned[root].home == "fresh"]:
                    routine.add(sizing.allocation(fresh), stage.partition)
                if stage.program.steps:
                    routine.add(Replay(sizing.pieces[stage], self, fixed, plan.crossing.nbytes), stage.partition, dead)
                    continue
            elif not (isinstance(stage, Show) and stage.root in lent):
                routine.add(sizing.steps[stage], stage.partition, dead)
                continue
            if dead and routine.steps:  # the stage itself has nothing left to do
                routine.steps[-1] = routine.steps[-1][0], routine.steps[-1][1] + dead
        return routine

    def _lender(self, key: Hashable, tensors: list[tuple[int, Layout]]) -> Lender:
        if key not in self.lenders:
            self.lenders[key] = Lender(self.memory.capacities[key], tensors[0][1].dtype, self.kernels.device)
        return self.lenders[key]
