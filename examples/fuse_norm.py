"""Fuses add + RMS norm + quantize into one custom op, in transformers' Llama with int8 products.

    python examples/fuse_norm.py

The model's code is not touched. The rewrite finds the three steps in its graph, where they span three modules.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import fxpasses


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (x / scale).round().to(torch.int8), scale


# The rewrite, from here to `FUSE`.
def add_norm_quantize(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    total = x + residual
    wide = total.float()
    normed = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return *quantize(normed), total


@torch.library.custom_op("example::add_norm_quantize", mutates_args=("out", "scale", "residual"))
def fused_op(out: Tensor, scale: Tensor, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    for target, result in zip((out, scale, residual), add_norm_quantize(x, residual, weight, eps)):
        target.copy_(result)  # a real one would launch a kernel of its own


def fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    out, scale = torch.empty_like(x, dtype=torch.int8), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    fused_op(out, scale, residual, x, weight, eps)
    return out, scale, residual


FUSE = fxpasses.rewrite(add_norm_quantize, fused, (torch.empty(2, 4, 8), torch.empty(2, 4, 8), torch.empty(8), 1e-5))


class Int8Linear(nn.Module):
    """Quantizes its input for each call, and its weight once."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.scale = map(nn.Buffer, quantize(linear.weight.detach()))

    def forward(self, x: Tensor) -> Tensor:
        numbers, scale = quantize(x)
        return (numbers.to(x.dtype) @ self.weight.to(x.dtype).T * scale * self.scale.T).to(x.dtype)


def int8_llama(layers: int = 4, eps: float = 1e-6) -> nn.Module:
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, rms_norm_eps=eps, use_cache=False))
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Int8Linear(module))
    return model.eval().requires_grad_(False)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokens = int8_llama().to(device, torch.bfloat16), torch.randint(256, (2, 16), device=device)
    options = {"passes": [FUSE]}
    print(fxpasses.explain(model, options=options)(tokens))
    logits, expected = torch.compile(model, backend="fxpasses", options=options)(tokens).logits, model(tokens).logits
    print(f"\nThe logits differ from eager's by {(logits - expected).norm() / expected.norm():.1e} of their norm.")


if __name__ == "__main__":
    main()
