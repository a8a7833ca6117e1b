"""Measures what many batch sizes cost in GPU memory.

One process makes 10,000 calls over 200 sizes in random order, checks each against eager, and watches its reserved
memory. Two more record 50 sizes, and the largest of them alone.

    python -m benchmarks.sizes
"""

from __future__ import annotations

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.contenders import ours
from benchmarks.harness import DEVICE, WRONG, Results, Row, Table, make_parser, reserved_mib
from benchmarks.workers import Pool
from benchmarks.workloads import Workload

WIDTH = 1024
SIZES = range(20, 4001, 20)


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


def batch(size: int) -> Tensor:
    x = torch.randn(size, WIDTH, dtype=torch.bfloat16, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0)
    return x


def build() -> tuple[nn.Module, Callable[..., Tensor]]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = Blocks().to(DEVICE, torch.bfloat16)
    model(batch(max(SIZES)))  # cuBLAS's workspace is not ours
    return model, ours(Workload(model, tuple, ("bench::exchange",)))


def soak(calls: int) -> Row:
    import fxpasses

    model, compiled = build()
    errors, marks = torch.empty(calls, device=DEVICE), []
    for call, size in enumerate(random.Random(0).choices(SIZES, k=calls)):
        x = batch(size)
        actual, expected = compiled(x).float(), model(x).float()
        errors[call] = (actual - expected).norm() / expected.norm()
        del x, actual, expected
        if (call + 1) % max(1, calls // 10) == 0:
            stats = fxpasses.stats()
            counts = {"captures": stats.captures, "replays": stats.replays, "uncaptured_runs": stats.uncaptured_runs}
            marks.append({"calls": call + 1, **counts, "reserved_mib": torch.cuda.memory_reserved() / 2**20})
    return {"marks": marks, "worst_error": errors.max().item(), "wrong_calls": calls - int((errors < WRONG).sum())}


def record(sizes: list[int]) -> Row:
    import fxpasses

    _, compiled = build()
    before = reserved_mib()
    for size in sizes:
        for _ in range(3):
            compiled(batch(size))
    return {"reserved_mib": reserved_mib() - before, "captures": fxpasses.stats().captures}


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    args = parser.parse_args()
    results = Results(args.json)
    fifty = list(SIZES[3::4])
    parts = {
        "largest alone": (record, [max(fifty)]),
        "50 sizes, rising": (record, fifty),
        "50 sizes, shuffled": (record, random.Random(0).sample(fifty, len(fifty))),
        "soak": (soak, args.calls),
    }
    with Pool() as pool:
        workers = {name: pool.start() for name in parts}
        for name, worker in workers.items():
            worker.submit(*parts[name])
        rows = {name: results.add({"part": name}, worker.result(args.patience)) for name, worker in workers.items()}

    soaked, largest = rows.pop("soak"), rows["largest alone"].get("reserved_mib")
    table = Table("recordings", [("captures", "d"), ("reserved MiB", ".0f"), ("x largest", ".2f")])
    for name, row in rows.items():
        reserved = row.get("reserved_mib")
        table.line(name, row.get("captures"), reserved, reserved / largest if reserved and largest else None)
    if "marks" in soaked:
        table = Table("calls", [("captures", "d"), ("replays", "d"), ("uncaptured", "d"), ("reserved MiB", ".0f")])
        for mark in soaked["marks"]:
            table.line(str(mark["calls"]), *map(mark.get, ("captures", "replays", "uncaptured_runs", "reserved_mib")))
        print(f"{soaked['wrong_calls']} calls differ from eager; the worst error is {soaked['worst_error']:.1e}")
    return int(results.exit_status or soaked["wrong_calls"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
