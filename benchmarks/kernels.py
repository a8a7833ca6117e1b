"""Times memory-bound kernels in bfloat16 against Inductor's: forward and backward, small and large.

python -m benchmarks.kernels --only softmax
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gputime import Case, compare, randn
from benchmarks.harness import DEVICE
from benchmarks.workloads import rotate

HEAD_WIDTH = 128


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    wide = (x + residual).float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def transpose(x: Tensor) -> Tensor:
    return x.t().contiguous()


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def matrix(rows: int, width: int) -> tuple[Tensor, ...]:
    return (randn(rows, width).requires_grad_(),)


def layer_norm_inputs(rows: int, width: int) -> tuple[Tensor, ...]:
    return *matrix(rows, width), randn(width).requires_grad_(), randn(width).requires_grad_()


def rms_norm_inputs(rows: int, width: int) -> tuple[Tensor, ...]:
    return *matrix(rows, width), *matrix(rows, width), randn(width).requires_grad_()


def cross_entropy_inputs(rows: int, classes: int) -> tuple[Tensor, ...]:
    return *matrix(rows, classes), torch.randint(classes, (rows,), device=DEVICE)


def rotary_inputs(rows: int, width: int) -> tuple[Tensor, ...]:
    angles = randn(rows, 1, HEAD_WIDTH // 2)
    return randn(rows, width // HEAD_WIDTH, HEAD_WIDTH).requires_grad_(), angles.cos(), angles.sin()


SMALL, LARGE = (256, 1024), (8192, 4096)
PROGRAMS = {
    "layer_norm": (layer_norm, layer_norm_inputs, (SMALL, LARGE)),
    "rms_norm": (rms_norm, rms_norm_inputs, (SMALL, LARGE)),
    "softmax": (softmax, matrix, (SMALL, LARGE)),
    "cross_entropy": (cross_entropy, cross_entropy_inputs, (SMALL, (2048, 32000))),
    "swiglu": (swiglu, matrix, (SMALL, LARGE)),
    "rotary": (rotate, rotary_inputs, (SMALL, LARGE)),
    "transpose": (transpose, matrix, (SMALL, LARGE)),
    "column_sum": (column_sum, matrix, (SMALL, LARGE)),
}
VIEW_BACKWARDS = ("transpose", "column_sum")  # their backwards launch nothing, so there is nothing to time
CASES = [
    Case(f"{name} {sizes[0]}x{sizes[1]}{' bwd' if backward else ''}", function, make_inputs, sizes, backward)
    for name, (function, make_inputs, all_sizes) in PROGRAMS.items()
    for backward in ((False,) if name in VIEW_BACKWARDS else (False, True))
    for sizes in all_sizes
]


if __name__ == "__main__":
    raise SystemExit(compare(__doc__, "kernels", "inductor", CASES))
