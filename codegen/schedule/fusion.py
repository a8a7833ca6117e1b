"""Chooses which kernels to merge, greedily and in program order. Whether two can merge is for `merging` to say."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.program import ExpandedStep, conflicts
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import Kernel, Store, Tiled
from fxpasses.codegen.ir.values import Indirect
from fxpasses.codegen.schedule import merging
from fxpasses.codegen.schedule.axes import product_axes
from fxpasses.codegen.schedule.order import Order
from fxpasses.codegen.schedule.splitting import split_parts
from fxpasses.codegen.schedule.tiles import is_too_narrow_to_share
from fxpasses.executable.target import Target

log = logging.getLogger("fxpasses.fusion")

_PAIR_DISTANCE = 24  # pairing kernels that are further apart would keep too much alive
_PROLOGUE_LOADS, _PROLOGUE_NODES = 8, 128
_PROLOGUE_WEIGHTS = 1 << 22  # with one row a program; past this many, a prologue costs more than the launch it saves


def fuse(steps: Iterable[ExpandedStep], target: Target) -> list[ExpandedStep]:
    fusion = _Fusion(steps, target)
    # Loops write their results straight into a concatenation of them, which saves more than any other merge would.
    looped = {buffer for step in fusion.order.steps if isinstance(step, Tiled) for buffer in step.writes}
    fusion.split(kernel for kernel in fusion.kernels() if kernel.reads and kernel.reads <= looped)
    fusion.finish_loops()
    fusion.run()
    # Other concatenations come apart only now, so that a consumer that can take one whole has had its turn.
    fusion.split(fusion.kernels())
    fusion.run()
    fusion.finish_loops()
    for kernel in reversed(fusion.kernels()):
        fusion.prune(kernel)
    return fusion.order.steps


def _recomputing_pays(producer: Kernel, store: Store, consumers: list[Kernel], target: Target) -> bool:
    """The cost model for dropping a store and computing its value in each consumer instead."""
    if producer.dots:
        # Consumers that need different parts of a product can each compute their own.
        parts = [sum(load.buffer is store.buffer for load in consumer.loads) for consumer in consumers]
        if max(parts) > 1 and is_too_narrow_to_share(producer, target):
            return False
        needed = sum(hint(consumer.numel) * count for consumer, count in zip(consumers, parts, strict=True))
        return len(producer.stores) == 1 and needed <= hint(producer.numel)
    # A prologue runs again in every program, which only a matrix-vector product has the time for.
    if len(producer.loads) > _PROLOGUE_LOADS or len(producer.nodes) > _PROLOGUE_NODES:
        return False
    if find(Indirect, [store.value]):
        return False
    for consumer in consumers:
        if not consumer.dots or consumer.dots[0].tiling.template != "matvec" or consumer.dots[0].tiling.run > 1:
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
    def __init__(self, steps: Iterable[ExpandedStep], target: Target) -> None:
        self.order, self.target = Order(steps), target
        self.readers = self.order.readers
        self.refused: set[tuple[Any, ...]] = set()

    def kernels(self) -> list[Kernel]:
        return [step for step in self.order.steps if isinstance(step, Kernel)]

    def prune(self, kernel: Kernel) -> None:
        """Drops the stores that nobody reads."""
        live = tuple(s for s in kernel.stores if s.buffer.role != "scratch" or self.readers[s.buffer])
        if len(live) < len(kernel.stores):
            self.order.replace(kernel, [replace(kernel, stores=live)] if live else [])

    def split(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            if (parts := split_parts(kernel)) != [kernel]:
                self.order.replace(kernel, parts)

    def run(self) -> None:
        while self.sweep(self.dissolve, self.merge_down) or self.sweep(self.pair_up):
            pass

    def finish_loops(self) -> None:
        """A kernel that its template has tiled loses its dead stores, and takes in the kernels that only finish one."""
        for tiled in [step for step in self.order.steps if isinstance(step, Tiled)][::-1]:
            for store in tiled.kernel.stores:
                tiled = self.finish(tiled, store)
            if not tiled.kernel.stores:
                self.order.remove(tiled)

    def finish(self, tiled: Tiled, store: Store) -> Tiled:
        readers, others = self.readers[store.buffer], tuple(s for s in tiled.kernel.stores if s is not store)
        if store.buffer.role != "scratch" or store.accumulate:
            return tiled
        if not readers and not any(other.accumulate for other in others):  # those need the loop that it reads
            self.order.replace(tiled, [pruned := replace(tiled, kernel=replace(tiled.kernel, stores=others))])
            return pruned
        if len(readers) != 1 or not isinstance(consumer := readers[0], Kernel):
            return tiled
        merged = self.combine(lambda a, b: merging.epilogue(a, store, b), tiled, consumer)
        return merged or tiled

    def sweep(self, *moves: Any) -> bool:
        for kernel in reversed(self.kernels()):
            self.prune(kernel)
        place, changed = 0, False
        while place < len(self.order.steps):
            step = self.order.steps[place]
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
            consumers = [reader for reader in self.readers[buffer] if isinstance(reader, Kernel)]
            if buffer.role != "scratch" or not consumers or len(consumers) < len(self.readers[buffer]):
                continue
            is_new = self.first_try(buffer, producer, *consumers)
            if not is_new or not _recomputing_pays(producer, store, consumers, self.target):
                continue
            results = [merging.recompute(producer, store, consumer) for consumer in consumers]
            if len(merged := [result for result in results if isinstance(result, Kernel)]) == len(results):
                for consumer, result in zip(consumers, merged, strict=True):
                    self.order.replace(consumer, [result])
                self.prune(producer)
                return True
            log.debug("%s stays stored: %s", buffer.name, next(r for r in results if isinstance(r, str)))
        return False

    def merge_down(self, producer: Kernel) -> bool:
        readers = {step for buffer in merging.definitions(producer) for step in self.readers[buffer]}
        consumers = sorted((step for step in readers if isinstance(step, Kernel)), key=self.order.rank)
        return any(self.combine(merging.merge, producer, consumer) for consumer in consumers)

    def pair_up(self, first: Kernel) -> bool:
        for second in self.order.following(first, _PAIR_DISTANCE):
            if isinstance(second, Kernel) and first.reads & second.reads and not conflicts(first, second):
                if self.combine(merging.pair, first, second):
                    return True
        return False

    def combine(self, how: Any, first: Kernel | Tiled, second: Kernel) -> Any:
        """The step that has taken the place of both, if there is one."""
        if not self.first_try(how, first, second) or (delayed := self.order.delayed_by_merging(first, second)) is None:
            return None
        merged = how(first, second)
        if isinstance(merged, str):
            log.debug("%s and %s stay apart: %s", first.ops, second.ops, merged)
            return None
        for step in (first, *delayed):
            self.order.remove(step)
        self.order.replace(second, [merged, *delayed])
        if isinstance(merged, Kernel):
            self.prune(merged)
        return merged
