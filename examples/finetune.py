"""Fine-tunes DistilGPT2 with the model, the clipping and the optimizer compiled, and compares its loss with eager's.

    python examples/finetune.py                   # downloads the pretrained model, 350 MB
    python examples/finetune.py --random-weights  # needs no network

It learns this project's README, or the file given with --text. On a GPU, each part of a step replays as a CUDA graph.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import fxpasses

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 65
TOLERANCE = 0.01  # of the loss


def train(model: GPT2LMHeadModel, tokens: torch.Tensor, steps: int, compile: Callable[..., Any]) -> list[float]:
    torch.manual_seed(0)
    weights, device = list(model.parameters()), tokens.device.type
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @compile
    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(batch[:, :-1], use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    @compile
    def update() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    losses = []
    for starts in torch.randint(len(tokens) - LENGTH + 1, (steps, BATCH)).tolist():
        loss = loss_of(torch.stack([tokens[start : start + LENGTH] for start in starts]))
        loss.backward()
        update()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md", help="a file in UTF-8")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--random-weights", action="store_true", help="use two layers of the architecture, untrained")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}. Name a text file in UTF-8.")

    if args.random_weights:
        model, tokens = GPT2LMHeadModel(GPT2Config(n_layer=2)), list(text.encode())
    else:
        model = GPT2LMHeadModel.from_pretrained(MODEL)
        tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    if len(tokens) < LENGTH or args.steps < 1:
        parser.error(f"it needs a text of at least {LENGTH} tokens, and at least one step")
    model, tokens = model.to(args.device).train(), torch.tensor(tokens, device=args.device)

    expected = train(copy.deepcopy(model), tokens, args.steps, lambda function: function)
    losses = train(model, tokens, args.steps, partial(torch.compile, backend="fxpasses"))

    print("step  fxpasses     eager")
    for step, (ours, eager) in enumerate(zip(losses, expected)):
        print(f"{step:4}  {ours:8.4f}  {eager:8.4f}")
    print(fxpasses.stats())
    follows = all(abs(ours - eager) <= TOLERANCE * eager for ours, eager in zip(losses, expected))
    print(f"The loss {'follows' if follows else 'strays from'} eager's.")
    return int(not follows)


if __name__ == "__main__":
    raise SystemExit(main())
