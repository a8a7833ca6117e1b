"""A pretend accelerator: torch's privateuse1 device, renamed, with host memory for its own.

This stands in for a vendor's torch extension, and has nothing to do with fxpasses. With real hardware, you have one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_OPS, _ALL_OPS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_SET = aten.set_.source_Storage_storage_offset


def install(name: str) -> torch.device:
    """Creates the device. A process can do so once."""
    backend_registration._setup_privateuseone_for_python_backend(name)
    for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, _SET):  # these touch no data
        _OPS.impl(op, lambda *args, op=op: op.redispatch(_CPU_KERNEL, *args), "PrivateUse1")
    _OPS.impl("_copy_from", lambda source, to, non_blocking=False: _on_host(to).copy_(_on_host(source)), "PrivateUse1")
    _ALL_OPS.fallback(_run_on_host, "PrivateUse1")
    return torch.device(name, 0)


def _relabelled(tensor: Tensor, empty: Tensor) -> Tensor:
    """A tensor on the same memory, and on `empty`'s device."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), empty.device, owner.nbytes())
    storage.owner = owner  # keeps the memory alive
    return _SET.redispatch(_CPU_KERNEL, empty, storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_cpu:
        return _relabelled(value, torch.empty(0, dtype=value.dtype, device="cpu"))
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = tree_map(_on_host, (args, kwargs))
    originals = dict(zip(map(id, tree_leaves(given)), tree_leaves((args, kwargs))))

    def on_device(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if id(result) in originals:
            return originals[id(result)]
        return _relabelled(result, torch._C._acc.create_empty_tensor((0,), result.dtype))

    return tree_map(on_device, op(*given[0], **given[1]))
