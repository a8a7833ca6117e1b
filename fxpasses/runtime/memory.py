"""The memory that recordings run on."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from fxpasses.devices.base import DeviceBackend


@dataclass(frozen=True)
class GraphPool:
    """Where library calls allocate. None of that outlives one launch, so all graphs on a stream could share it."""

    handle: Any
    is_common: bool
    holds_scratch: bool = False


# An allocator reserves megabytes for even the smallest pool. A large one is not shared, so that it goes with its graph.
# Nor is one that has grown, since it may be outgrown too.
_COMMON_POOL_BYTES = 16 << 20
_COMMON_POOLS: WeakValueDictionary[Hashable, GraphPool] = WeakValueDictionary()


@dataclass(frozen=True)
class StreamMemory:
    """What all of a compiled graph's recordings on one stream run on, whatever their sizes."""

    stream: Any
    capacities: Mapping[Hashable, int]
    arena: torch.Tensor
    pool: GraphPool


def training_pool(backend: DeviceBackend, device: torch.device, stream: Any, trains: bool) -> GraphPool | None:
    """One pool, of any size, for the scratch too of each forward and backward and of what runs while those live."""
    key = id(backend), device, stream, "training"
    pool = _COMMON_POOLS.get(key)
    if pool is None and trains and (handle := backend.memory_pool(device, stream, 0)) is not None:
        pool = _COMMON_POOLS[key] = GraphPool(handle, True, True)
    return pool


def graph_pool(backend: DeviceBackend, device: torch.device, stream: Any, nbytes: int, reserve: int) -> GraphPool:
    if nbytes > _COMMON_POOL_BYTES or reserve:
        return GraphPool(backend.memory_pool(device, stream, reserve), False)
    key = id(backend), device, stream
    pool = _COMMON_POOLS[key] = _COMMON_POOLS.get(key) or GraphPool(backend.memory_pool(device, stream, 0), True)
    return pool
