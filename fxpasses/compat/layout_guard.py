"""Compares tensors' layouts in one call.

Needs: TensorGuards, from Dynamo's C module.
Why: Every result of a cut op and every argument of a backward is checked on every call.
Versions: torch 2.11 to 2.16.
Probe: It is tried on tensors that differ in each way.
On failure: It warns once, and takes the public way, which is slower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxpasses.compat.quick_calls import guards, works_on_a_sample
from fxpasses.compat.tensor_internals import set_flags


def _quick_likeness_test(tensor: torch.Tensor) -> Callable[[Any], bool]:
    return guards.TensorGuards(
        tensor, dynamic_dims_sizes=[list(tensor.shape)], dynamic_dims_strides=[list(tensor.stride())]
    ).check


def _likeness_works(sample: torch.Tensor) -> bool:
    test, negated = _quick_likeness_test(sample), sample.detach()
    set_flags(negated, False, True)
    return test(sample.detach()) and not any(map(test, (sample.t(), sample[:0], sample.view(torch.int32), negated, 0)))


_HAS_LIKENESS = works_on_a_sample(_likeness_works, "comparing layouts in one call")


def likeness_test(tensor: torch.Tensor) -> Callable[[Any], bool]:
    """True only of values with this tensor's type, dtype, device, flags, sizes and strides. It does not hold it."""
    return _quick_likeness_test(tensor) if _HAS_LIKENESS else lambda value: False
