"""The private parts of torch that the runtime uses, most of them because the public way costs microseconds more."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd import profiler
from torch.multiprocessing.reductions import StorageWeakRef

__all__ = ["StorageWeakRef", "unset_fake_temporarily"]

guards: Any = torch._C._dynamo.guards

# reinterpret(tensor, sizes, strides, extra_offset): another tensor on the same storage, with no dispatch.
reinterpret = guards._reinterpret_tensor
# Raises AssertionError. It ignores the strides of dimensions of size 1.
assert_size_stride = guards.assert_size_stride
# AOTAutograd has already done autograd's part, so ops skip those layers of the dispatcher.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class _SlowUses:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    @property
    def value(self) -> int:
        return torch._C._storage_Use_Count(self.handle)


def _quick_uses(handle: int) -> Any:
    """The count itself, which follows the vtable in a C++ storage. Reading it is ten times faster than asking."""
    return ctypes.c_uint32.from_address(handle + ctypes.sizeof(ctypes.c_void_p))


def _quick_uses_work() -> bool:
    tensors = [torch.empty(1, device="cpu")]
    handle = tensors[0].untyped_storage()._cdata
    agrees = []
    for _ in range(3):
        agrees.append(_quick_uses(handle).value == _SlowUses(handle).value)
        tensors.append(tensors[0].detach())
    return all(agrees)


with unset_fake_temporarily():
    _USES = _quick_uses if _quick_uses_work() else _SlowUses


def storage_uses(storage: torch.UntypedStorage) -> Any:
    """An object whose `value` is the number of references to the storage from C++, while the storage lives."""
    return _USES(storage._cdata)


# use_count(storage_address(tensor)) is 1 if the tensor has its storage to itself.
use_count, storage_address = torch._C._storage_Use_Count, torch._C._storage_address  # type: ignore[attr-defined]


def address_test(positions: Sequence[int], addresses: Sequence[int]) -> Callable[[list[Any]], bool]:
    """Says whether a list has tensors with these addresses at these positions."""
    indices, by_position = list(positions), [0] * (max(positions, default=0) + 1)
    for position, address in zip(positions, addresses, strict=True):
        by_position[position] = address
    if quick := getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None):  # only builds for CUDA have it
        return lambda tensors: quick(tensors, by_position, indices)
    return lambda tensors: all(tensors[i].data_ptr() == by_position[i] for i in indices)


def likeness_test(tensor: torch.Tensor) -> Callable[[Any], bool]:
    """Says whether a value has this tensor's type, dtype, device, sizes and strides. It keeps no reference to it."""
    return guards.TensorGuards(
        tensor, dynamic_dims_sizes=[list(tensor.shape)], dynamic_dims_strides=[list(tensor.stride())]
    ).check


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
