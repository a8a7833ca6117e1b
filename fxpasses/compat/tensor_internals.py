"""What a tensor is made of, beyond its public attributes.

Needs: Storages' identities and overlaps, the lazy flags, the version counter, and wrappers' and zero tensors' marks.
Why: Kernels read raw memory, so whatever stands between that and a tensor's values must be known.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from fxpasses.compat.probing import private_apis_for

with private_apis_for("looking inside tensors"):
    storage_address = torch._C._storage_address  # type: ignore[attr-defined]  # a quick `storage_id` for plain tensors
    is_zero_tensor = torch.Tensor._is_zerotensor
    functorch_is_active = torch._C._are_functorch_transforms_active
    _has_storage, _is_transformed = torch._C._has_storage, torch._C._functorch.is_functorch_wrapped_tensor
    _set_conj, _set_neg = torch._C._set_conj, torch._C._set_neg


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as one of them lives. A sparse tensor equals only itself."""
    return tensor.untyped_storage()._cdata if _has_storage(tensor) else id(tensor)


def overlapping(tensors: list[torch.Tensor]) -> Iterable[int]:
    """The positions of those tensors of one storage that may share an element with another, as tracing judges it."""
    return torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_transformed(tensor: Any) -> bool:
    """Whether it is one of torch.func's wrappers."""
    return isinstance(tensor, torch.Tensor) and _is_transformed(tensor)


def write_count(tensor: torch.Tensor) -> int | None:
    """How often the tensor or a view of it was written, or None where torch does not count."""
    return None if tensor.is_inference() else tensor._version


def set_flags(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    _set_conj(tensor, conjugated)
    _set_neg(tensor, negated)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a strided tensor's values are not in memory of its own, as under vmap or in a dispatching subclass."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or not _has_storage(tensor) or _is_transformed(tensor)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory, which does not keep that memory alive."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    borrowed = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    set_flags(borrowed, tensor.is_conj(), tensor.is_neg())
    return borrowed
