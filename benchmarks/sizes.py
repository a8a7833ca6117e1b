"""Measures what it costs for one compile to serve every batch size: in time, in memory and in recordings.

For each model, ten sizes are timed against a static compile of each. Three processes then record the largest size
alone, and all ranges in rising and in random order, and check every call against eager.

    python -m benchmarks.sizes
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.contenders import ours
from benchmarks.harness import DEVICE, WRONG, Results, Row, Table, make_parser, names_from, reserved_mib
from benchmarks.wider_workloads import SERVED
from benchmarks.workers import Failure, Pool, Worker, take_turns
from benchmarks.workloads import Workload, bfloat16_decoder, decoder_inputs

WIDTH = 1024
STEPS = 30


class Blocks(nn.Module):
    """Residual MLPs with a cut in each."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + torch.ops.bench.exchange(block(x))
        return x


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[Tensor, ...]]
    cut: str
    timed: tuple[int, ...]  # most lie just above a range's top, where padding costs the most. The last is the largest.


MODELS = {
    "decoder": Model(
        lambda: bfloat16_decoder(256, SERVED),
        lambda n: decoder_inputs(n, SERVED["vocab"]),
        "bench::attention",
        (2, 5, 9, 17, 33, 65, 100, 129, 193, 256),
    ),
    "blocks": Model(
        lambda: Blocks().bfloat16(),
        lambda n: (torch.randn(n, WIDTH, dtype=torch.bfloat16),),
        "bench::exchange",
        (3, 20, 70, 150, 300, 520, 1100, 2100, 3000, 4000),
    ),
}


class Subject:
    def __init__(self, name: str, dynamic: bool) -> None:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self.spec, self.dynamic = MODELS[name], dynamic
        with torch.device(DEVICE):
            self.model = self.spec.build()
        self.model(*self.inputs(self.spec.timed[-1]))  # cuBLAS's workspace is not ours
        self.compiled = ours(Workload(self.model, tuple, (self.spec.cut,)))

    def inputs(self, size: int) -> tuple[Tensor, ...]:
        with torch.device(DEVICE):
            inputs = self.spec.inputs(size)
        for tensor in inputs if self.dynamic and size > 1 else ():
            torch._dynamo.mark_dynamic(tensor, 0)
        return inputs

    def microseconds(self, size: int) -> float:
        inputs, marks = [self.inputs(size) for _ in range(8)], []
        for steps in (8, STEPS):
            for step in range(steps):
                self.compiled(*inputs[step % 8])
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
        return (marks[1] - marks[0]) / STEPS * 1e6


_subject: Subject


def enter(name: str, dynamic: bool, sizes: list[int]) -> None:
    global _subject
    _subject = Subject(name, dynamic)
    for size in sizes:
        _subject.microseconds(size)


def timed(size: int) -> float:
    return _subject.microseconds(size)


def record(name: str, sizes: list[int]) -> Row:
    import fxpasses

    subject, errors = Subject(name, dynamic=True), torch.empty(len(sizes), device=DEVICE)
    before = reserved_mib()
    for call, size in enumerate(sizes):
        inputs = subject.inputs(size)
        actual, expected = subject.compiled(*inputs).float(), subject.model(*inputs).float()
        errors[call] = (actual - expected).norm() / expected.norm()
        del inputs, actual, expected
    stats = fxpasses.stats()
    partitions = (stats.replays + stats.uncaptured_runs) / len(sizes)
    figures = {"recordings": stats.captures / partitions, "uncaptured": stats.uncaptured_runs / partitions}
    return figures | {"reserved_mib": reserved_mib() - before, "worst_error": errors.max().item()}


def measure(name: str, args: argparse.Namespace, results: Results) -> None:
    sizes, rng = MODELS[name].timed, random.Random(0)
    calls = [rng.randint(1, sizes[-1]) if call % 2 else rng.choice(sizes) for call in range(args.calls)]
    orders = {"largest alone": [sizes[-1]] * 4, "rising, twice": sorted(calls[: args.calls // 2]) * 2, "random": calls}
    with Pool() as pool:
        elastic, static = pool.start(), {size: pool.start() for size in sizes}
        recorders = {order: pool.start() for order in orders}
        elastic.submit(enter, name, True, sizes)
        for size, worker in static.items():
            worker.submit(enter, name, False, [size])
        for order, worker in recorders.items():
            worker.submit(record, name, orders[order])
        rows = {o: results.add({"model": name, "order": o}, w.result(args.patience)) for o, w in recorders.items()}
        failures = {worker: worker.result(args.patience) for worker in (elastic, *static.values())}

        def take_turn(size: int, worker: Worker) -> float | Failure:
            return failures[worker] or worker.call(timed, size)

        table, ratios = Table(f"{name}, rows", [("static us", ".0f"), ("range us", ".0f"), ("ratio", ".2f")]), []
        for size in sizes:
            turns = take_turns(partial(take_turn, size), (static[size], elastic), args.rounds).values()
            if failure := next((times for times in turns if isinstance(times, Failure)), None):
                results.add({"model": name, "size": size}, failure)
                continue
            fixed, ranged = map(statistics.median, turns)
            ratios.append(ranged / fixed)
            results.add({"model": name, "size": size}, {"static_us": fixed, "range_us": ranged})
            table.line(str(size), fixed, ranged, ratios[-1])
        if ratios:
            print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")

    columns = [("recordings", ".1f"), ("uncaptured", ".1f"), ("MiB", ".0f"), ("x largest", ".2f"), ("error", ".1e")]
    table, largest = Table("for each partition", columns), rows["largest alone"].get("reserved_mib")
    for order, row in rows.items():
        reserved = row.get("reserved_mib")
        share = reserved / largest if reserved and largest else None
        table.line(order, row.get("recordings"), row.get("uncaptured"), reserved, share, row.get("worst_error"))


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--models", type=names_from(MODELS), default=list(MODELS))
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    results = Results(args.json)
    for name in args.models:
        measure(name, args, results)
    return int(results.exit_status or not all(row.get("worst_error", 0) < WRONG for row in results.rows))


if __name__ == "__main__":
    raise SystemExit(main())
