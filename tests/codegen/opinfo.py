"""Runs PyTorch's own OpInfo samples through the backend, and holds the results to `contract`.

    python -m tests.codegen.opinfo --device cuda --seconds 90 --json ops.json --markdown docs/ops.md
    python -m tests.codegen.opinfo --ops 'add,nn.functional.*_norm' --dtypes bfloat16 --gradients --dynamic

On the CPU, kernels run in Triton's interpreter. Every entry's first batch of samples goes first, so a run that is cut
short has seen them all. Everything runs in worker processes: a kernel may crash one, and importing the samples freezes
torch's backend flags for good.
"""

import argparse
import json
import random
import re
import time
from collections import Counter, deque
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

from benchmarks.workers import CORES, Failure, Pool

PAGE = Path(__file__).resolve().parents[2] / "docs" / "ops.md"
RESULTS = "## Results"  # what precedes this heading is prose, which a run leaves as it is
DTYPES = ["float32", "bfloat16", "int64", "bool"]
HOW_IT_RUNS = {
    "generated": "wholly in generated kernels",
    "views": "as views, with nothing to launch",
    "mixed": "in generated kernels and library calls or cuts",
    "library": "as library calls or cuts",
    "untested": "not at all: no sample is left",
}


@dataclass(frozen=True)
class Batch:
    """Some of an entry's shuffled samples, in which the dtypes take turns. They are compiled as one graph."""

    entry: str
    start: int
    stop: int
    args: argparse.Namespace


@dataclass
class Outcome:
    """What came of a batch, or of all of an entry's batches."""

    passed: int = 0
    magnified: int = 0  # of those, the ones that pass only with eager's error on nearby inputs
    rejected: list = field(default_factory=list)  # why, for each sample that has no result in eager
    untraceable: list = field(default_factory=list)  # the same for those that raise with no backend at all
    kernels: int = 0
    cuts: int = 0
    library_calls: set = field(default_factory=set)
    dtypes: set = field(default_factory=set)
    faults: list = field(default_factory=list)

    def add(self, other):
        self.passed += other.passed
        self.magnified += other.magnified
        self.rejected += other.rejected
        self.untraceable += other.untraceable
        self.kernels += other.kernels
        self.cuts += other.cuts
        self.library_calls |= other.library_calls
        self.dtypes |= other.dtypes
        self.faults += other.faults

    @property
    def how(self):
        if not self.passed:
            return "untested"
        if self.library_calls or self.cuts:
            return "mixed" if self.kernels else "library"
        return "generated" if self.kernels else "views"


def list_entries(args):
    from tests.codegen.opinfo_worker import catalogue

    return catalogue(args)


def run_batch(batch):
    from tests.codegen import opinfo_worker

    outcome = Outcome()
    return outcome, opinfo_worker.run_batch(batch, outcome)


def chosen_entries(supported, args):
    lowered = re.findall(r"^\| `(.+?)` \| (?:generated|mixed) ", PAGE.read_text(), re.MULTILINE) if args.lowered else []
    entries = [
        entry
        for entry in supported
        if any(fnmatchcase(entry, pattern) for pattern in args.ops) and (entry in lowered or not args.lowered)
    ]
    random.Random(args.seed).shuffle(entries)
    return entries[: args.entries]


def run(pool, args):
    """Returns each entry's outcome, and the number of entries with samples left when time ran out."""
    start = time.monotonic()
    workers = [pool.start() for _ in range(args.jobs)]
    for worker in workers:
        worker.submit(list_entries, args)
    supported = [worker.result(600) for worker in workers][0]
    if isinstance(supported, Failure):
        raise SystemExit(f"The samples could not be loaded: {supported.summary}\n{supported.trace}")
    outcomes = {entry: Outcome() for entry in chosen_entries(supported, args)}
    if not outcomes:
        raise SystemExit("No entry matches --ops and --dtypes.")

    batches_left, printed = Counter(outcomes.keys()), Counter()
    jobs, postponed = deque(Batch(entry, 0, args.batch, args) for entry in outcomes), deque()
    finished = pool.spread(run_batch, jobs, args.jobs, args.patience, deadline=start + args.seconds)
    for count, (batch, _, answer) in enumerate(finished, 1):
        if isinstance(answer, Failure):
            fault = {"kind": "crash", "call": f"batch from {batch.start}", "text": answer.summary}
            answer = Outcome(faults=[fault | {"trace": answer.trace}]), 0
        outcome, total = answer
        outcomes[batch.entry].add(outcome)
        for fault in outcome.faults:
            printed[batch.entry, fault["kind"]] += 1
            if printed[batch.entry, fault["kind"]] == 1:
                print("{kind}: {entry}({call}): {text}".format(entry=batch.entry, **fault), flush=True)
        if count % 200 == 0:
            print(f"{time.monotonic() - start:.0f} s: {count} batches done", flush=True)

        starts = range(args.batch, total, args.batch) if batch.start == 0 else ()
        batches_left[batch.entry] += len(starts) - 1
        queue = jobs if outcome.how in ("generated", "mixed") else postponed  # the ops that we lower go first
        queue.extend(replace(batch, start=first, stop=first + args.batch) for first in starts)
        while postponed and len(jobs) < args.jobs:
            jobs.append(postponed.popleft())
    return dict(sorted(outcomes.items(), key=lambda item: item[0].lower())), len(+batches_left)


def summary(outcomes):
    counts = Counter(outcome.how for outcome in outcomes.values())
    total = Outcome()
    for outcome in outcomes.values():
        total.add(outcome)
    faults = Counter(fault["kind"] for fault in total.faults)
    kinds = " ({})".format(", ".join(f"{kind}: {count}" for kind, count in faults.items())) if faults else ""
    lines = [
        f"Of {len(outcomes)} entries, {total.passed} samples match eager and {faults.total()} do not{kinds}.",
        f"{total.magnified} of the matches need eager's error on nearby inputs.",
        f"Left out are {len(total.rejected)} samples that eager rejects",
        f"and {len(total.untraceable)} that torch cannot trace.",
        "",
    ]
    return "\n".join(lines + [f"- {counts[how]} entries run {words}." for how, words in HOW_IT_RUNS.items()])


def markdown(outcomes, unfinished, args):
    where = "on a GPU" if args.device == "cuda" else "in Triton's interpreter"
    extent = "Not every sample was run." if unfinished or args.samples else "Every sample was run."
    scope = ", for the entries that reach generated kernels" * args.lowered
    lines = [
        (PAGE.read_text().partition(RESULTS)[0] if PAGE.exists() else "") + RESULTS,
        "",
        f"Measured {where} with torch {version('torch')}{scope}. {extent}",
        "",
        summary(outcomes),
        "",
        "| entry | runs as | dtypes | samples right | wrong | library calls |",
        "|---|---|---|---|---|---|",
    ]
    for entry, outcome in outcomes.items():
        if outcome.passed or outcome.faults:
            dtypes = ", ".join(dtype for dtype in args.dtypes if dtype in outcome.dtypes)
            calls = ", ".join(sorted({name.removeprefix("aten::").split(".")[0] for name in outcome.library_calls}))
            cells = f"`{entry}`", outcome.how, dtypes, outcome.passed, len(outcome.faults), calls
            lines.append("| {} |".format(" | ".join(map(str, cells))))
    return "\n".join(lines) + "\n"


def parse_arguments():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=CORES, help="worker processes (default: one a core)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--ops", type=names, default=["*"], help="entries' names or glob patterns, with commas between")
    parser.add_argument("--lowered", action="store_true", help="only entries with generated kernels in docs/ops.md")
    parser.add_argument("--dtypes", type=names, default=DTYPES)
    parser.add_argument("--gradients", action="store_true", help="compare gradients as well as results")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--in-place", action="store_true", help="run the ops' in-place forms")
    parser.add_argument("--layouts", action="store_true", help="give each tensor a random layout in memory")
    parser.add_argument("--build", action="store_true", help="on the CPU, also compile each kernel for sm_90")
    parser.add_argument("--entries", type=int, help="run only this many entries, drawn by the seed")
    parser.add_argument("--samples", type=int, help="the most samples an entry and dtype")
    parser.add_argument("--batch", type=int, default=4, help="samples in one compiled graph")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=60, help="seconds that one batch may take")
    parser.add_argument("--json", type=Path, help="write every fault and left-out sample to this file")
    parser.add_argument("--markdown", type=Path, help="write the table of ops to this file")
    return parser.parse_args()


def report(outcomes, unfinished, args):
    print(summary(outcomes))
    if unfinished:
        unseen = sum(outcome == Outcome() for outcome in outcomes.values())
        print(f"Time ran out with samples left in {unfinished} entries, {unseen} of them not begun.")
    if args.json:
        entries = {entry: {"how": outcome.how, **asdict(outcome)} for entry, outcome in outcomes.items()}
        args.json.write_text(json.dumps(entries, indent=1, default=sorted))
    if args.markdown:
        args.markdown.write_text(markdown(outcomes, unfinished, args))


def main():
    args = parse_arguments()
    with Pool(share_caches=True) as pool:
        outcomes, unfinished = run(pool, args)
        report(outcomes, unfinished, args)  # before the caches are removed, which is slow after a long run
    results = outcomes.values()
    return int(any(outcome.faults for outcome in results) or not any(outcome.passed for outcome in results))


if __name__ == "__main__":
    raise SystemExit(main())
