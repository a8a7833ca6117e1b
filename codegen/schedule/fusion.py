"""Chooses which kernels to merge, greedily and in program order. Whether two can merge is for `merging` to say."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.program import Buffer, Kernel, Store, conflicts
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.values import Indirect
from fxpasses.codegen.schedule import merging
from fxpasses.codegen.schedule.axes import product_axes
from fxpasses.codegen.schedule.splitting import split_parts

log = logging.getLogger("fxpasses.fusion")

_PAIR_DISTANCE = 24  # pairing kernels that are further apart would keep too much alive
_PROLOGUE_LOADS, _PROLOGUE_NODES = 8, 128
_PROLOGUE_WEIGHTS = 1 << 22  # with one row a program; past this many, a prologue costs more than the launch it saves


def fuse(steps: Iterable[Any]) -> list[Any]:
    fusion = _Fusion(list(steps))
    fusion.run()
    # Concatenations come apart only now, so that a consumer that can take one whole has had its turn.
    for kernel in fusion.kernels():
        parts = split_parts(kernel)
        if parts != [kernel]:
            fusion.put(kernel, parts)
    fusion.run()
    return fusion.steps


def _recomputing_pays(producer: Kernel, store: Store, consumers: list[Kernel]) -> bool:
    """The cost model for dropping a store and computing its value in each consumer instead."""
    if producer.dots:
        # Consumers that need different parts of a product can each compute their own.
        needed = sum(hint(c.numel) * sum(load.buffer is store.buffer for load in c.loads) for c in consumers)
        return len(producer.stores) == 1 and needed <= hint(producer.numel)
    # A prologue runs again in every program, which only a matrix-vector product has the time for.
    if len(producer.loads) > _PROLOGUE_LOADS or len(producer.nodes) > _PROLOGUE_NODES:
        return False
    if find(Indirect, [store.value]):
        return False
    for consumer in consumers:
        if not consumer.dots or consumer.dots[0].tiling.template != "matvec":
            return False
        length, columns = hint(consumer.dots[0].axis.extent), set(product_axes(consumer)[2])
        # The fewer rows of weights a program has, the less there is to hide the prologue behind.
        rows = consumer.dots[0].tiling.block_n
        if length * hint(consumer.numel) > _PROLOGUE_WEIGHTS * rows * rows:
            return False
        if any(load.buffer is store.buffer and load.axes & columns for load in consumer.loads):
            return False
    return True


class _Fusion:
    """The steps, always in an order in which they could run."""

    def __init__(self, steps: list[Any]) -> None:
        self.steps = steps
        self.readers: dict[Buffer, dict[Any, None]] = defaultdict(dict)
        self.refused: set[tuple[Any, ...]] = set()
        for step in steps:
            self.enter(step)

    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    def enter(self, step: Any) -> None:
        for buffer in step.reads:
            self.readers[buffer][step] = None

    def leave(self, step: Any) -> None:
        for buffer in step.reads:
            del self.readers[buffer][step]

    def put(self, old: Kernel, new: list[Kernel]) -> None:
        place = self.steps.index(old)
        self.steps[place : place + 1] = new
        self.leave(old)
        for kernel in new:
            self.enter(kernel)

    def prune(self, kernel: Kernel) -> None:
        """Drops the stores that nobody reads."""
        live = tuple(s for s in kernel.stores if s.buffer.role != "scratch" or self.readers[s.buffer])
        if len(live) < len(kernel.stores):
            self.put(kernel, [replace(kernel, stores=live)] if live else [])

    def run(self) -> None:
        while self.sweep(self.dissolve, self.merge_down) or self.sweep(self.pair_up):
            pass

    def sweep(self, *moves: Any) -> bool:
        for kernel in reversed(self.kernels()):
            self.prune(kernel)
        place, changed = 0, False
        while place < len(self.steps):
            step = self.steps[place]
            if isinstance(step, Kernel) and any(move(step) for move in moves):
                changed = True
            else:
                place += 1
        return changed

    def first_try(self, *attempt: Any) -> bool:
        fresh = attempt not in self.refused
        self.refused.add(attempt)
        return fresh

    def dissolve(self, producer: Kernel) -> bool:
        for buffer, store in merging.definitions(producer).items():
            consumers = list(self.readers[buffer])
            if buffer.role != "scratch" or not consumers or not all(isinstance(c, Kernel) for c in consumers):
                continue
            if not self.first_try(buffer, producer, *consumers) or not _recomputing_pays(producer, store, consumers):
                continue
            results = [merging.recompute(producer, store, consumer) for consumer in consumers]
            if all(isinstance(result, Kernel) for result in results):
                for consumer, result in zip(consumers, results, strict=True):
                    self.put(consumer, [result])  # type: ignore[list-item]
                self.prune(producer)
                return True
            log.debug("%s stays stored: %s", buffer.name, next(r for r in results if isinstance(r, str)))
        return False

    def merge_down(self, producer: Kernel) -> bool:
        readers = {step for buffer in merging.definitions(producer) for step in self.readers[buffer]}
        consumers = sorted((step for step in readers if isinstance(step, Kernel)), key=self.steps.index)
        return any(self.combine(merging.merge, producer, consumer) for consumer in consumers)

    def pair_up(self, first: Kernel) -> bool:
        place = self.steps.index(first) + 1
        for second in self.steps[place : place + _PAIR_DISTANCE]:
            if isinstance(second, Kernel) and first.reads & second.reads and not conflicts(first, second):
                if self.combine(merging.pair, first, second):
                    return True
        return False

    def combine(self, how: Any, first: Kernel, second: Kernel) -> bool:
        if not self.first_try(how, first, second):
            return False
        start, end = self.steps.index(first), self.steps.index(second)
        free: list[Any] = []  # the steps between the two, by whether they need the first
        waiting: list[Any] = []
        for step in self.steps[start + 1 : end]:
            needs = conflicts(first, step) or any(conflicts(other, step) for other in waiting)
            if needs and conflicts(step, second):
                return False  # it would have to run both after and before the merged kernel
            (waiting if needs else free).append(step)
        merged = how(first, second)
        if isinstance(merged, str):
            log.debug("%s and %s stay apart: %s", first.ops, second.ops, merged)
            return False
        self.steps[start : end + 1] = [*free, merged, *waiting]
        self.leave(first)
        self.leave(second)
        self.enter(merged)
        self.prune(merged)
        return True
