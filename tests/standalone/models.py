"""Models to save. Their op is in `ops`, which a process that loads them imports alone."""

import torch
from torch import nn
from torch.export import Dim

from tests.standalone.ops import attend

CUTS = ["standalone::attend"]
BATCH = {"tokens": {0: Dim("batch", min=1, max=8)}}


class Decoder(nn.Module):
    """It has cuts, caches that they write, a counter that kernels write, a tied weight and a constant."""

    def __init__(self, width=16, layers=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, width), nn.Linear(width, 32, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.cache, self.steps = nn.Buffer(torch.zeros(layers, 8, width)), nn.Buffer(torch.zeros(()))
        self.scale = nn.Buffer(torch.linspace(0.5, 1, width), persistent=False)

    def forward(self, tokens):
        self.steps.add_(1)
        x = self.embed(tokens) * self.scale
        for i, layer in enumerate(self.layers):
            x = x + attend(layer(x).tanh(), self.cache[i])
        return {"logits": self.head(x), "steps": self.steps * 2}


def tokens(batch, device="cpu"):
    return torch.randint(32, (batch,), device=device)
