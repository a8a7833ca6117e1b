"""Whether two results are the same but for rounding."""

from __future__ import annotations

import math
from collections.abc import Set

import torch
from torch import Tensor

# Relative to the largest element. Sums in another order differ by rounding, which grows along a graph.
_TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 2e-3}
_LEAST_MASK = 1e4


def tolerance_for(dtypes: Set[torch.dtype]) -> float:
    """For work that passes through all of these types."""
    return next((bound for dtype, bound in _TOLERANCES.items() if dtype in dtypes), 1e-6)


def difference(ours: Tensor, theirs: Tensor, tolerance: float) -> str | None:
    if ours.is_floating_point() or ours.is_complex():
        ours, theirs = (x if x.is_complex() else x.double() for x in (ours, theirs))
        sizes = theirs.abs().nan_to_num(0, 0, 0)
        largest = sizes.max().item() if theirs.numel() else 0
        # A mask's stand-in for minus infinity would let any other element pass.
        is_mask = (theirs.real <= -_LEAST_MASK) & (sizes >= 0.99 * largest)
        scale = sizes.where(is_mask, sizes.where(~is_mask, 0).max()) if is_mask.sum() > 1 else largest
        bound = tolerance * scale + math.ulp(0)
        same = torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True) | ((ours - theirs).abs() <= bound)
    else:
        same = ours == theirs
    if same.all():
        return None
    first = tuple((~same).nonzero()[0].tolist())
    example = f"at {list(first)}, {ours[first].item()} should be {theirs[first].item()}"
    return f"{(~same).sum().item()} of {same.numel()} elements differ; {example}"
