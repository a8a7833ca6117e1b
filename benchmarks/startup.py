"""Times cold and warm starts, and how the time to compile grows with a model's depth.

A start runs from `torch.compile` to the end of the warm-up. Each has the machine to itself and a new process; a
warm one finds the caches that the cold one left. At each depth, the report's phases show our share of the total.

    python -m benchmarks.startup --parts starts
"""

from __future__ import annotations

import argparse
import time
from collections import deque
from dataclasses import asdict

import torch

from benchmarks.catalog import WORKLOADS
from benchmarks.entrant import Entrant, one_by_one
from benchmarks.harness import DEVICE, Results, Row, Table, make_parser, names_from
from benchmarks.workers import CORES, Pool
from benchmarks.workloads import SMOL_135M, decode

PARTS = ("starts", "depth")
DEPTHS = (16, 160)


def compile_and_count(entrant: Entrant) -> Row:
    row = entrant.compile()
    import fxpasses  # only now, so that a start of ours pays for the import

    return row | asdict(fxpasses.stats())


def compare_starts(args: argparse.Namespace, results: Results) -> None:
    jobs = {(start, name): compile_and_count for start in ("cold", "warm") for name in ("inductor", "fxpasses")}
    columns = [("inductor s", ".1f"), ("our s", ".1f"), ("ours / theirs", ".2f"), ("lowered", "d"), ("hits", "d")]
    table, seconds = Table(args.workload, columns), {}
    for start, name, figures in one_by_one(WORKLOADS[args.workload], jobs, args.patience):
        row = results.add({"start": start, "contender": name}, figures)
        seconds[name] = row.get("compile_s")
        if name == "fxpasses":
            theirs, ours = seconds.values()
            ratio = ours / theirs if ours and theirs else None
            table.line(start, theirs, ours, ratio, row.get("partitions_lowered"), row.get("cache_hits"))


def explain_decoder(layers: int) -> Row:
    import fxpasses

    with torch.device(DEVICE):
        workload = decode(1, SMOL_135M | {"layers": layers})
        inputs = workload.make_inputs()
    start = time.perf_counter()
    with torch.no_grad():
        report = fxpasses.explain(workload.model, options={"split_ops": list(workload.split_ops)})(*inputs)
    return {"total_s": time.perf_counter() - start, "phases": report.seconds, **asdict(fxpasses.stats())}


def compare_depths(args: argparse.Namespace, results: Results) -> None:
    with Pool() as pool:
        table = Table("layers", [("total s", ".1f"), ("lowered", "d"), ("kernels", "d"), ("seconds by phase", "s")])
        jobs, at_once = deque(args.layers), max(1, CORES // 4)
        for layers, _, figures in pool.spread(explain_decoder, jobs, at_once, args.patience, reuse=False):
            row = results.add({"layers": layers}, figures)
            phases = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in row.get("phases", {}).items())
            table.line(str(layers), *map(row.get, ("total_s", "partitions_lowered", "kernels_compiled")), phases)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", type=names_from(PARTS), default=PARTS)
    parser.add_argument("--workload", choices=WORKLOADS, default="decode_1b_b1")
    parser.add_argument("--layers", type=int, nargs="+", default=DEPTHS, help="depths of the 135M decoder to compile")
    args = parser.parse_args()
    results = Results(args.json)
    if "starts" in args.parts:
        compare_starts(args, results)
    if "depth" in args.parts:
        compare_depths(args, results)
    return results.exit_status


if __name__ == "__main__":
    raise SystemExit(main())
