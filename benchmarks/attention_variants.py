"""The variants that people write for `flex_attention`. The sweep compiles them, and the tests check them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Variant:
    score_mod: Callable[..., Tensor] | None = None
    mask_mod: Callable[..., Tensor] | None = None
    learned: tuple[Tensor, ...] = ()  # what `score_mod` captures and needs a gradient for


def variant(name: str, batch: int, heads: int, queries: int, keys: int, dtype: torch.dtype, device: str) -> Variant:
    """The queries are the last of the keys' positions. What it captures is the same at every call."""
    generator, past = torch.Generator().manual_seed(0), keys - queries

    def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return q + past >= k

    match name:
        case "causal":
            return Variant(mask_mod=causal)
        case "windowed":
            return Variant(mask_mod=lambda b, h, q, k: causal(b, h, q, k) & (q + past - k < keys // 3))
        case "prefix":
            prefix = torch.randint(keys, (batch,), generator=generator).to(device)
            return Variant(mask_mod=lambda b, h, q, k: causal(b, h, q, k) | (k < prefix[b]))
        case "document":
            document = torch.randint(3, (batch, keys), generator=generator).sort().values.to(device)
            return Variant(mask_mod=lambda b, h, q, k: document[b, q + past] == document[b, k])
        case "alibi":
            return Variant(lambda s, b, h, q, k: s + (k - q - past) * torch.exp2(-8.0 * (h + 1) / heads), causal)
        case "soft_capped":
            return Variant(lambda s, b, h, q, k: torch.tanh(s / 5) * 5, causal)
        case "learned_bias":
            bias = torch.randn(heads, queries + keys, generator=generator).bfloat16().to(device, dtype).requires_grad_()
            return Variant(lambda s, b, h, q, k: s + bias[h, q - k + keys], learned=(bias,))
        case "paged":
            page = max(keys // 8, 1)
            logical = torch.stack([torch.randperm(-(-keys // page), generator=generator) for _ in range(batch)])
            logical = logical.to(device)
            return Variant(mask_mod=lambda b, h, q, k: logical[b, k // page] * page + k % page <= q + past)
    raise ValueError(f"there is no variant {name!r}; the variants are {', '.join(VARIANTS)}")


VARIANTS = ("causal", "windowed", "prefix", "document", "alibi", "soft_capped", "learned_bias", "paged")
