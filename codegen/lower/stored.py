"""Reads a lowered program's stored tensors as the formulas that they were stored from."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import dense_order, solve
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.program import LoweredStep, readers_and_writers
from fxpasses.codegen.ir.steps import Kernel
from fxpasses.codegen.ir.values import TRUE, Load, Substitution, Value, masked, where


class Definitions:
    def __init__(self, steps: Sequence[LoweredStep]) -> None:
        self.steps = steps
        self.readers, self.writers = readers_and_writers(steps)

    def writer(self, buffer: Buffer, now: int) -> LoweredStep | None:
        """The one step that gives a buffer its contents, if all that it read is the same when step `now` runs."""
        if buffer.rewritten or buffer.role == "input" or len(self.writers[buffer]) != 1:
            return None
        (then,) = self.writers[buffer]
        step = self.steps[then]
        return None if any(then < i < now for read in step.reads for i in self.writers[read]) else step

    def kernel(self, load: Node, now: int) -> Kernel | None:
        """The kernel whose one store defines all that a load can read."""
        step = self.writer(load.buffer, now) if isinstance(load, Load) else None
        if not isinstance(step, Kernel) or not isinstance(load, Load) or len(step.stores) != 1:
            return None
        (store,) = step.stores
        is_plain = store.mask is TRUE and store.value.dtype == load.dtype and dense_order(store.index) is not None
        return step if is_plain else None

    def inlined(self, value: Value, now: int, wanted: Callable[[Kernel], bool]) -> Value:
        """The value with the formulas of the `wanted` kernels in the place of loads, through as many as there are."""

        def inline(node: Node) -> Node:
            kernel = self.kernel(node, now)
            return rewrite(element(kernel, node)) if kernel and isinstance(node, Load) and wanted(kernel) else node

        rewrite = Rewriter(inline)
        return rewrite(value)


def element(kernel: Kernel, load: Load) -> Value:
    (store,) = kernel.stores
    return where(load.mask, masked(Substitution(solve(store.index, load.index))(store.value), load.mask), 0)
