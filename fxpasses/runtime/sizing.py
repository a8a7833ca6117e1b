"""A script at known sizes: each stage as a function of the frame, and the memory that replaying it takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fxpasses.codegen.ir.program import leaves, map_leaves
from fxpasses.codegen.ir.sizes import evaluate
from fxpasses.counters import COUNTERS
from fxpasses.runtime import compat
from fxpasses.runtime.arena import Life, Packing, pack
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.script import Op, Piece, Receive, Script, Show, Slot, Stage
from fxpasses.runtime.tensors import Layout, Symbols, conform, holders
from fxpasses.runtime.vetting import Vetting
from fxpasses.runtime.work import Memory, Work

Frame = list[Any]
Step = Callable[[Frame], None]


@dataclass(frozen=True)
class Routine:
    """All that a call does: copy the frame, put the arguments in, and run the steps."""

    frame: Frame
    steps: list[tuple[Step, tuple[int, ...]]]  # each with the slots to clear after it
    names: list[str]  # of each step's partition

    def add(self, step: Step, partition: str, dead: tuple[int, ...] = ()) -> None:
        self.steps.append((step, dead))
        self.names.append(partition)


class SizedPiece:
    def __init__(self, script: Script, piece: Piece, work: Work, vetting: Vetting | None) -> None:
        self.script, self.piece, self.work, self.vetting = script, piece, work, vetting
        self.places = {buffer: (root, evaluate(start, work.symbols)) for buffer, (root, start) in piece.places.items()}

    def memory(self, frame: Frame) -> Memory:
        return {buffer: (frame[root], start) for buffer, (root, start) in self.places.items()}

    def run(self, frame: Frame) -> None:
        COUNTERS.uncaptured_runs += 1
        self.work.run(self.memory(frame), self.vetting and self.vetting.invoke)


@dataclass(frozen=True)
class MemoryPlan:
    crossing: Packing  # the arena begins with the roots that pass between partitions; scratch follows
    lenders: dict[int, Hashable]  # for each root that is a loan
    needs: dict[Hashable, int]  # bytes for "arena", "pool" and each lender


class Sizing:
    def __init__(self, script: Script, symbols: Symbols, kernels: Kernels, vetting: Vetting | None) -> None:
        self.script, self.symbols, self.backend = script, symbols, kernels.backend
        self.frame: Frame = [None] * script.frame_size
        for slot, value in script.constants.items():
            self.frame[slot] = value
        for slot, size in script.sizes.items():
            self.frame[slot] = evaluate(size, symbols)
        programs = {id(piece.program): piece.program for piece in script.pieces}
        works = {key: Work(program, symbols, kernels) for key, program in programs.items()}
        self.pieces = {piece: SizedPiece(script, piece, works[id(piece.program)], vetting) for piece in script.pieces}
        self.layouts = {root: owned.layout.at(symbols) for root, owned in script.owned.items()}
        self.steps = {stage: self._step(stage) for stage in script.stages if not isinstance(stage, Piece)}

    def uncaptured(self, run: Callable[[SizedPiece], Step] = lambda sized: sized.run) -> Routine:
        routine = Routine(self.frame, [], [])
        for stage, dead in zip(self.script.stages, self.script.dead, strict=True):
            if isinstance(stage, Piece):
                routine.add(self.allocation(stage.made), stage.partition)
            routine.add(
                run(self.pieces[stage]) if isinstance(stage, Piece) else self.steps[stage], stage.partition, dead
            )
        return routine

    def allocation(self, roots: list[int]) -> Step:
        allocate = compat.allocator(self.script.device)
        layouts = [
            (root, self.layouts[root].sizes, self.layouts[root].strides, self.layouts[root].dtype) for root in roots
        ]

        def step(frame: Frame) -> None:
            for root, sizes, strides, dtype in layouts:
                frame[root] = allocate(sizes, strides, dtype)

        return step

    def _step(self, stage: Stage) -> Step:
        if isinstance(stage, Op):
            return self._op(stage)
        if isinstance(stage, Receive):
            return (
                _own(stage.slot)
                if stage.layout is None
                else _check(stage, stage.layout.at(self.symbols), self.script.device)
            )
        assert isinstance(stage, Show)
        slot, root, layout = stage.slot, stage.root, stage.layout.at(self.symbols)

        def show(frame: Frame) -> None:
            frame[slot] = layout.on(frame[root])

        return show

    def _op(self, op: Op) -> Step:
        function = self.backend.adapt(op.target) or compat.unwrapped(op.target)
        result, kwargs = op.result, op.kwargs
        nested = [argument for argument in op.args if not isinstance(argument, Slot)]
        if not op.args or any(isinstance(leaf, Slot) for leaf in leaves((nested, kwargs))):

            def general(frame: Frame) -> None:
                args, keywords = map_leaves(lambda leaf: _fetch(leaf, frame), (op.args, kwargs))
                frame[result] = function(*args, **keywords)

            return general

        # With its constants in the frame too, one C call gathers all of the arguments.
        slots = []
        for argument in op.args:
            slots.append(argument.index if isinstance(argument, Slot) else len(self.frame))
            self.frame += [] if isinstance(argument, Slot) else [argument]
        gather = itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))

        def flat(frame: Frame) -> None:
            frame[result] = function(*gather(frame), **kwargs)

        return flat

    @cached_property
    def plan(self) -> MemoryPlan:
        script = self.script
        roots = {stage.slot: stage.root for stage in script.stages if isinstance(stage, Show)}
        times: dict[int, list[int]] = {}
        for time, stage in enumerate(script.stages):
            for slot in stage.slots:
                times.setdefault(roots.get(slot, slot), []).append(time)
        lives = {
            root: Life(root, evaluate(owned.nbytes, self.symbols), times[root][0], times[root][-1])
            for root, owned in script.owned.items()
        }
        crossing = pack(life for root, life in lives.items() if script.owned[root].home == "arena")
        works = [sized.work for sized in self.pieces.values()]
        needs: dict[Hashable, int] = {
            "arena": crossing.nbytes + max(work.scratch.nbytes for work in works),
            "pool": max(work.library_bytes for work in works),
        }
        lenders: dict[int, Hashable] = {}
        busy_until: dict[Hashable, int] = {}
        for root, life in lives.items():
            if script.owned[root].home == "kept":
                lenders[root] = "kept", root
            elif script.owned[root].home == "lent":
                free = [key for key, last in busy_until.items() if last < life.first and needs[key] >= life.nbytes]
                lenders[root] = min(free, key=needs.__getitem__, default=("lent", len(busy_until)))
                busy_until[lenders[root]] = life.last
            if root in lenders:
                needs.setdefault(lenders[root], life.nbytes)
        return MemoryPlan(crossing, lenders, needs)


def _fetch(leaf: Any, frame: Frame) -> Any:
    return frame[leaf.index] if isinstance(leaf, Slot) else leaf


def _check(stage: Receive, layout: Layout, device: torch.device) -> Step:
    slot, origin, (dtype, sizes, strides, *_) = stage.slot, stage.origin, layout

    def step(frame: Frame) -> None:
        x = frame[slot]
        if not (
            type(x) is Tensor and x.dtype is dtype and x.stride() == strides and x.shape == sizes and x.device == device
        ):
            frame[slot] = conform(x, layout, device, origin)

    return step


def _own(slot: int) -> Step:
    """Copies a cut op's result if the op still holds it."""
    probe = [torch.empty(1, device="cpu")]
    alone = holders(probe[0])

    def step(frame: Frame) -> None:
        if holders(frame[slot]) > alone:
            frame[slot] = frame[slot].clone()

    return step
