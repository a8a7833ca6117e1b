"""The private parts of torch that the runtime uses, most of them because the public way costs microseconds more."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad, profiler
from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.versions import holds, private_apis_for

__all__ = ["StorageWeakRef", "unset_fake_temporarily"]

with private_apis_for("running compiled graphs"):
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    guards: Any = torch._C._dynamo.guards
    # AOTAutograd has already done autograd's part, so ops skip those layers of the dispatcher.
    below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
    # use_count(storage_address(tensor)) is 1 if the tensor has its storage to itself.
    use_count, storage_address = torch._C._storage_Use_Count, torch._C._storage_address  # type: ignore[attr-defined]
    is_zero_tensor = torch.Tensor._is_zerotensor
    _has_storage, _is_transformed = torch._C._has_storage, torch._C._functorch.is_functorch_wrapped_tensor
    _set_conj, _set_neg = torch._C._set_conj, torch._C._set_neg


def _works(probe: Callable[[torch.Tensor], object], feature: str) -> bool:
    with unset_fake_temporarily():
        return holds(lambda: probe(torch.empty(4, 4, dtype=torch.float32, device="cpu")), feature)


def _reinterpret_works(sample: torch.Tensor) -> bool:
    view = guards._reinterpret_tensor(sample[1], (2,), (4,), 1)
    return (view.data_ptr(), view.shape, view.stride()) == (sample[1, 1].data_ptr(), (2,), (4,))


def _slow_reinterpret(tensor: torch.Tensor, sizes: Any, strides: Any, extra: int) -> torch.Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset() + extra, sizes, strides)


# reinterpret(tensor, sizes, strides, extra_offset): another tensor on the same storage, with no dispatch.
reinterpret = guards._reinterpret_tensor if _works(_reinterpret_works, "quick views") else _slow_reinterpret


class _SlowUses:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    @property
    def value(self) -> int:
        return use_count(self.handle)


def _quick_uses(handle: int) -> Any:
    """The count itself, which follows the vtable in a C++ storage. Reading it is ten times faster than asking."""
    return ctypes.c_uint32.from_address(handle + ctypes.sizeof(ctypes.c_void_p))


def _quick_uses_work(sample: torch.Tensor) -> bool:
    tensors, handle, agrees = [sample], storage_address(sample), []
    for _ in range(3):
        agrees.append(_quick_uses(handle).value == use_count(handle))
        tensors.append(sample.detach())
    return all(agrees)


_USES = _quick_uses if _works(_quick_uses_work, "reading a storage's count in place") else _SlowUses


def storage_uses(storage: torch.UntypedStorage) -> Any:
    """An object whose `value` is the number of references to the storage from C++, while the storage lives."""
    return _USES(storage._cdata)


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
# Only builds for CUDA have the quick one.
_IS_QUICK = torch.version.cuda is not None and _works(_quick_address_test_works, "comparing addresses in one call")
address_test = _quick_address_test if _IS_QUICK else _slow_address_test


def _quick_likeness_test(tensor: torch.Tensor) -> Callable[[Any], bool]:
    return guards.TensorGuards(
        tensor, dynamic_dims_sizes=[list(tensor.shape)], dynamic_dims_strides=[list(tensor.stride())]
    ).check


def _likeness_works(sample: torch.Tensor) -> bool:
    test, negated = _quick_likeness_test(sample), sample.detach()
    _set_neg(negated, True)
    return test(sample.detach()) and not any(map(test, (sample.t(), sample[:0], sample.view(torch.int32), negated, 0)))


_HAS_LIKENESS = _works(_likeness_works, "comparing layouts in one call")


def likeness_test(tensor: torch.Tensor) -> Callable[[Any], bool]:
    """True only of values with this tensor's type, dtype, device, flags, sizes and strides. It does not hold it."""
    return _quick_likeness_test(tensor) if _HAS_LIKENESS else lambda value: False


def set_flags(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    _set_conj(tensor, conjugated)
    _set_neg(tensor, negated)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a strided tensor's values are not in memory of its own, as under vmap or in a dispatching subclass."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or not _has_storage(tensor) or _is_transformed(tensor)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`empty_strided` on a device, which must be the current one."""
    quick = getattr(guards, f"_empty_strided_{device.type}", None)
    return quick or (lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device))


def unwrapped(target: Any) -> Any:
    """What an op object itself calls."""
    return target._op if type(target) is torch._ops.OpOverload else target


def is_profiling() -> bool:
    return profiler._is_profiler_enabled
