"""A decoder with narrow weights, in the forms in which people write them."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload, decode

# A quarter of an 8B model's layers.
EIGHT_B = {"layers": 8, "vocab": 32000, "width": 4096, "hidden": 14336, "heads": 32, "kv_heads": 8}


class Int8(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        w = linear.weight.detach().float()
        scale = w.abs().amax(1) / 127
        self.q, self.scale = nn.Buffer((w / scale[:, None]).round().to(torch.int8)), nn.Buffer(scale.bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.q.to(x.dtype)) * self.scale


class Int4(nn.Module):
    """Two weights a byte and a scale for each 128, in plain torch ops."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        w = linear.weight.detach().float().unflatten(1, (-1, 128))
        scale = w.abs().amax(2, keepdim=True) / 7
        q = ((w / scale).round() + 8).to(torch.uint8).flatten(1)
        self.q, self.scale = nn.Buffer(q[:, 0::2] | q[:, 1::2] << 4), nn.Buffer(scale.bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        q = torch.stack((self.q & 15, self.q >> 4), -1).view(len(self.q), -1, 128)
        return F.linear(x, ((q.to(x.dtype) - 8) * self.scale).flatten(1))


class Tinygemm(nn.Module):
    """The same 4-bit weights through torch's hand-written kernel: the peer for `Int4`."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        plain = Int4(linear)
        self.q = nn.Buffer(torch.ops.aten._convert_weight_to_int4pack(plain.q << 4 | plain.q >> 4, 8))
        self.scale = nn.Buffer(torch.cat((plain.scale, torch.zeros_like(plain.scale)), 2).transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aten._weight_int4pack_mm(x, self.q, 128, self.scale)


class Fp8(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        w = linear.weight.detach().float()
        scale = w.abs().amax(1, keepdim=True) / 448
        self.q, self.scale = nn.Buffer((w / scale).to(torch.float8_e4m3fn)), nn.Buffer(scale.T.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-8) / 448
        narrow = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(narrow, self.q.T, scale, self.scale, out_dtype=x.dtype)


def quantized(kind: Callable[[nn.Linear], nn.Module] | None, batch: int = 1) -> Workload:
    workload = decode(batch, EIGHT_B)
    if kind:
        model = workload.model
        for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
            model.set_submodule(name, kind(model.get_submodule(name)))
    return workload
