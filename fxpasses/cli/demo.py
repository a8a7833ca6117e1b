"""`fxpasses demo`: a small decoder, cut at its attention op, checked against eager and drawn."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxpasses.backend import backend, explain
from fxpasses.viz import DiagramError, render

WIDTH, HEADS, HIDDEN, VOCABULARY, MAX_LENGTH = 256, 4, 1024, 1024, 64
HEAD_WIDTH = WIDTH // HEADS
OPTIONS = {"split_ops": ["fxpasses_demo::attention"]}
CHECKED_STEPS = 8


@dataclass
class Request:
    """Host state that changes at every step. A CUDA graph would freeze it, so attention has to stay outside."""

    length: int = 0


REQUEST = Request()


@torch.library.custom_op("fxpasses_demo::attention", mutates_args=("cache", "out"))
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
    """Appends one token's key and value to the cache, and attends over all that it holds."""
    length = REQUEST.length
    cache[0, :, :, length], cache[1, :, :, length] = k, v
    keys, values = cache[:, :, :, : length + 1]
    out.copy_(F.scaled_dot_product_attention(q[:, :, None], keys, values)[:, :, 0])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-5), nn.RMSNorm(WIDTH, eps=1e-5)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.cache = nn.Buffer(torch.zeros(2, 1, HEADS, MAX_LENGTH, HEAD_WIDTH))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, (3, HEADS, HEAD_WIDTH)).unbind(1)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        out = torch.empty_like(q)
        attention(q, k, v, self.cache, out)
        x = x + self.proj(out.flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    """One step of a Llama-like model: a token and its position in, the next token's logits out."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, VOCABULARY, bias=False)
        angles = torch.outer(torch.arange(MAX_LENGTH), torch.logspace(0, -4, HEAD_WIDTH // 2))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, cos, sin = self.embed(token), self.cos[position, None], self.sin[position, None]
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


@torch.no_grad()
def run(output: Path, *, layers: int = 4, detail: str | None = None) -> bool:
    """Returns whether the compiled model matched eager."""
    on_gpu = torch.cuda.is_available()
    device, dtype, tolerance = ("cuda", torch.bfloat16, 3e-2) if on_gpu else ("cpu", torch.float32, 1e-4)
    print(f"Compiling a {layers}-layer decoder on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}.\n")
    torch.manual_seed(0)
    model = Decoder(layers).to(device, dtype)
    eager = copy.deepcopy(model)  # with a KV cache of its own
    steps = [(torch.randint(VOCABULARY, (1,)).to(device), torch.tensor([n]).to(device)) for n in range(CHECKED_STEPS)]

    REQUEST.length = 0
    report = explain(model, options=OPTIONS, fullgraph=True)(*steps[0])
    print(f"{report.plans[0]}\n\n{report}\n")

    fast = torch.compile(model, backend=backend, options=OPTIONS, fullgraph=True)  # type: ignore[arg-type]
    got, expected = _decode(fast, steps), _decode(eager, steps)
    error = float((got - expected).norm() / expected.norm())
    matches = error < tolerance
    print(f"{'Matches' if matches else 'DIFFERS FROM'} eager over {len(steps)} steps: relative error {error:.1e}.")

    if on_gpu:
        before, after = _microseconds(eager, steps[-1]), _microseconds(fast, steps[-1])
        print(f"A step takes {before:.0f} us eagerly and {after:.0f} us compiled: a speed-up of {before / after:.1f}x.")
    else:
        print("There is no GPU here, so nothing was captured or timed.")

    try:
        print(f"Wrote {render(report, output, detail=detail)}")
    except DiagramError as refusal:
        print(f"{refusal}\nWrote {render(report, output.with_suffix('.dot'), detail=detail)} instead.")
    return matches


def _decode(model: Callable[..., Tensor], steps: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Every step's logits. They are read only at the end, which also shows that no step overwrites an earlier one."""
    logits = []
    for length, inputs in enumerate(steps):
        REQUEST.length = length
        logits.append(model(*inputs))
    return torch.cat(logits).float()


def _microseconds(model: Callable[..., Tensor], inputs: tuple[Tensor, Tensor], calls: int = 50) -> float:
    """The time of one call, in the best of five rounds."""
    rounds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            model(*inputs)
        torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / calls * 1e6
