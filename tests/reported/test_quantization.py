"""Quantizing and unpacking give exactly eager's numbers."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.comparing import EXACT, check
from tests.reported.support import INF, MATMUL, NAN


def test_int8_rounds_ties_to_even_and_saturates(target):
    """Quantizing divides, rounds halves to even and clamps, to exactly eager's integers."""
    device = target.device

    def fn(x, scale):
        return (x / scale).round().clamp(-128, 127).to(torch.int8)

    def make_args(step):
        scale = torch.tensor([[0.25], [0.1], [3.0], [0.7]], device=device) * (step + 1)
        halves = torch.arange(-140, 140, device=device) + 0.5
        return torch.cat([halves, torch.tensor([INF, -INF, 1e30], device=device)]) * scale, scale

    check(target.compile(fn, fullgraph=True), fn, make_args)


def test_fp8_casts_match_at_the_edges(target):
    """Casts to fp8 treat overflow, ties, subnormals and NaN as this version of eager does."""
    device = target.device

    def fn(x, scale):
        return [(x * scale).to(dtype).float() for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]

    def make_args(step):
        edges = [0, 2**-10, 2**-9, 3 * 2**-10, 2**-17, 1.0625, 1.1875, 448, 464, 480, 61440, 1e6, INF, NAN]
        x = torch.tensor(edges, device=device)
        return torch.cat([x, -x]), torch.tensor(2.0 ** (step % 3 - 1), device=device)

    check(target.compile(fn, fullgraph=True), fn, make_args, **EXACT)


def test_int4_weights_unpack_with_their_sign(target):
    """Nibbles sign-extended by int8 shifts, and scaled by group, feed a matrix product."""
    device = target.device

    def fn(x, packed, scales):
        nibbles = torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(1)
        weight = (nibbles.view(8, 4, 16) * scales[..., None]).flatten(1)
        return F.linear(x, weight), nibbles

    def make_args(step):
        packed = (torch.randperm(256, device=device) - 128).to(torch.int8).view(8, 32)
        return torch.randn(2, 64, device=device), packed, torch.rand(8, 4, device=device) / 8

    check(target.compile(fn, fullgraph=True), fn, make_args, **MATMUL)


def test_quantized_weights_are_reloaded(target):
    """New int8 weights and scales are used, whether they are copied in or assigned."""
    device = target.device

    class Int8Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(-128, 128, (5, 16), dtype=torch.int8, device=device))
            self.register_buffer("scale", torch.rand(5, device=device) / 128)

        def forward(self, x):
            return F.linear(x, self.weight.to(x.dtype)) * self.scale

    model = Int8Linear()
    compiled = target.compile(model, fullgraph=True)
    for assign in (False, False, True, False):
        model.load_state_dict(Int8Linear().state_dict(), assign=assign)
        check(compiled, model, lambda step: (torch.randn(1, 16, device=device),), calls=3, **MATMUL)
