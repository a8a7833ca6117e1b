"""Lays out each tensor that only kernels see as most of them would have it, whatever strides eager gives it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fxpasses.codegen.ir.index import Axis, Index, dense_order, flat_index, solve
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.program import ExpandedStep, readers_and_writers
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import Kernel, Store, loop_nest
from fxpasses.codegen.ir.values import Load, Substitution
from fxpasses.codegen.schedule.axes import tidy, unit_axes

_SHORTEST_RUN = 16


def choose_layouts(steps: Iterable[ExpandedStep]) -> list[ExpandedStep]:
    """In program order, so that one choice carries on down a chain, such as a residual stream that began transposed."""
    steps = [tidy(step) if isinstance(step, Kernel) else step for step in steps]
    readers, _ = readers_and_writers(steps)

    def is_free(store: Store) -> bool:
        buffer = store.buffer
        is_plain = buffer.role == "scratch" and not (buffer.rewritten or buffer.in_parts)
        return is_plain and all(isinstance(step := steps[i], Kernel) and not step.dots for i in readers[buffer])

    for i, step in enumerate(steps):
        if not isinstance(step, Kernel) or step.row or step.dots or len(step.stores) > 1:
            continue
        (store,), votes = step.stores, Counter(unit_axes(step, step.loads))
        order = dense_order(store.index)
        if not order or not votes.keys() - {order[-1]} or not is_free(store):
            continue
        kernels = [reader for j in readers[store.buffer] if isinstance(reader := steps[j], Kernel)]
        for reader in kernels:
            fixed = [each for each in reader.stores if not is_free(each)]
            wanted = [reader.row] * 2 if reader.row else unit_axes(reader, fixed)
            votes.update(axis for axis in _stored_axes(store, reader, wanted) if axis in votes or axis is order[-1])
        best = max([order[-1], *votes], key=lambda axis: votes[axis] * (hint(axis.extent) >= _SHORTEST_RUN))
        if best is not order[-1]:
            moved = replace(store, index=flat_index([*(axis for axis in order if axis is not best), best]))
            steps[i] = tidy(loop_nest(moved, step.axes, step.ops))
            for j, reader in zip(readers[store.buffer], kernels, strict=True):
                steps[j] = tidy(reader.map(_following(store, moved)))
    return steps


def _stored_axes(store: Store, reader: Kernel, wanted: Sequence[Axis]) -> Iterator[Axis]:
    """For each of these axes of the reader, the store's axis that it steps along."""
    for load in (load for load in reader.loads if load.buffer is store.buffer):
        place = solve(store.index, load.index)
        yield from (axis for theirs in wanted for axis, index in place.items() if index.stride(theirs) == 1)


def _following(old: Store, new: Store) -> Rewriter:
    def moved(node: Node) -> Node:
        if not isinstance(node, Load) or node.buffer is not old.buffer:
            return node
        index: Index = Substitution(solve(old.index, node.index))(new.index)
        return Load(node.buffer, node.dtype, index, node.mask)

    return Rewriter(moved)
