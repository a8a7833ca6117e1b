"""Tracing for a card that is not there. torch asks the card for attention's kernel, and without one writes it out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.absent_cudnn import with_cudnn_layouts
from fxpasses.compat.interception import intercepted
from fxpasses.graphs.nodes import aten, equal

_HALVES = (torch.float16, torch.bfloat16)
_FLASH_HEADS = 192  # the widest that every card from sm_80 on takes
_MASK_ALIGNMENT = 16  # elements, of each of a mask's rows


@contextmanager
def as_on_a_card() -> Iterator[None]:
    """While this is active, attention becomes a fused op that every card has. The code generator then finds it."""
    with intercepted(aten.scaled_dot_product_attention.default, _attention), with_cudnn_layouts():
        yield


def _attention(written_out: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    fused = _fused(*args, **kwargs)
    return written_out(*args, **kwargs) if fused is None else fused


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    operands = query, key, value
    if not query.is_cuda or dropout_p or query.dtype not in (*_HALVES, torch.float32):
        return None
    if not all(x.dim() == 4 and x.dtype == query.dtype and _has_whole_rows(x) for x in operands):
        return None
    heads, shared = query.shape[1], key.shape[1]
    if not equal(key.shape[:3], value.shape[:3]) or not equal([query.shape[0]], [key.shape[0]]):
        return None
    if not (equal([heads], [shared]) or (enable_gqa and equal([heads % shared], [0]))):
        return None
    is_square = equal([query.shape[2]], [key.shape[2]])  # or flash attention's diagonal would be another
    if attn_mask is None and query.dtype in _HALVES and query.shape[3] == value.shape[3] <= _FLASH_HEADS:
        if is_square or not is_causal:
            return aten._scaled_dot_product_flash_attention(*operands, 0.0, is_causal, scale=scale)[0]
    if not equal([heads], [shared]):
        key, value = (x.unsqueeze(2).expand(-1, -1, heads // shared, -1, -1).flatten(1, 2) for x in (key, value))
    bias = None if attn_mask is None else _as_bias(attn_mask, query, key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, False, 0.0, is_causal, scale=scale)[0]


def _has_whole_rows(x: Tensor) -> bool:
    """Each row is contiguous, and begins and ends on 16 bytes."""
    steps = [step for size, step in zip(x.shape[:3], x.stride()) if not equal([size], [1])]
    numbers = x.shape[3], x.storage_offset(), *steps
    is_aligned = all(equal([n * x.itemsize % 16], [0]) for n in numbers)
    return is_aligned and equal([x.stride(3)], [1]) and not any(equal([n], [0]) for n in x.shape)


def _as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    if mask.dtype == torch.bool:
        shown, hidden = (torch.scalar_tensor(n, dtype=query.dtype, device=query.device) for n in (0.0, -torch.inf))
        mask = torch.where(mask, shown, hidden)
    mask = mask.to(query.dtype).expand(*mask.shape[:-1], keys)
    padded = aten.constant_pad_nd(mask, [0, _MASK_ALIGNMENT - keys % _MASK_ALIGNMENT]).contiguous()
    return aten.as_strided(padded, mask.shape, padded.stride()).expand(*query.shape[:3], keys)
