"""torch's own Python versions of its ops, and of eager's rules for types and strides.

Needs: torch._decomp and torch._prims_common.
Why: Results must have the types and the strides that eager gives them.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from fxpasses.compat.probing import private_apis_for

with private_apis_for("generating code"):
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
    from torch._prims_common import (
        ELEMENTWISE_TYPE_PROMOTION_KIND,
        compute_elementwise_output_logical_to_physical_perm,
        elementwise_dtypes,
        is_contiguous_or_false,
        suggest_memory_format,
    )
    from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

__all__ = ["is_contiguous_or_false", "is_dense", "suggest_memory_format"]


def common_dtype(*operands: Any) -> torch.dtype:
    """The type to which eager converts the operands of an elementwise op."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def elementwise_order(operands: list[torch.Tensor]) -> list[int]:
    """The dimensions of an elementwise op's result, from outermost in memory to innermost."""
    return compute_elementwise_output_logical_to_physical_perm(*operands)[0]


def torch_decompositions(extra: Iterable[Any]) -> dict[Any, Any]:
    """The public table also lists composite ops, which tracing inlines anyway and which are slow to enumerate."""
    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(list(extra))}
