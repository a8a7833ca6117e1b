"""Puts two kernels into one. Each function returns the new kernel, or the reason why there is none.

A consumer takes in a producer by replacing its loads with the values that the producer would have stored there.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import (
    Axis,
    Index,
    dense_order,
    dense_strides,
    digits_of,
    flat_index,
    solve,
    weighted_sum,
)
from fxpasses.codegen.ir.node import Rewriter, find, walk
from fxpasses.codegen.ir.sizes import hint, power_of_two, product
from fxpasses.codegen.ir.steps import Kernel, Origin, Store, Tiled, distinct_origins
from fxpasses.codegen.ir.values import TRUE, Dot, Indirect, Load, Reduce, Scalar, Substitution, masked
from fxpasses.codegen.schedule.axes import product_axes, split_axis, tidy

Refusal = str
Places = dict[Load, dict[Axis, Index]]

MAX_NODES, _MAX_DEPTH, _MAX_STORES, _MAX_DOTS = 900, 140, 16, 2
_MAX_SUMS, _MAX_SUMMED_BYTES = 3, 1 << 16  # of the running sums of columns, which stay in registers


def definitions(kernel: Kernel) -> dict[Buffer, Store]:
    """The stores that by themselves give a buffer all of its contents."""
    return {
        store.buffer: store
        for store in kernel.stores
        if not (store.buffer.rewritten or store.buffer.in_parts) and dense_order(store.index) is not None
    }


def _locate(stores: Mapping[Buffer, Store], consumer: Kernel) -> tuple[Kernel, Places] | Refusal:
    """For each load from the stores, the producer's axes in terms of the consumer's, which are split to suit."""
    while True:
        loads = [load for load in consumer.loads if load.buffer in stores]
        if any(load.mask is not TRUE or find(Indirect, [load.index]) for load in loads):
            return "the consumer picks elements by a mask or by loaded indices"
        places = {load: solve(stores[load.buffer].index, load.index) for load in loads}
        split = split_axis(consumer, walk(index for place in places.values() for index in place.values()))
        if split is None:
            return consumer, places
        consumer = split


def _inlined(stores: Mapping[Buffer, Store], consumer: Kernel, places: Places) -> Kernel:
    values = {load: Substitution(place)(stores[load.buffer].value) for load, place in places.items()}
    return consumer.map(Rewriter(known=values))


def _ops(*kernels: Kernel) -> tuple[Origin, ...]:
    return distinct_origins(op for kernel in kernels for op in kernel.ops)


def merge(producer: Kernel, consumer: Kernel) -> Kernel | Refusal:
    """One kernel that makes the stores of both, and computes nothing twice."""
    stores = definitions(producer)
    if any(buffer not in stores for buffer in producer.writes & consumer.reads):
        return "the consumer reads what the producer writes in place or in parts"
    if (producer.dots and consumer.row) or (producer.row and consumer.dots):
        return "a product and a reduction need different tiles"
    if producer.row and consumer.row and producer.row is not consumer.row:
        return "the two reduce rows of different lengths"
    located = _locate(stores, consumer)
    if isinstance(located, str):
        return located
    consumer, places = located
    outer = {tuple(place[axis] for axis in producer.axes) for place in places.values()}
    if len(outer) != 1:
        return "the consumer reads the producer at several places"
    (at,) = outer
    covered = dense_order(weighted_sum(at, dense_strides([axis.extent for axis in producer.axes])))
    if covered is None or product(axis.extent for axis in covered) != producer.numel:
        return "the consumer does not read each of the producer's elements once"
    if any(axis not in consumer.axes and (producer.row or axis is not consumer.row) for axis in covered):
        return "the consumer reduces over the producer's results"
    repeats = [axis for axis in consumer.axes if axis not in covered]
    if repeats and (consumer.row or not producer.row or product(a.extent for a in repeats) != producer.row.extent):
        return "the producer's work would be repeated"

    moved = producer.map(Substitution(dict(zip(producer.axes, at, strict=True))))
    consumer = _inlined(stores, consumer, places)
    if repeats and producer.row:
        consumer = consumer.map(
            Substitution(digits_of(producer.row, repeats)), [a for a in consumer.axes if a in covered]
        )
    return _checked(Kernel(consumer.axes, moved.stores + consumer.stores, _ops(producer, consumer)), producer, consumer)


def recompute(producer: Kernel, store: Store, consumer: Kernel) -> Kernel | Refusal:
    """The consumer, computing for itself the elements of one store that it needs."""
    if any(buffer.rewritten for load in producer.loads for buffer in (load.buffer, load.buffer.storage)):
        return "what the producer reads may change before the consumer runs"
    if consumer.row:
        return "the consumer is a reduction"
    located = _locate({store.buffer: store}, consumer)
    if isinstance(located, str):
        return located
    consumer, places = located
    # Inside a product's operand, a load varies along an axis that is not the kernel's.
    bound = (
        [place[axis] for place in places.values() for axis in producer.axes] if producer.row or producer.dots else []
    )
    if any(not index.axes <= set(consumer.axes) for index in bound):
        return "the consumer reduces over the producer's results"
    if producer.row and (not consumer.dots or any(load.axes <= set(consumer.axes) for load in places)):
        return "a reduction can be repeated only inside a product's operand"
    return _checked(replace(_inlined({store.buffer: store}, consumer, places), ops=_ops(producer, consumer)), producer)


def pair(first: Kernel, second: Kernel) -> Kernel | Refusal:
    """Two independent kernels as one, which loads once what both load."""
    if first.numel != second.numel or first.row is not second.row or first.dots or second.dots:
        return "the two have different loops"
    if len(first.axes) == 1 < len(second.axes):
        first = first.map(Substitution({first.axes[0]: flat_index(second.axes)}), second.axes)
    elif len(second.axes) == 1 < len(first.axes):
        second = second.map(Substitution({second.axes[0]: flat_index(first.axes)}), first.axes)
    if first.axes != second.axes:
        return "the two have different loops"
    if not any(len(load.axes) == len(first.axes) + bool(first.row) for load in set(first.loads) & set(second.loads)):
        return "the two load nothing large in common"
    return _checked(Kernel(first.axes, first.stores + second.stores, _ops(first, second)), first, second)


def epilogue(tiled: Tiled, store: Store, consumer: Kernel) -> Tiled | Refusal:
    """The tiled kernel, making the consumer's stores in the place of one of its own, which nothing else reads."""
    loads = [load for load in consumer.loads if load.buffer is store.buffer]
    if consumer.row or consumer.dots or any(each.accumulate for each in consumer.stores) or store.buffer.rewritten:
        return "the consumer is not pointwise"
    load, *others = loads
    is_whole = dense_order(load.index) is not None and load.index.axes == set(consumer.axes)
    if others or not is_whole or load.mask is not TRUE or consumer.numel != store.buffer.numel:
        return "the consumer does not read each of the producer's elements once"
    if load.dtype != store.value.dtype or not consumer.writes.isdisjoint(consumer.reads | tiled.reads):
        return "one program would read an element that another writes"
    if consumer.reads & tiled.writes != {store.buffer}:
        return "the consumer needs another of the producer's results"
    if not all(buffer.in_parts for buffer in consumer.writes & tiled.writes):
        return "both write one storage"
    mark, move = Scalar("result", load.dtype), Substitution(solve(load.index, store.index))
    hide, fill = Rewriter(known={load: mark}), Rewriter(known={mark: store.value})
    stores = [each.map(lambda node: fill(masked(move(hide(node)), store.mask))) for each in consumer.stores]
    kept = [each for each in tiled.kernel.stores if each is not store]
    stores = [*kept, *(replace(each, mask=each.mask & store.mask) for each in stores)]
    return replace(tiled, kernel=Kernel(tiled.kernel.axes, tuple(stores), _ops(tiled.kernel, consumer)))


def _checked(kernel: Kernel, *sources: Kernel) -> Kernel | Refusal:
    if len(kernel.nodes) > MAX_NODES or len(kernel.stores) > _MAX_STORES:
        return "the kernel would be too large"
    if max(store.value.depth for store in kernel.stores) > _MAX_DEPTH:
        return "the kernel would be too deep"
    if len(sources) == 2 and not all(buffer.in_parts for buffer in sources[0].writes & sources[1].writes):
        return "both write one storage"
    if kernel.row and any(store.accumulate for store in kernel.stores):
        return "an atomic addition cannot follow a reduction"
    sums = [hint(store.buffer.nbytes) // store.shares for store in kernel.stores if store.shares]
    if len(sums) > _MAX_SUMS or sum(map(power_of_two, sums)) > _MAX_SUMMED_BYTES:
        return "the sums of columns would not fit in registers"
    for store in kernel.stores:
        for load in kernel.loads if store.buffer.storage in kernel.reads else ():
            if load.buffer.storage is store.buffer.storage and not _is_private(kernel, store, load):
                return "one program would read an element that another writes"
    kernel = tidy(kernel)
    return _product_fault(kernel, sources) or kernel


def _is_private(kernel: Kernel, store: Store, load: Load) -> bool:
    """Whether an element that is read and then written belongs to one iteration alone."""
    same = load.buffer is store.buffer and load.index is store.index and load.dtype == store.value.dtype
    plain = all(isinstance(atom, Axis) for atom, _ in store.index.terms) and store.index.axes >= set(kernel.axes)
    looped = kernel.row not in store.index.axes and any(kernel.row in other.index.axes for other in kernel.stores)
    return same and plain and not looped


def _product_fault(kernel: Kernel, sources: tuple[Kernel, ...]) -> Refusal | None:
    dots = kernel.dots
    if not dots:
        return None
    if len(dots) > _MAX_DOTS or len({(dot.axis, dot.tiling, dot.left.dtype) for dot in dots}) > 1:
        return "the products differ in length or in template, or are too many"
    if find(Dot, (operand for dot in dots for operand in dot.children)):
        return "one product is an operand of the other"
    if len({node.axis for node in kernel.nodes if isinstance(node, Reduce)}) > 1:
        return "the operands reduce rows of different lengths"
    batch = [hint(product(axis.extent for axis in product_axes(k)[0])) for k in (kernel, *sources) if k.dots]
    if len(batch) > 1 and batch[0] > max(batch[1:]):
        return "rows and columns of the product would mix"
    return None
