"""Whether a tensor that is written shares memory with another."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor

from fxpasses.compat.tensor_internals import overlapping, storage_address

Check = Callable[[Sequence[Any]], bool]

_REMEMBERED = 64  # sets of addresses that were found apart: an allocator hands out the same few again and again


def apartness(
    fakes: Mapping[int, Tensor], written: Set[int], numbers: Sequence[int] = (), merged: Sequence[set[int]] = ()
) -> Check | None:
    """Checks that no written input meets another, and is None if none can.

    Addresses decide, since two storages can wrap the same memory.
    """
    if not written or len(fakes) < 2:
        return None
    pick, address = operator.itemgetter(*fakes), Tensor.data_ptr
    extents = {i: _span_of(x) for i, x in fakes.items() if all(type(n) is int for n in (*x.shape, *x.stride()))}
    known: set[tuple[int, ...]] = set()

    def collide(run: list[int], args: Sequence[Any]) -> bool:
        if written.isdisjoint(run) or any(group.issuperset(run) for group in merged):
            return False
        tensors = [args[i] for i in run]
        if len({(storage_address(x), x.dtype) for x in tensors}) > 1:
            return True
        return any(run[k] in written for k in overlapping(tensors))  # slices of a cache may interleave

    def are_apart(args: Sequence[Any]) -> bool:
        places = (*map(address, pick(args)), *map(args.__getitem__, numbers))
        if places in known:
            return True
        # An input with no address is empty, or has no memory at all.
        spans = [(start, start + (extents.get(i) or _span_of(args[i])), i) for start, i in zip(places, fakes) if start]
        if any(collide(run, args) for run in _runs(spans)):
            return False
        if len(known) >= _REMEMBERED:
            known.clear()
        known.add(places)
        return True

    return are_apart


def _runs(spans: list[tuple[int, int, int]]) -> list[list[int]]:
    """The groups of two or more inputs that are linked by spans of memory that meet."""
    runs: list[list[int]] = []
    end = 0
    for start, stop, i in sorted(spans):
        if start < end:
            runs[-1].append(i)
        else:
            runs.append([i])
        end = max(end, stop)
    return [run for run in runs if len(run) > 1]


def _span_of(tensor: Tensor) -> int:
    return extent(tensor.shape, tensor.stride()) * tensor.itemsize


def extent(size: Sequence[Any], stride: Sequence[Any]) -> Any:
    """How many elements of storage lie from a view's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(size, stride))
