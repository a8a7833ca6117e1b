"""The patterns that models are made of, for the tests that count kernels or read their machine code."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x, scale):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * scale


def residual_rms_norm(x, residual, scale):
    total = x + residual
    return rms_norm(total, scale), total


def layer_norm(x, scale, bias):
    return F.layer_norm(x, x.shape[-1:], scale, bias)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def pairs_of_shorts(x, y):
    """LLVM adds these two at a time."""
    return x.view(torch.int16) + y.view(torch.int16) + 3


def pooled_and_back(x):
    settings = (3, 2), 2, 1, (1, 2)
    pooled, places = F.max_pool2d(x, *settings, return_indices=True)
    return torch.ops.aten.max_pool2d_with_indices_backward(torch.ones_like(pooled), x, *settings, False, places)


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@torch.library.custom_op("programs::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).contiguous()


attend.register_fake(lambda q, k, v: q.new_empty(q.shape))


def decoder_layer(x, cos, sin, first_scale, second_scale, q, k, v, o, gate, up, down):
    normed = rms_norm(x, first_scale)
    q, k, v = (F.linear(normed, weight).view(len(x), -1, 1, len(cos)) for weight in (q, k, v))
    x = x + F.linear(attend(rotary(q, cos, sin), rotary(k, cos, sin), v).flatten(1), o)
    return x + F.linear(gated(rms_norm(x, second_scale), gate, up), down)


def decoder_shapes(batch, width, head, kv, hidden):
    attention = (width, width), (kv, width), (kv, width), (width, width)
    mlp = (hidden, width), (hidden, width), (width, hidden)
    return (batch, width), (head,), (head,), (width,), (width,), *attention, *mlp
