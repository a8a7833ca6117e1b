"""A patch: while a program is traced for a card that is not there, convolutions are laid out as cuDNN would.

Needs: _conv_determine_backend_memory_format, which fake convolutions ask.
Why: With no card torch assumes its own kernel, whose results are row-major, so each would be copied on the real one.
Versions: torch 2.11 to 2.16.
Probe: Each use inside `private_apis_for`, and a test of the strides.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.eager_rules import suggest_memory_format
from fxpasses.compat.fake_tensors import FakeTensor


@contextmanager
def with_cudnn_layouts() -> Iterator[None]:
    internals: Any = torch._C
    original = internals._conv_determine_backend_memory_format

    def memory_format(x: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
        if not isinstance(x, FakeTensor) or x.fake_device.type != "cuda" or x.dtype is torch.float64:
            return original(x, weight, backend)
        formats = (suggest_memory_format(operand) for operand in (x, weight))
        return next((it for it in formats if it is not torch.contiguous_format), torch.contiguous_format)

    internals._conv_determine_backend_memory_format = memory_format
    try:
        yield
    finally:
        internals._conv_determine_backend_memory_format = original
