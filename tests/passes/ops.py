"""Custom ops for rewrites to find and to insert. Each counts its calls."""

from collections import Counter

import torch
from torch import Tensor

CALLS = Counter()


@torch.library.custom_op("rewrites::scale_into", mutates_args=("out",))
def scale_into(out: Tensor, x: Tensor, factor: float) -> None:
    CALLS["scale_into"] += 1
    out.copy_(x * factor)


@torch.library.custom_op("rewrites::bump", mutates_args=("x",))
def bump(x: Tensor) -> None:
    CALLS["bump"] += 1
    x.add_(1)


@torch.library.custom_op("rewrites::bump_twice", mutates_args=("x",))
def bump_twice(x: Tensor) -> None:
    CALLS["bump_twice"] += 1
    x.add_(2)


@torch.library.custom_op("rewrites::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    CALLS["norm"] += 1
    assert weight.dim() == 1
    return rms_norm(x, weight, eps).contiguous()


@norm.register_fake
def _(x, weight, eps):
    return x.new_empty(x.shape)


def rms_norm(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
