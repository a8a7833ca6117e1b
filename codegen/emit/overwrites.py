"""Finds where a launch may write one buffer over another that it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.node import walk
from fxpasses.codegen.ir.steps import Kernel, Store, Tiled
from fxpasses.codegen.ir.values import Fold, Load, Scan


def overwrites(group: Sequence[Tiled]) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of what is read and what is written."""
    touched = Counter(load.buffer.storage for tiled in group for load in tiled.kernel.loads)
    touched.update(store.buffer.storage for tiled in group for store in tiled.kernel.stores)
    for tiled in group:
        kernel = tiled.kernel
        for store in kernel.stores if not (tiled.lane or kernel.dots or kernel.shares) else ():
            if store.buffer.role == "scratch" and not (store.buffer.rewritten or store.buffer.in_parts):
                loads = (load for load in _only_for(store, kernel) if touched[load.buffer.storage] == 1)
                yield from ((load.buffer, store.buffer) for load in loads if touched[store.buffer] == 1)


def _only_for(store: Store, kernel: Kernel) -> list[Load]:
    """The loads of the element that it stores, if nothing else uses them. Then the two need no barrier."""
    size = store.value.dtype.itemsize
    alike = [load for load in kernel.loads if load.index is store.index and load.dtype.itemsize == size]
    if not alike:
        return []
    others = [root for other in kernel.stores if other is not store for root in other.roots]
    others += [node for node in kernel.nodes if isinstance(node, Fold | Scan)]
    shared = set(walk(others))
    return [load for load in alike if load not in shared and load.buffer.alias_of is None]
