"""Compile time at two sizes of deep, wide and densely connected graphs. It needs no GPU.

python -m benchmarks.scaling [--size 100] [--only cat,dense]
"""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.harness import names_from
from fxpasses.codegen.lower import decompositions
from fxpasses.compiler.assembly import assemble
from fxpasses.compiler.boundary import Boundary
from fxpasses.compiler.context import CompileContext
from fxpasses.compiler.describing import describe
from fxpasses.compiler.generation import PlanGenerator
from fxpasses.devices import InterpreterBackend
from fxpasses.executable.serial import to_bytes
from fxpasses.executable.verifier import verify_executable
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.options import Options
from fxpasses.partition import apply_partition_pass
from fxpasses.passes import simplify
from fxpasses.runtime.routine import write_routine
from fxpasses.runtime.sizing import SizedExecutable

GROWTH, LIMIT = 10, 15
CUT = "aten::cummax"

Model = tuple[Callable[..., Any], list[Tensor]]


class Timing(NamedTuple):
    nodes: int
    seconds: float


def rows(count: int) -> list[Tensor]:
    return [torch.empty(4, 64) for _ in range(count)]


def pointwise(size: int) -> Model:
    def model(x: Tensor) -> Tensor:
        for _ in range(2 * size):
            x = x.sin() * 1.5
        return x

    return model, rows(1)


def layers(size: int, cut: bool = False) -> Model:
    def model(x: Tensor, *weights: Tensor) -> Tensor:
        for weight in weights:
            y = (x * x.square().mean(-1, keepdim=True).rsqrt()) @ weight
            x = x + (y.cummax(0).values if cut else y).tanh()
        return x

    return model, [*rows(1), *(torch.empty(64, 64) for _ in range(size // 2))]


def cat(size: int) -> Model:
    return lambda *parts: torch.cat(parts, -1).softmax(-1), rows(size)


def branches(size: int) -> Model:
    return lambda x, *scales: [(x * scale).softmax(-1) for scale in scales], rows(size // 2 + 1)


def towers(size: int) -> Model:
    def model(x: Tensor, *weights: Tensor) -> Tensor:
        return torch.stack([(x @ weight).relu() for weight in weights]).sum(0)

    return model, [*rows(1), *(torch.empty(64, 64) for _ in range(size))]


def updates(size: int) -> Model:
    def model(*tensors: Tensor) -> list[Tensor]:
        weights, gradients = tensors[:size], tensors[size:]
        scale = torch.stack([gradient.square().sum() for gradient in gradients]).sum().rsqrt()
        return [weight.copy_(weight - gradient * scale) for weight, gradient in zip(weights, gradients)]

    return model, rows(2 * size)


def dense(size: int, reduces: bool = False) -> Model:
    """Each node reads the one before it, and any two of the earlier ones."""

    def model(x: Tensor) -> Tensor:
        rng, seen = random.Random(0), [x]
        for _ in range(size):
            y = seen[-1] * rng.choice(seen) + rng.choice(seen)
            seen.append(y - y.mean(rng.randrange(2), keepdim=True) if reduces else y.tanh())
        return seen[-1]

    return model, rows(1)


def skips(size: int) -> Model:
    """The second half reads the first in reverse, as a U-Net or a backward does."""

    def model(x: Tensor, weight: Tensor) -> Tensor:
        seen = [x]
        for _ in range(size // 2):
            seen.append((seen[-1] @ weight).tanh())
        x = seen.pop()
        while seen:
            x = (x * seen.pop()) @ weight
        return x

    return model, [*rows(1), torch.empty(64, 64)]


MODELS: dict[str, Callable[[int], Model]] = {
    "pointwise": pointwise,
    "layers": layers,
    "cut_layers": lambda size: layers(size, cut=True),
    "cat": cat,
    "branches": branches,
    "towers": towers,
    "updates": updates,
    "dense": dense,
    "dense_norms": lambda size: dense(size, reduces=True),
    "skips": skips,
}


def traced(name: str, size: int) -> torch.fx.GraphModule:
    model, inputs = MODELS[name](size)
    return make_fx(model, decompositions(), tracing_mode="fake")(*inputs)


def compile_graph(gm: torch.fx.GraphModule) -> None:
    """All of our own stages, from an ATen graph to the plan of a recording. Triton's compiler is not among them."""
    cuts, device = resolve_cuts([CUT]), torch.device("cpu")
    context = CompileContext.of(device, Options(interpret=True, cache=False), watched=False)
    simplify(gm, cuts)
    split: Any = apply_partition_pass(gm, cuts)
    plans = PlanGenerator(context, split).generate()
    executable = verify_executable(assemble(split, plans, device, Boundary(), context.target))
    to_bytes(executable)
    describe(executable, split.plan)
    assert write_routine(executable, InterpreterBackend(), frozenset(), labelled=False).code
    sized = SizedExecutable(executable, {}, context.kernels, None)
    assert sized.needs and all(len(run.sized.scratch().after) == len(run.sized.steps) for run in sized.runs.values())


def timed(name: str, size: int) -> Timing:
    gm = traced(name, size)
    nodes = len(gm.graph.nodes)
    gc.collect()
    gc.freeze()  # or a full collection, which walks all of torch, would land in some runs and not in others
    start = time.process_time()
    compile_graph(gm)
    seconds = time.process_time() - start
    gc.unfreeze()
    return Timing(nodes, seconds)


def one_round(name: str, size: int) -> tuple[Timing, Timing]:
    """The mean of the small compiles, and the large one that runs in their midst.

    A shared processor's speed drifts by up to 2x, so both sizes are timed over as many nodes, and side by side.
    """
    small = [timed(name, size) for _ in range(GROWTH // 2)]
    large = timed(name, size * GROWTH)
    small += [timed(name, size) for _ in range(GROWTH // 2)]
    return Timing(small[0].nodes, statistics.mean(timing.seconds for timing in small)), large


def measure(name: str, size: int, repeats: int) -> tuple[Timing, Timing]:
    """The round with the median growth."""
    timed(name, size)  # imports and tables that are filled once would flatter the growth
    rounds = [one_round(name, size) for _ in range(repeats)]
    return sorted(rounds, key=lambda pair: pair[1].seconds / pair[0].seconds)[repeats // 2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=50, help=f"of the smaller graph; the larger has {GROWTH}x that")
    parser.add_argument("--only", type=names_from(MODELS), default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| graph | nodes | seconds | nodes | seconds | growth |\n|---|---|---|---|---|---|")
    worst = 0.0
    for name in args.only:
        (few, short), (many, long) = measure(name, args.size, args.repeats)
        worst = max(worst, long / short)
        print(f"| {name} | {few} | {short:.2f} | {many} | {long:.2f} | {long / short:.1f}× |", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
