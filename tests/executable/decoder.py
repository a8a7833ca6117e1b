"""A decoder's op and inputs. A process that only runs an Executable imports this, so it imports no compiler."""

import torch
import torch.nn.functional as F
from torch import Tensor

WIDTH, LAYERS = 16, 2

# The functions of torch.library import Dynamo when they are first called.
_library = torch.library.Library("decoder", "FRAGMENT")
_library.define("attend(Tensor q, Tensor cache, str layer) -> Tensor")
_library.impl("attend", lambda q, cache, layer: (q @ cache.t()).softmax(-1) @ cache, "CompositeExplicitAutograd")
_library.impl("attend", lambda q, cache, layer: torch.empty_like(q), "Meta")


def decode(x: Tensor, cache: Tensor, position: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    for layer, weight in enumerate(weights):
        q, k = F.linear(F.rms_norm(x, (WIDTH,)), weight).chunk(2, -1)
        cache.index_copy_(0, position, k.mean(0, keepdim=True))
        x = x + torch.ops.decoder.attend(q.contiguous(), cache, f"layer {layer}")
    return x * torch.tensor([1.0, -2.0] * (WIDTH // 2), device=x.device), x.sort().values


def inputs(rows, step, device):
    generator = torch.Generator().manual_seed(step)
    x, cache = (torch.randn(n, WIDTH, generator=generator) for n in (rows, 8))
    weights = torch.randn(LAYERS, 2 * WIDTH, WIDTH, generator=generator) / 4
    return [tensor.to(device, copy=True) for tensor in (x, cache, torch.tensor([step]), *weights)]
