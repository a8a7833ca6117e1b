"""Times attention alone against `scaled_dot_product_attention`, by GPU time.

The library is handed its mask ready-made, in the additive form that its kernels read. Ours makes the mask as well.

    python -m benchmarks.attention [--only decode] [--json FILE]
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gputime import Case, compare, randn
from benchmarks.harness import DEVICE


def attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, mask: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        mask = _between(first, stop, k.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])


def _between(first: Tensor, stop: Tensor, keys: int) -> Tensor:
    at = torch.arange(keys, device=DEVICE)
    return ((at >= first[:, None]) & (at < stop[:, None]))[:, None, None]


def operands(
    batch: int, heads: int, kv_heads: int, size: int, queries: int, keys: int, first: int, stop: int
) -> tuple[Tensor, ...]:
    ends = [torch.full((batch,), end, device=DEVICE) for end in (first, stop)]
    mask = torch.where(_between(*ends, keys), 0, -torch.inf).bfloat16()
    return randn(batch, heads, queries, size), *(randn(batch, kv_heads, keys, size) for _ in "kv"), *ends, mask


SIZES = {
    "decode 700 of 2048": (1, 16, 8, 128, 1, 2048, 0, 700),
    "decode 2048 of 2048": (1, 16, 8, 128, 1, 2048, 0, 2048),
    "decode 4096 of 32768": (1, 16, 8, 128, 1, 32768, 0, 4096),
    "decode 32768 of 32768": (1, 16, 8, 128, 1, 32768, 0, 32768),
    "decode window of 4096": (1, 16, 8, 128, 1, 32768, 20000, 24096),
    "decode 8x 1400 of 4096": (8, 32, 8, 64, 1, 4096, 0, 1400),
    "decode 32x 2048 of 2048": (32, 32, 8, 128, 1, 2048, 0, 2048),
    "decode 4x 1000 of 1000": (4, 32, 32, 80, 1, 1000, 0, 1000),
    "decode 2x 8192 of 8192": (2, 8, 1, 256, 1, 8192, 0, 8192),
    "draft 5, 2700 of 8192": (1, 32, 8, 128, 5, 8192, 0, 2700),
    "padded 8x 150 of 200": (8, 12, 12, 32, 200, 200, 0, 150),
    "padded 32x 400 of 512": (32, 12, 12, 64, 512, 512, 0, 400),
}
CASES = [Case(name, attend, operands, sizes) for name, sizes in SIZES.items()]


if __name__ == "__main__":
    raise SystemExit(compare(__doc__, "attention", "eager", CASES))
