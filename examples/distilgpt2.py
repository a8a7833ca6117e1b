"""Generates text with transformers' DistilGPT2 through fxpasses, and checks that the tokens equal eager's.

    python examples/distilgpt2.py                   # downloads the pretrained model, 350 MB
    python examples/distilgpt2.py --random-weights  # needs no network

On a GPU, each decoding step replays as a CUDA graph. On the CPU, the same partitions run with ATen.
"""

from __future__ import annotations

import argparse

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, StaticCache

import fxpasses

MODEL = "distilbert/distilgpt2"


@torch.no_grad()
def generate(model: GPT2LMHeadModel, step: torch.nn.Module, prompt: torch.Tensor, count: int) -> list[int]:
    """Greedy decoding. `model` reads the prompt and `step` each later token, always with the same shapes."""
    cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    tokens = [model(prompt, past_key_values=cache).logits[:, -1].argmax(-1, keepdim=True)]
    while len(tokens) < count:
        tokens.append(step(tokens[-1], past_key_values=cache).logits[:, -1].argmax(-1, keepdim=True))
    return torch.cat(tokens, 1)[0].tolist()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", default="The best way to make a program faster is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--random-weights", action="store_true", help="use the same architecture, untrained")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    if args.random_weights:
        torch.manual_seed(0)
        # With the usual small weights, an untrained model repeats one token whatever it has read.
        tokenizer, model = None, GPT2LMHeadModel(GPT2Config(n_layer=6, initializer_range=0.1))
        prompt = torch.tensor([list(args.prompt.encode())])
    else:
        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), GPT2LMHeadModel.from_pretrained(MODEL)
        prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    model, prompt = model.to(args.device).eval(), prompt.to(args.device)

    compiled = torch.compile(model, backend="fxpasses", fullgraph=True)
    tokens, expected = (generate(model, step, prompt, args.tokens) for step in (compiled, model))

    print(args.prompt + tokenizer.decode(tokens) if tokenizer else tokens)
    print(fxpasses.stats())
    print(f"All {len(tokens)} tokens equal eager's." if tokens == expected else f"Eager's tokens differ: {expected}")
    return int(tokens != expected)


if __name__ == "__main__":
    raise SystemExit(main())
