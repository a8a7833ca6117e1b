"""Times contenders on workloads, side by side on one GPU. Fails if fxpasses crashes or gives a wrong result.

Workloads run in heats that fit the card's memory. Every pair of a heat compiles in a process of its own, with empty
caches; then they take turns being timed, so that a drifting host slows all alike. Pairs compile side by side, so
cold-start seconds compare with one another but are longer than a compile that has the machine to itself: for those,
use --jobs 1 or benchmarks.startup. Tuning is disturbed by other compiles, so run a -tuned contender with --jobs 1.

    python -m benchmarks.race --workloads decode_1b_b1,chain --top 8 --json race.json
    python -m benchmarks.race --workloads int8_decode --contenders fxpasses-whole,inductor-cd-whole
"""

from __future__ import annotations

import argparse
import re
import statistics
import time
from collections import deque
from typing import NamedTuple

import torch

from benchmarks.catalog import CATALOG, GROUPS, WORKLOADS
from benchmarks.contenders import CAPTURED, CONTENDERS, LOADED, WHOLE
from benchmarks.entrant import Entrant, ask, enter
from benchmarks.harness import Results, Row, Table, add_jobs_option, fault, make_parser, names_from
from benchmarks.workers import CORES, Failure, Pool, Worker, take_turns

Pair = tuple[str, str]  # a workload and a contender

ROUNDS = 15
MOST_PROCESSES = 32  # in a heat, for the host's memory
OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC_FAILED")


def lineup(workload: str, contenders: list[str] | None) -> list[Pair]:
    """Those of the contenders that can run the workload, each once."""
    entry = CATALOG[workload]
    names = contenders or ["eager", *entry.contenders]
    names = [name if entry.cuts and not name.startswith("eager") else name.removesuffix(WHOLE) for name in names]
    names = [name for name in names if entry.cuts or name != CAPTURED]
    # `piecewise` needs cuts, and records one size only.
    names = [name for name in names if (entry.cuts and entry.one_size) or not name.startswith("piecewise")]
    return [(workload, name) for name in dict.fromkeys(names)]


def fits(pairs: list[Pair], gib: float) -> bool:
    return len(pairs) <= MOST_PROCESSES and sum(CATALOG[workload].gib for workload, _ in pairs) <= gib


def pack(lineups: list[list[Pair]], gib: float) -> list[list[Pair]]:
    """Puts each workload, with all its contenders, into the first heat that has room. The largest go first."""
    heats: list[list[Pair]] = []
    for pairs in sorted(filter(None, lineups), key=lambda pairs: -len(pairs) * CATALOG[pairs[0][0]].gib):
        if heat := next((heat for heat in heats if fits(heat + pairs, gib)), None):
            heat += pairs
        else:
            heats.append(list(pairs))
    return heats


def slowest_first(pair: Pair) -> tuple[bool, ...]:
    """An order for compiles in which the quick ones fill the cores beside the slow."""
    return pair[1] == "eager", "-cd" not in pair[1], not CATALOG[pair[0]].slow_to_compile


def compile_pair(pair: Pair) -> Row:
    enter(WORKLOADS[pair[0]], pair[1])
    return ask(Entrant.compile)


def run_heat(pairs: list[Pair], args: argparse.Namespace) -> dict[Pair, Row | Failure]:
    outcomes: dict[Pair, Row | Failure] = {}
    workers: dict[Pair, Worker] = {}

    def survives(pair: Pair, answer: object) -> bool:
        if isinstance(answer, Failure):
            outcomes[pair] = answer
            workers.pop(pair).stop()
        return pair in workers

    def time_round(pair: Pair) -> float | Failure:
        survives(pair, us := workers[pair].call(ask, Entrant.time_round))
        return us

    jobs = min(args.jobs, len(pairs)) if fits(pairs, args.memory) else 1
    with Pool(compile_threads=max(1, CORES // jobs)) as pool:
        start = time.monotonic()
        queue = deque(sorted(pairs, key=slowest_first))
        for pair, worker, row in pool.spread(compile_pair, queue, jobs, args.patience, reuse=False):
            workers[pair], outcomes[pair] = worker, row
            news = f"error {error_text(row)}" if survives(pair, row) else row.summary
            print(f"{time.monotonic() - start:4.0f} s  {' '.join(pair)}: {news}", flush=True)

        times = take_turns(time_round, [pair for pair in pairs if pair in workers], args.rounds)

        # The profiler is slow to start and slows all later launches, so it starts last, in every worker at once.
        for worker in workers.values():
            worker.submit(ask, Entrant.profile)
        for worker in workers.values():
            worker.result(60)
        for pair, worker in workers.items():
            profile = worker.call(ask, Entrant.profile)
            outcomes[pair] |= {"us": statistics.median(times[pair]), "us_min": min(times[pair])}
            outcomes[pair] |= {"profile_failed": profile.summary} if isinstance(profile, Failure) else profile
    return {pair: outcomes[pair] for pair in pairs}


def race(heats: list[list[Pair]], args: argparse.Namespace, results: Results) -> None:
    """A workload that runs out of memory beside others runs again, alone."""
    queue = deque(heats)
    while queue:
        pairs = queue.popleft()
        names = list(dict.fromkeys(workload for workload, _ in pairs))
        print(f"\nHeat of {', '.join(names)}; {len(queue)} to follow", flush=True)
        outcomes = run_heat(pairs, args)
        columns = [("us", ".0f"), ("GPU us", ".0f"), ("busy us", ".0f"), ("kernels", "d"), ("graphs", "d")]
        table = Table("", columns, label_width=36)
        for name in names:
            own = {pair: outcome for pair, outcome in outcomes.items() if pair[0] == name}
            if len(names) > 1 and any(isinstance(o, Failure) and OUT_OF_MEMORY.search(o.trace) for o in own.values()):
                print(f"{name} ran out of memory, and will run again alone", flush=True)
                queue.append(list(own))
                continue
            for pair, outcome in own.items():
                figures = outcome if isinstance(outcome, Failure) else outcome | {"fault": fault(outcome)}
                row = results.add({"workload": name, "contender": pair[1]}, figures)
                table.line(" ".join(pair), *map(row.get, ("us", "gpu_us", "busy_us", "kernels", "graphs")))
                if row.get("fault"):
                    print(f"    WRONG: {row['fault']}", flush=True)
                for kernel in row.get("top", [])[: args.top]:
                    print(f"    {kernel['us']:7.1f} us {kernel['count']:4}x  {kernel['name'][:70]}", flush=True)


class Standing(NamedTuple):
    label: str
    ours: Row
    peer: Row  # the fastest
    peers: dict[str, Row]

    @property
    def ratio(self) -> float:
        return self.peer["us"] / self.ours["us"]


def standings(rows: list[Row]) -> list[Standing]:
    """Each right result of fxpasses beside its peers': pieces with pieces, whole with whole, eager with both."""
    right = [row for row in rows if not fault(row)]
    found = []
    for ours in [row for row in right if row["contender"].removesuffix(WHOLE) in ("fxpasses", LOADED, CAPTURED)]:
        way = "captured" if ours["contender"] == CAPTURED else "whole" if ours["contender"].endswith(WHOLE) else ""
        peers = {
            name.removesuffix(WHOLE): row
            for row in right
            if row["workload"] == ours["workload"] and not is_ours(row)
            if (name := row["contender"]) == "eager" or name.endswith(WHOLE) == bool(way)
        }
        if peers:
            label = ours["workload"] + (way and f", {way}") + ", loaded" * ours["contender"].startswith(LOADED)
            found.append(Standing(label, ours, min(peers.values(), key=lambda row: row["us"]), peers))
    places = {name: i for i, name in enumerate(CATALOG)}
    return sorted(found, key=lambda standing: places[standing.ours["workload"]])


def is_ours(row: Row) -> bool:
    return row["contender"].startswith("fxpasses")


def error_text(row: Row) -> str:
    return "unchecked" if row["error"] is None else f"{row['error']:.1e}"


def print_standings(rows: list[Row]) -> None:
    columns = [("our us", ".0f"), ("eager us", ".0f"), ("peer us", ".0f"), ("best peer".rjust(17), "s")]
    columns += [("ratio", "#.3g"), ("error".rjust(9), "s"), ("cold s", ".1f"), ("Inductor's", ".1f")]
    columns += [("MiB", ".0f"), ("Inductor's", ".0f"), ("TB/s", ".2f")]
    table = Table("workload", columns, label_width=25)
    for standing in standings(rows):
        label, ours, peer, peers = standing
        speed = ours["us"], peers.get("eager", {}).get("us"), peer["us"], peer["contender"], standing.ratio
        costs = [row.get(figure) for figure in ("compile_s", "extra_mb") for row in (ours, peers.get("inductor", {}))]
        bandwidth = ours["weight_bytes"] / ours["us"] / 1e6 if "decode" in label and ours["weight_bytes"] else None
        table.line(label, *speed, error_text(ours), *costs, bandwidth)


def print_means(rows: list[Row]) -> None:
    if not (found := standings(rows)):
        return
    ratios = {it.label: it.ratio for it in found}
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"\n{len(found)} rows: geometric mean {mean:.2f}x the fastest peer, worst {ratios[worst]:.2f}x ({worst})")
    if starts := [it.ours["compile_s"] / it.peers["inductor"]["compile_s"] for it in found if "inductor" in it.peers]:
        print(
            f"Cold starts: geometric mean {statistics.geometric_mean(starts):.2f}x Inductor's, worst {max(starts):.2f}x"
        )


def conclude(rows: list[Row]) -> int:
    """Names the rows that did not simply match eager, and gives the exit status, which only ours decide."""
    print()
    for row in rows:
        name = f"{row['workload']} {row['contender']}"
        if problem := fault(row):
            print(f"{'FAILED' if is_ours(row) else 'Not counted'}: {name}: {problem}")
        elif row["error"] is None and is_ours(row):
            print(f"Finite, but not compared: {name}: {row['unchecked']}")
        elif "float32_error" in row:
            print(f"Rounding: {name}: {row['float32_error']:.1e} from float32, and eager {row['eager_error']:.1e}")
    return int(any(fault(row) for row in rows if is_ours(row)))


def main() -> int:
    parser = make_parser(__doc__)
    add_jobs_option(parser)
    known = names_from([*GROUPS, *WORKLOADS])
    parser.add_argument("--workloads", type=known, default=list(GROUPS), help="names, or the groups core and wider")
    parser.add_argument("--contenders", type=names_from(CONTENDERS), help="default: eager and each workload's own")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns that each pair is timed")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="list each pair's N longest kernels")
    parser.add_argument("--memory", type=float, metavar="GIB", help="what a heat may take (default: 95%% of the card)")
    args = parser.parse_args()
    names = dict.fromkeys(name for given in args.workloads for name in GROUPS.get(given, [given]))
    lineups = [lineup(name, args.contenders) for name in names]
    if not any(lineups):
        parser.error(f"{CAPTURED} runs only on workloads with cuts, and piecewise on those with cuts and one size")
    results = Results(args.json)
    args.memory = args.memory or 0.95 * torch.cuda.get_device_properties(0).total_memory / 2**30
    race(pack(lineups, args.memory), args, results)
    print_standings(results.rows)
    print_means(results.rows)
    return conclude(results.rows)


if __name__ == "__main__":
    raise SystemExit(main())
