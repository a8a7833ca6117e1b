"""Time `apply_partition_pass` against torch's `split_module`: python -m benchmarks.partitioning

`split_module` is handed its partition numbers ready-made, and only builds modules. Our time also covers finding the
cuts, scheduling, fingerprints, the plan and its verification. Both generate every submodule's code.
"""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.passes.split_module import split_module

from fxpasses.partition import apply_partition_pass

aten = torch.ops.aten
CUT = aten.neg.default
PERIOD = 20
SHAPES = ("chain", "branches")


def build(nodes: int, shape: str) -> fx.GraphModule:
    """A cut every 20 nodes. In "branches", each block also has work that could run in any earlier partition."""
    graph, mode = fx.Graph(), FakeTensorMode()
    x = source = graph.placeholder("x")
    with mode:
        source.meta["val"] = torch.empty(64, 64)

    def call(op: Any, *args: Any, size: tuple[int, ...] = (64, 64)) -> fx.Node:
        node = graph.call_function(op, args)
        with mode:
            node.meta["val"] = torch.empty(size)
        return node

    for _ in range(nodes // PERIOD):
        start = len(graph.nodes)
        if shape == "branches":
            side = call(aten.sum.default, call(aten.cos.default, source), size=())
            x = call(aten.add.Tensor, x, side)
        while len(graph.nodes) - start < PERIOD - 1:
            x = call(aten.sin.default, x)
        x = call(CUT, x)
    graph.output(x)
    return fx.GraphModule(torch.nn.Module(), graph)


def seconds(function: Callable[[], object]) -> float:
    """Processor time, which other work on the machine disturbs less than wall time."""
    gc.collect()
    start = time.process_time()
    function()
    return time.process_time() - start


def measure(shape: str, nodes: int, repeats: int) -> tuple[float, float, float]:
    """Seconds for `split_module`, for us, and for us on ten times the nodes."""
    gm = build(nodes, shape)
    numbers, cuts = {}, 0
    for node in gm.graph.nodes:
        numbers[node] = 2 * cuts + (node.target is CUT)
        cuts += node.target is CUT
    theirs, ours = [], []
    for _ in range(repeats):  # in turns, so that a busy spell slows both
        theirs.append(seconds(lambda: split_module(gm, gm, numbers.__getitem__, keep_original_order=True)))
        ours.append(seconds(lambda: apply_partition_pass(gm, [CUT])))
    large = build(10 * nodes, shape)
    return median(theirs), median(ours), seconds(lambda: apply_partition_pass(large, [CUT]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time apply_partition_pass against torch's split_module.")
    parser.add_argument("--nodes", type=int, default=10_000, help="the smaller size; the larger is ten times it")
    parser.add_argument("--repeats", type=int, default=5, help="runs at the smaller size; the median counts")
    parser.add_argument("--shape", choices=SHAPES, help="only this graph")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options.nodes:,} nodes, a cut every {PERIOD}")
    print(f"{'graph':10}{'split_module':>14}{'fxpasses':>10}{'ratio':>8}{'10x nodes':>12}{'growth':>8}")
    for shape in [options.shape] if options.shape else SHAPES:
        theirs, ours, large = measure(shape, options.nodes, options.repeats)
        print(f"{shape:10}{theirs:12.2f} s{ours:8.2f} s{ours / theirs:8.2f}{large:10.2f} s{large / ours:7.1f}x")


if __name__ == "__main__":
    main()
