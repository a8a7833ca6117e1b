"""Notice inputs that overlap in memory where they did not when the graph was traced.

A trace orders its reads and writes as if such inputs were apart, and Dynamo has no guard that they still are.
"""

from __future__ import annotations

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from fxpasses.errors import FxpassesWarning
from fxpasses.frontend import compat


def guarded(
    compiled: Callable[..., Any], eager: Callable[..., Any], inputs: Sequence[Any], written: Set[int], static: Set[int]
) -> Callable[..., Any]:
    """`compiled`, giving way to `eager` for a call in which a written input has come to overlap another."""
    watched = _at_risk(inputs, written, static)
    if not watched:
        return compiled
    pick, storage_of = operator.itemgetter(*watched), compat.storage_address
    numbers = [i for i, x in enumerate(inputs) if isinstance(x, int | torch.SymInt)]  # all symbolic sizes and strides
    last_apart: list[int] = []

    def are_apart(args: Sequence[Any]) -> bool:
        """For inputs that share a storage, as the slices of one cache do on every call."""
        nonlocal last_apart
        places = [*map(Tensor.data_ptr, pick(args)), *(args[i] for i in numbers)]
        if places != last_apart and _writes_overlap(args, watched, written):
            return False
        last_apart = places
        return True

    def call(*args: Any) -> Any:
        if len(set(map(storage_of, pick(args)))) == len(watched) or are_apart(args):
            return compiled(*args)
        warnings.warn(
            "A compiled function writes to an input that overlaps another, which it did not when it was traced, so "
            "this call runs eagerly. Pass a copy of one of the two, or make the first call with inputs like these.",
            FxpassesWarning,
            stacklevel=2,
        )
        return eager(*args)

    return call


def _at_risk(inputs: Sequence[Any], written: Set[int], static: Set[int]) -> list[int]:
    """The inputs to compare on each call. Weights that are only read are left out, since there are so many."""
    by_type: dict[Any, set[int]] = defaultdict(set)
    for i, x in enumerate(inputs):
        if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and (i in written or i not in static):
            by_type[x.dtype, x.device].add(i)
    return sorted(i for like in by_type.values() if len(like) > 1 and like & written and like - static for i in like)


def _writes_overlap(args: Sequence[Any], watched: Sequence[int], written: Set[int]) -> bool:
    by_storage: dict[int, list[int]] = defaultdict(list)
    for i in watched:
        by_storage[compat.storage_address(args[i])].append(i)
    groups = (group for group in by_storage.values() if not written.isdisjoint(group))
    return any(group[j] in written for group in groups for j in compat.overlapping([args[i] for i in group]))
