"""Packs a pretrained model's weights into 4 bits, in plain torch, and generates text through fxpasses.

    python examples/quantize.py                   # downloads SmolLM2-135M-Instruct, 270 MB
    python examples/quantize.py --random-weights  # needs no network

On a GPU, each product reads the packed bytes. On the CPU, ATen expands them.
"""

from __future__ import annotations

import argparse

import torch
import torch.nn.functional as F
from distilgpt2 import generate
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import fxpasses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FourBits(nn.Module):
    """Two weights a byte, with a scale and a lowest value for each 32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.detach().unflatten(1, (-1, 32))
        low, high = groups.aminmax(dim=2, keepdim=True)
        self.low, self.scale = nn.Buffer(low), nn.Buffer((high - low).clamp(min=1e-6) / 15)
        numbers = ((groups - low) / self.scale).round().clamp(0, 15).byte()
        self.packed = nn.Buffer(numbers[..., 0::2] | numbers[..., 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        numbers = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(2)
        return F.linear(x, (numbers * self.scale + self.low).flatten(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--random-weights", action="store_true", help="use a small untrained model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    if args.random_weights:
        torch.manual_seed(0)
        config = LlamaConfig(vocab_size=256, hidden_size=512, intermediate_size=1536, num_hidden_layers=2)
        tokenizer, model = None, AutoModelForCausalLM.from_config(config)
        prompt = torch.tensor([list(args.prompt.encode())])
    else:
        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
        prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    model = model.to(args.device, torch.bfloat16).eval()

    for name, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.set_submodule(name, FourBits(module))
    compiled = torch.compile(model, backend="fxpasses", fullgraph=True)

    tokens = generate(model, compiled, prompt.to(args.device), args.tokens)
    print(args.prompt + tokenizer.decode(tokens) if tokenizer else tokens)
    print(fxpasses.stats())


if __name__ == "__main__":
    main()
