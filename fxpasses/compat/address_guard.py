"""Compares many tensors' addresses in one call.

Needs: _tensors_data_ptrs_at_indices_equal, which only builds for CUDA have.
Why: Every weight's address is checked on every call.
Versions: torch 2.11 to 2.16.
Probe: It is tried on a sample.
On failure: It warns once, and takes the public way, which is slower.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpasses.compat.quick_calls import works_on_a_sample


def _quick_address_test(positions: Sequence[int], addresses: Sequence[int]) -> Callable[[list[Any]], bool]:
    indices, by_position = list(positions), [0] * (max(positions, default=0) + 1)
    for position, address in zip(positions, addresses, strict=True):
        by_position[position] = address
    equal = torch._C._tensors_data_ptrs_at_indices_equal
    return lambda tensors: equal(tensors, by_position, indices)  # type: ignore[arg-type]


def _slow_address_test(positions: Sequence[int], addresses: Sequence[int]) -> Callable[[list[Any]], bool]:
    return lambda tensors: all(tensors[i].data_ptr() == at for i, at in zip(positions, addresses, strict=True))


def _quick_address_test_works(sample: torch.Tensor) -> bool:
    test = _quick_address_test([1], [sample.data_ptr()])
    return test([0, sample]) and not test([sample, sample[1]])


# address_test(positions, addresses) says whether a list has tensors with these addresses at these positions.
_IS_QUICK = torch.version.cuda is not None and works_on_a_sample(
    _quick_address_test_works, "comparing addresses in one call"
)
address_test = _quick_address_test if _IS_QUICK else _slow_address_test
