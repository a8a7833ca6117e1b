"""Attention with masks, shared heads and caches that change."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.comparing import CALLS, EXACT, check, same
from tests.reported.support import INF, MATMUL, NAN, with_gradients


def test_attention_rows_with_nothing_to_see(target):
    """Left padding hides every key from some queries. Results and gradients are still eager's."""
    device = target.device

    def fn(q, k, v, padding):
        position = torch.arange(8, device=q.device)
        visible = (position[:, None] >= position) & (position >= padding[:, None, None, None])
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    def make_args(step):
        qkv = [torch.randn(2, 2, 8, 16, device=device, requires_grad=True) for _ in range(3)]
        return *qkv, torch.tensor([0, (0, 3, 8)[step % 3]], device=device)

    check(with_gradients(target.compile(fn, fullgraph=True)), with_gradients(fn), make_args, **MATMUL)


def test_attention_ignores_nan_in_hidden_slots(target):
    """Cache slots that the program masks out may hold NaN or infinity with no effect."""
    device = target.device

    def fn(q, keys, values, lengths):
        hidden = torch.arange(12, device=q.device) >= lengths[:, None]
        scores = (q @ keys.mT / 4).masked_fill(hidden[:, None], -INF)
        return scores.softmax(-1) @ values.masked_fill(hidden[..., None], 0)

    def make_args(step):
        lengths = [1 + step, 11 - step]
        keys, values = (torch.randn(2, 12, 16, device=device) for _ in range(2))
        for row, n in enumerate(lengths):
            keys[row, n:], values[row, n:] = NAN, (INF, NAN)[row]
        return torch.randn(2, 1, 16, device=device), keys, values, torch.tensor(lengths, device=device)

    check(target.compile(fn, fullgraph=True), fn, make_args, **MATMUL)


def test_attention_heads_tiled_or_interleaved(target):
    """Tiled key heads pair with other queries than interleaved ones, and both keep their meaning."""

    def fn(q, k, v):
        def tiled(x):
            return x[:, None].expand(1, 3, 2, 5, 16).reshape(1, 6, 5, 16)

        def interleaved(x):
            return x[:, :, None].expand(1, 2, 3, 5, 16).reshape(1, 6, 5, 16)

        pairs = (tiled, tiled), (interleaved, interleaved), (interleaved, tiled)
        return [F.scaled_dot_product_attention(q, f(k), g(v)) for f, g in pairs]

    def make_args(step):
        return tuple(torch.randn(1, heads, 5, 16, device=target.device) for heads in (6, 2, 2))

    with torch.no_grad():
        check(target.compile(fn, fullgraph=True), fn, make_args, **MATMUL)


def test_flex_attention_sees_captured_tensors_change(target):
    """Tensors that `score_mod` and `mask_mod` close over are read again on every call."""
    device = target.device
    slopes = torch.zeros(2, device=device)
    document = torch.zeros(16, dtype=torch.int64, device=device)
    mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], None, None, 16, 16, device=device)

    def fn(q, k, v):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask) + 1

    compiled, position = target.compile(fn, fullgraph=True), torch.arange(16, device=device)
    for step in range(CALLS):
        slopes.uniform_()
        document.copy_(position // (step + 3))
        q, k, v = (torch.randn(1, 2, 16, 16, device=device) for _ in range(3))
        scores = q @ k.mT / 2 + slopes[:, None, None] * (position - position[:, None])
        expected = scores.masked_fill(document[:, None] != document, -INF).softmax(-1) @ v + 1
        same(compiled(q, k, v), expected, f"call {step}", **MATMUL)


def test_sliding_window_cache_shifts_in_place(target):
    """A full window moves up by one slot a call, and attention reads it after the move."""
    device = target.device

    def fn(window, q, new):
        window.copy_(window.roll(-1, 2))
        window[:, :, -1:] = new
        return F.scaled_dot_product_attention(q, window, window)

    window = torch.randn(1, 2, 96, 16, device=device)
    reference, compiled = window.clone(), target.compile(fn, fullgraph=True)
    for step in range(CALLS):
        q, new = (torch.randn(1, 2, 1, 16, device=device) for _ in range(2))
        same(compiled(window, q, new), fn(reference, q, new), f"call {step}", **MATMUL)
        same(window, reference, f"window after call {step}", **EXACT)
