"""Composite ops that tracing inlines into something else than eager runs, and what makes each behave as in eager.

They are gone before a table of decompositions could see them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.eager_rules import suggest_memory_format
from fxpasses.compat.interception import call_native, intercepted
from fxpasses.compat.operators import OpOverload
from fxpasses.graphs.nodes import aten

Traced = Callable[..., Tensor]


def _dropout(traced: Traced, x: Tensor, p: float, train: bool | None) -> Tensor:
    """With nothing to drop, eager returns its argument and not a copy, so a write to one shows in the other."""
    return traced(x, p, train) if train and p != 0 else x


def _one_hot(traced: Traced, x: Tensor, num_classes: int = -1) -> Tensor:
    """A class out of range is an error. A lookup checks that inside a fused kernel, which torch's trace does not."""
    if num_classes <= 0:
        return traced(x, num_classes)
    classes = torch.arange(num_classes, device=x.device)
    checked = classes.index_select(0, x.reshape(-1)).view(x.shape)
    return (checked.unsqueeze(-1) == classes).long()


def _upsample(traced: Traced, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Eager keeps channels last. Tracing does not for some volumes, nor for an image of few channels on a GPU."""
    return traced(x, *args, **kwargs).contiguous(memory_format=suggest_memory_format(x))


def _resize(op: OpOverload, traced: Traced, x: Tensor, *args: Any) -> Tensor:
    """Eager resizes an image of bytes in fixed point, one dimension after the other."""
    return _upsample(traced, x, *args) if x.is_floating_point() else call_native(op, x, *args)


def _max_pool1d(traced: Traced, x: Tensor, *args: Any) -> Tensor:
    """Where it needs no gradient, the CPU has a kernel of its own, whose result is row-major."""
    return traced(x, *args).contiguous() if x.is_cpu and not _wants_gradient(x) else traced(x, *args)


def _svdvals(traced: Traced, x: Tensor, *, driver: str | None = None) -> Tensor:
    """Tracing always asks for the singular vectors too, which takes a slower algorithm that rounds otherwise."""
    return traced(x, driver=driver) if _wants_gradient(x) else aten._linalg_svd(x, False, False, driver=driver)[1]


def _wants_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


_REPAIRS: dict[OpOverload, Traced] = {
    aten.dropout.default: _dropout,
    aten.one_hot.default: _one_hot,
    aten.max_pool1d.default: _max_pool1d,
    aten.linalg_svdvals.default: _svdvals,
    aten.upsample_trilinear3d.vec: _upsample,
}
_REPAIRS |= {
    getattr(getattr(aten, f"{name}{dims}d"), overload): _upsample
    for name, dims, overload in product(("upsample_nearest", "_upsample_nearest_exact"), (1, 2, 3), ("default", "vec"))
}
_REPAIRS |= {op: partial(_resize, op) for op in (aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)}


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, repair in _REPAIRS.items():
            stack.enter_context(intercepted(op, repair))
        yield
