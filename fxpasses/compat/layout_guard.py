"""Compares tensors' layouts in one call.

Needs: TensorGuards, from Dynamo's C module.
Why: Every result of a cut op and every argument of a backward is checked on every call.
Versions: torch 2.11 to 2.16.
Probe: It is tried on tensors that differ in each way.
On failure: It warns once, and takes the public way, which is slower.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from fxpasses.compat.quick_calls import guards, works_on_a_sample
from fxpasses.compat.tensor_internals import set_flags


def _quick_likeness_test(*tensors: torch.Tensor) -> Callable[..., bool]:
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _likeness_works(sample: torch.Tensor) -> bool:
    test, negated = _quick_likeness_test(sample), sample.detach()
    set_flags(negated, False, True)
    return test(sample.detach()) and not any(map(test, (sample.t(), sample[:0], sample.view(torch.int32), negated, 0)))


_HAS_LIKENESS = works_on_a_sample(_likeness_works, "comparing layouts in one call")


def likeness_test(*tensors: torch.Tensor) -> Callable[..., bool]:
    """True only of values with these tensors' types, dtypes, devices, flags, sizes and strides. It holds none."""
    return _quick_likeness_test(*tensors) if _HAS_LIKENESS else lambda *values: False
