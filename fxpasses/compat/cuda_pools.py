"""Private pools of torch's caching allocator.

Needs: The functions that route one thread's allocations into a pool, and that release it.
Why: A capture that is made through the driver must still get its library calls' memory from torch.
Versions: torch 2.11 to 2.16. After 2.11, a capture with library calls goes through torch's own.
Probe: Each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
