"""Times small programs by their GPU time alone.

Calls over rotating inputs are captured into one CUDA graph, so that the host's cost is left out and the inputs come
from memory, not from the L2 cache. Programs compile in parallel workers, and then take turns being timed.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import (
    DEVICE,
    WRONG,
    Results,
    Row,
    Table,
    add_jobs_option,
    make_parser,
    relative_error,
    serialize_inductor_tuning,
    serialize_our_tuning,
)
from benchmarks.workers import CORES, Failure, Pool, take_turns

ROTATED_BYTES = 192 << 20  # three times the largest L2 cache of a Hopper card
MOST_COPIES = 256
FEWEST_CALLS = 8
REPLAYS, TURNS = 9, 4

COMPILERS: dict[str, dict[str, Any]] = {
    "eager": {"disable": True},
    "inductor": {},
    "inductor-tuned": {"mode": "max-autotune-no-cudagraphs"},
    "fxpasses": {"backend": "fxpasses"},
    "fxpasses-tuned": {"backend": "fxpasses", "options": {"autotune": True}},
}


@dataclass(frozen=True)
class Case:
    """`function(*make_inputs(*sizes))`. With `backward`, only its backward is timed."""

    name: str
    function: Callable[..., Tensor]
    make_inputs: Callable[..., tuple[Tensor, ...]]
    sizes: tuple[int, ...]
    backward: bool = False


Job = tuple[Case, str]  # a case and a compiler


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def inputs_of(case: Case) -> list[Tensor]:
    torch.manual_seed(0)
    return [x.requires_grad_(x.requires_grad and case.backward) for x in case.make_inputs(*case.sizes)]


def gradients(output: Tensor, inputs: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
    # A replay reads the saved activations again, so the backward may neither free nor overwrite them.
    return torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream, retain_graph=True)


@cache
def worker_stream() -> torch.cuda.Stream:
    """Sets a worker up. All of its work goes on one side stream: a backward runs on the stream of its forward."""
    import fxpasses  # noqa: F401  (a source tree has no entry point)

    serialize_inductor_tuning()
    serialize_our_tuning()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    return torch.cuda.Stream()


@cache
def compiled(job: Job) -> Callable[..., Tensor]:
    case, compiler = job
    with torch.cuda.stream(worker_stream()):
        function = torch.compile(case.function, fullgraph=True, dynamic=False, **COMPILERS[compiler])
        inputs = inputs_of(case)
        output = function(*inputs)
        if case.backward:
            gradients(output, inputs, torch.randn_like(output))
    torch.cuda.synchronize()
    return function


def prepare(job: Job) -> None:
    compiled(job)
    torch.cuda.empty_cache()


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """The replays queue up behind one another, so the host's delay in launching them is not timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for _ in range(2):
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3


def measure(job: Job) -> Row:
    case, function, stream = job[0], compiled(job), worker_stream()
    with torch.cuda.stream(stream):
        inputs = inputs_of(case)
        count = min(max(2, -(-ROTATED_BYTES // sum(x.nbytes for x in inputs))), MOST_COPIES)
        copies = [[x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in range(count)]
        calls = [copies[i % count] for i in range(max(count, FEWEST_CALLS))]

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            outputs = [function(*arguments) for arguments in calls]
        microseconds = replay_microseconds(graph)
        expected = case.function(*inputs)
        if not case.backward:
            return {"us": microseconds / len(calls), "error": relative_error(outputs[-1], expected)}

        upstreams = [torch.randn_like(output) for output in outputs]
        backward = torch.cuda.CUDAGraph()
        with torch.cuda.graph(backward, stream=stream):
            grads = [gradients(*arguments) for arguments in zip(outputs, calls, upstreams)]
        microseconds = replay_microseconds(backward)
        errors = torch.tensor(list(map(relative_error, grads[-1], gradients(expected, inputs, upstreams[-1]))))
        return {"us": microseconds / len(calls), "error": errors.max().item()}


def measure_and_release(job: Job) -> Row:
    row = measure(job)
    torch.cuda.empty_cache()
    return row


def _overall(turns: list[Row] | Failure) -> Row | Failure:
    if isinstance(turns, Failure):
        return turns
    return {"us": statistics.median(turn["us"] for turn in turns), "error": turns[-1]["error"]}


def time_cases(
    cases: dict[Case, list[str]], args: argparse.Namespace, results: Results
) -> Iterator[tuple[Case, dict[str, Row]]]:
    """Yields each case, in order, with a row for each of its compilers."""
    jobs = [(case, compiler) for case, compilers in cases.items() for compiler in compilers]
    with Pool(compile_threads=max(1, CORES // min(args.jobs, len(jobs)))) as pool:
        # Tuners take longest, since they take turns at the GPU, so they start first.
        queue = deque(sorted(jobs, key=lambda job: job[1] != "inductor-tuned"))
        prepared = {job: outcome for job, *outcome in pool.spread(prepare, queue, args.jobs, args.patience)}

        def take_turn(job: Job) -> Row | Failure:
            worker, failure = prepared[job]
            if not failure and not worker.alive:  # another job took it down, so this one compiles again
                prepared[job][0] = worker = (pool.alive or [pool.start()])[0]
            return failure or worker.call(measure_and_release, job, seconds=args.patience)

        for case, compilers in cases.items():
            # A card's clock follows its recent load, so the order alternates.
            turns = take_turns(take_turn, [(case, name) for name in compilers], TURNS, alternate=True)
            labels = {name: {"case": case.name, "compiler": name} for name in compilers}
            yield case, {name: results.add(labels[name], _overall(turns[case, name])) for name in compilers}


class Comparison:
    """A table of fxpasses beside a peer, which ends in the geometric mean and the worst of the ratios."""

    def __init__(self, title: str, peer: str) -> None:
        self.title, self.peer = title, peer
        self.ratios: dict[str, float] = {}
        self.missing = 0
        self.table: Table | None = None

    def add(self, case: Case, rows: dict[str, Row]) -> None:
        columns = [(f"{self.peer} us", ".1f"), ("our us", ".1f"), ("ratio", ".2f"), ("error", ".0e")]
        self.table = self.table or Table(self.title, columns, label_width=28)
        peer, ours, error = rows[self.peer].get("us"), rows["fxpasses"].get("us"), rows["fxpasses"].get("error")
        if peer and ours and error < WRONG:
            self.ratios[case.name] = peer / ours
        else:
            self.missing += 1
        self.table.line(case.name, peer, ours, self.ratios.get(case.name), error)

    def summarize(self) -> None:
        if self.ratios:
            worst = min(self.ratios, key=self.ratios.__getitem__)
            mean = statistics.geometric_mean(self.ratios.values())
            print(f"{self.title}: geometric mean {mean:.2f}x {self.peer}, worst {self.ratios[worst]:.2f}x ({worst})")
        if self.missing:
            print(f"{self.title}: {self.missing} cases failed or were wrong, and have no ratio")


def make_case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(description)
    add_jobs_option(parser)
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the cases whose names match")
    return parser


def compare(description: str | None, title: str, peer: str, cases: Sequence[Case]) -> int:
    """A whole benchmark of fxpasses beside one peer, from the command line to the exit status."""
    parser = make_case_parser(description)
    args = parser.parse_args()
    chosen = {case: [peer, "fxpasses"] for case in cases if re.search(args.only, case.name)}
    if not chosen:
        parser.error(f"no case matches {args.only!r}")
    results, comparison = Results(args.json), Comparison(title, peer)
    for case, rows in time_cases(chosen, args, results):
        comparison.add(case, rows)
    comparison.summarize()
    return int(comparison.missing > 0)
