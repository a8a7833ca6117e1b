"""Times contenders on workloads, side by side on one GPU.

Every pair compiles in a process of its own, with empty caches; then they take turns being timed, so that a drifting
host slows all alike. Pairs compile side by side, so cold-start seconds compare with one another but are longer than a
compile that has the machine to itself: for those, use --jobs 1 or benchmarks.startup. Tuning is disturbed by other
compiles, so run a -tuned contender with --jobs 1.

    python -m benchmarks.race --workloads decode_1b_b1,chain --top 8 --json race.json
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import deque

from benchmarks.contenders import CONTENDERS
from benchmarks.entrant import Entrant, ask, enter
from benchmarks.harness import Results, Row, Table, add_jobs_option, make_parser, names_from
from benchmarks.workers import CORES, Failure, Pool, Worker
from benchmarks.workloads import WORKLOADS

Pair = tuple[str, str]  # a workload and a contender

ROUNDS = 15
# `piecewise` needs cuts, and records one size only.
PIECEWISE_WORKLOADS = ("decode_135m_b1", "decode_1b_b1", "decode_1b_b16", "towers", "chain")
# These go first, so that the quick compiles fill the cores beside them.
SLOW_TO_COMPILE = ("hf_llama_decode", "decode_varying", "train_llama", "resnet50_b1", "decode_135m_b1")


def compile_pair(pair: Pair) -> Row:
    enter(WORKLOADS[pair[0]], pair[1])
    return ask(Entrant.compile)


def race(pairs: list[Pair], args: argparse.Namespace, results: Results) -> None:
    rows: dict[Pair, Row] = {}
    workers: dict[Pair, Worker] = {}

    def survives(pair: Pair, answer: object) -> bool:
        if isinstance(answer, Failure):
            results.add({"workload": pair[0], "contender": pair[1]}, answer)
            workers.pop(pair).stop()
        return pair in workers

    with Pool(compile_threads=max(1, CORES // min(args.jobs, len(pairs)))) as pool:
        start = time.monotonic()
        queue = deque(sorted(pairs, key=lambda pair: pair[0] not in SLOW_TO_COMPILE))
        for pair, worker, row in pool.spread(compile_pair, queue, args.jobs, args.patience, reuse=False):
            workers[pair] = worker
            if survives(pair, row):
                rows[pair] = row
                print(
                    f"{time.monotonic() - start:4.0f} s  compiled {' '.join(pair)}, error {row['error']:.1e}",
                    flush=True,
                )

        times: dict[Pair, list[float]] = {pair: [] for pair in workers}
        for _ in range(args.rounds):
            for pair in [pair for pair in pairs if pair in workers]:
                if survives(pair, us := workers[pair].call(ask, Entrant.time_round)):
                    times[pair].append(us)

        # The profiler is slow to start and slows all later launches, so it starts last, in every worker at once.
        for worker in workers.values():
            worker.submit(ask, Entrant.profile)
        for worker in workers.values():
            worker.result(60)

        table = Table("", [("us", ".0f"), ("GPU us", ".0f"), ("kernels", "d"), ("graphs", "d")], label_width=30)
        for pair in [pair for pair in pairs if pair in workers]:
            row = rows[pair] | {"us": statistics.median(times[pair]), "us_min": min(times[pair])}
            profile = workers[pair].call(ask, Entrant.profile)
            row |= {"profile_failed": profile.summary} if isinstance(profile, Failure) else profile
            results.add({"workload": pair[0], "contender": pair[1]}, row)
            table.line(" ".join(pair), *map(row.get, ("us", "gpu_us", "kernels", "graphs")))
            for kernel in row.get("top", [])[: args.top]:
                print(f"    {kernel['us']:7.1f} us {kernel['count']:4}x  {kernel['name'][:70]}")


def standings(rows: list[Row]) -> list[tuple[Row, Row]]:
    """For each workload on which both finished, the row of fxpasses and that of the fastest peer."""
    finished = [row for row in rows if "us" in row]
    pairs = []
    for ours in finished:
        peers = [r for r in finished if r["workload"] == ours["workload"] and not r["contender"].startswith("fxpasses")]
        if ours["contender"] == "fxpasses" and peers:
            pairs.append((ours, min(peers, key=lambda row: row["us"])))
    return pairs


def print_standings(rows: list[Row]) -> None:
    columns = [("our us", ".0f"), ("peer us", ".0f"), ("best peer", "s"), ("ratio", ".2f"), ("error", ".1e")]
    columns += [("cold s", ".1f"), ("Inductor's", ".1f"), ("MiB", ".0f"), ("Inductor's", ".0f"), ("TB/s", ".2f")]
    table = Table("workload", columns, label_width=15)
    for ours, peer in standings(rows):
        name = ours["workload"]
        inductor = next((row for row in rows if (row["workload"], row["contender"]) == (name, "inductor")), {})
        speed = ours["us"], peer["us"], peer["contender"], peer["us"] / ours["us"]
        costs = [row.get(figure) for figure in ("compile_s", "extra_mb") for row in (ours, inductor)]
        bandwidth = ours["weight_bytes"] / ours["us"] / 1e6 if "decode" in name else None
        table.line(name, *speed, ours["error"], *costs, bandwidth)


def main() -> int:
    parser = make_parser(__doc__)
    add_jobs_option(parser)
    parser.add_argument("--workloads", type=names_from(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--contenders", type=names_from(CONTENDERS), default=["inductor", "piecewise", "fxpasses"])
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns that each pair is timed")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="list each pair's N longest kernels")
    args = parser.parse_args()
    pairs = [
        (workload, contender)
        for workload in args.workloads
        for contender in args.contenders
        if workload in PIECEWISE_WORKLOADS or not contender.startswith("piecewise")
    ]
    if not pairs:
        parser.error(f"piecewise runs only on {', '.join(PIECEWISE_WORKLOADS)}")
    results = Results(args.json)
    race(pairs, args, results)
    print_standings(results.rows)
    return results.exit_status


if __name__ == "__main__":
    raise SystemExit(main())
