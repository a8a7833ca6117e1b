"""The private parts of torch that the runtime uses, most of them because the public way costs microseconds more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards  # type: ignore[attr-defined]
from torch.autograd import profiler
from torch.multiprocessing.reductions import StorageWeakRef

__all__ = ["StorageWeakRef"]

# reinterpret(tensor, sizes, strides, extra_offset): another tensor on the same storage, with no dispatch.
reinterpret = guards._reinterpret_tensor
# Raises AssertionError. It ignores the strides of dimensions of size 1.
assert_size_stride = guards.assert_size_stride
storage_use_count = torch._C._storage_Use_Count
# AOTAutograd has already done autograd's part, so ops skip those layers of the dispatcher.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


def storage_handle(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def set_flags(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    torch._C._set_conj(tensor, conjugated)
    torch._C._set_neg(tensor, negated)


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`empty_strided` on a device, which must be the current one."""
    quick = getattr(guards, f"_empty_strided_{device.type}", None)
    return quick or (lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device))


def unwrapped(target: Any) -> Any:
    """What an op object itself calls."""
    return target._op if type(target) is torch._ops.OpOverload else target


def is_profiling() -> bool:
    return profiler._is_profiler_enabled
