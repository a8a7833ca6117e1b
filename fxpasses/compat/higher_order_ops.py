"""The wrappers that tracing puts around ops with writes or effects, and around users' Triton kernels.

Needs: torch._higher_order_ops, with the layout of these wrappers' arguments.
Why: Passes unwrap such calls, and the partitioner looks inside them.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fxpasses.compat.operators import OpOverload
from fxpasses.compat.probing import private_apis_for

with private_apis_for("reading wrapped ops"):
    from torch._higher_order_ops.auto_functionalize import (
        auto_functionalized,
        auto_functionalized_v2,
        get_mutable_args,
        read_view_information_from_args,
    )
    from torch._higher_order_ops.effects import _get_effect as effect_of
    from torch._higher_order_ops.effects import with_effects
    from torch._higher_order_ops.triton_kernel_wrap import (
        kernel_side_table,
        triton_kernel_wrapper_functional,
        triton_kernel_wrapper_mutation,
    )
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

__all__ = [
    "auto_functionalized",
    "auto_functionalized_v2",
    "effect_of",
    "get_mutable_args",
    "tag_activation_checkpoint",
    "triton_kernel_wrapper_functional",
    "triton_kernel_wrapper_mutation",
    "with_effects",
]


def functionalized_arguments(op: OpOverload, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The op's own arguments, from those of `auto_functionalized_v2`, which passes bases in place of views."""
    arguments = dict(kwargs)
    bases = arguments.pop("_all_bases")
    names, types = get_mutable_args(op)

    def rebuild(view: Any) -> Any:
        if isinstance(view, list):
            return [rebuild(item) for item in view]
        if view is None:
            return None
        base = bases[view.base_index]
        if not isinstance(base, torch.Tensor):
            return base
        if not hasattr(view, "end"):
            return view.regenerate_view(bases)
        # A slice's bounds count from the start of the storage, and torch would take them from the base's.
        size = [view.end - view.start if dim == view.dim else n for dim, n in enumerate(base.shape)]
        return base.as_strided(size, base.stride(), view.start * base.stride(view.dim))

    views = read_view_information_from_args(names, types, arguments, bases)
    return {**arguments, **{name: rebuild(view) for name, view in views.items()}}


def triton_kernel_identity(kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """What a user kernel's node leaves in a table of this process: its source, configs and constants."""
    kernel: Any = kernel_side_table.get_kernel(kwargs["kernel_idx"])
    configs = [str(config) for config in getattr(kernel, "configs", ())]
    while not hasattr(kernel, "cache_key") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    constants = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
    return getattr(kernel, "cache_key", kernel), configs, {name: repr(value) for name, value in constants.items()}
