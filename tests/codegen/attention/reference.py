"""Attention in float64, and the comparison with it that eager sets the standard for."""

import math

import torch


def exact(q, k, v, score_mod=None, mask_mod=None):
    """The result, and each row's log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    at = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    scores = score_mod(scores, *at) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*at), -math.inf) if mask_mod else scores
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    return scores.softmax(-1).masked_fill(is_empty, 0) @ v, scores.logsumexp(-1).masked_fill(
        is_empty[..., 0], -math.inf
    )


def operands(device, dtype, batch, heads, kv_heads, queries, keys, size, value_size=None, kv_batch=None):
    shapes = [(batch, heads, queries, size)]
    shapes += [(kv_batch or batch, kv_heads, keys, last) for last in (size, value_size or size)]
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def assert_as_close(ours, eager, truth, what="result"):
    """Within twice eager's error. A float32 sum in another order may differ by a few units in the last place."""
    assert ours.dtype == eager.dtype and ours.shape == truth.shape
    error, allowed = ((x.double() - truth).norm().item() for x in (ours, eager))
    floor = 4 * torch.finfo(torch.float32).eps * truth.norm().item()
    assert error <= max(2 * allowed, floor), f"{what}: {error:.3g}, and eager's is {allowed:.3g}"


def templates(report):
    return [product.template for product in report.products]
