"""The private parts of torch that device backends use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory, which does not keep that memory alive."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    borrowed = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(borrowed, tensor.is_conj())
    torch._C._set_neg(borrowed, tensor.is_neg())
    return borrowed


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def raw_cuda_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def allocator_must_know_of_captures() -> bool:
    """torch 2.11's takes a pool that is being filled for a capture. Later ones are told by `capture_begin` alone."""
    return not torch.__version__.startswith("2.11.")


def hold_pool(index: int, pool: Any) -> None:
    """Creates a private pool of the caching allocator, which lives until `release_pool`."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    torch._C._cuda_endAllocateToPool(index, pool)


def release_pool(index: int, pool: Any) -> None:
    torch._C._cuda_releasePool(index, pool)


@contextmanager
def allocating_in(index: int, pool: Any) -> Iterator[None]:
    torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(index, pool)
        release_pool(index, pool)
