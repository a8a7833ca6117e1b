"""A convolution into a given tensor.

Needs: The choice of a convolution's library and of its layout, as ATen makes them.
Why: `convolution.out` computes into a new tensor and copies it. Only cuDNN's own op writes in place.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.probing import private_apis_for

aten = torch.ops.aten


@private_apis_for("convolutions")
def convolve_into(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, out: Tensor) -> Tensor:
    internals: Any = torch._C
    cudnn: Any = torch.backends.cudnn
    stride, padding, dilation, _, _, groups = settings
    if bias is None and x.dim() - 2 == len(stride) == len(padding) == len(dilation) > 1:
        library = internals._select_conv_backend(x, weight, bias, *settings)
        order = internals._conv_determine_backend_memory_format(x, weight, library)
        if library == internals._ConvBackend.Cudnn and out.is_contiguous(memory_format=order):
            operands = x.contiguous(memory_format=order), weight.contiguous(memory_format=order)
            is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
            flags = cudnn.benchmark, is_deterministic, cudnn.conv.fp32_precision == "tf32"
            return aten.cudnn_convolution.out(*operands, padding, stride, dilation, groups, *flags, out=out)
    return out.copy_(aten.convolution.default(x, weight, bias, *settings))
