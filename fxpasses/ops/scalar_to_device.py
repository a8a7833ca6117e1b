"""The one op of our own. An Executable names it, so the runtime must have it registered without the passes."""

from __future__ import annotations

import torch
from torch import Tensor

# One node, so that it is one cut. A fill takes the number as a kernel argument, where a copy would wait for the stream.
_library = torch.library.Library("fxpasses", "FRAGMENT")
_library.define(
    "scalar_to_device(Tensor scalar, ScalarType dtype, Device device) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)


def _fill(scalar: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), scalar.to(dtype).item(), dtype=dtype, device=device)


_library.impl("scalar_to_device", _fill, "CompositeExplicitAutograd")
scalar_to_device = torch.ops.fxpasses.scalar_to_device.default
