"""Times matrix products in bfloat16, with their epilogues, under the default choice of template.

Products with a long K run against Inductor's max-autotune. The projections of decoders run against Inductor's
default, which is cuBLAS and then one kernel for whatever cuBLAS's own epilogue cannot do.

    python -m benchmarks.matmul --only split-k
    python -m benchmarks.matmul --only '1b .* M=16$' --tuned
"""

from __future__ import annotations

import re
import statistics

import torch.nn.functional as F
from torch import Tensor

from benchmarks.gputime import Case, Comparison, make_case_parser, randn, time_cases
from benchmarks.harness import Results, Row
from benchmarks.kernels import swiglu
from benchmarks.quantized_workloads import EIGHT_B
from benchmarks.workloads import LLAMA_1B, SMOL_135M

SPLIT_K_SHAPES = [
    (16, 16, 32768),
    (32, 32, 32768),
    (64, 64, 8192),
    (64, 64, 262144),
    (128, 128, 65536),
    (256, 256, 65536),
]
DECODERS = {"135m": SMOL_135M, "1b": LLAMA_1B, "8b": EIGHT_B}
ROWS = (1, 4, 16, 64, 256, 2048)


def biased_relu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return (a @ b + bias).relu()


def project(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def project_and_add(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    return residual + F.linear(x, weight)


def project_and_gate(x: Tensor, weight: Tensor) -> Tensor:
    return swiglu(F.linear(x, weight))


def split_k_inputs(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return randn(m, k), randn(k, n), randn(n)


def projection_inputs(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return randn(m, k), randn(n, k) / k**0.5


def residual_inputs(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return *projection_inputs(m, n, k), randn(m, n)


def projections(model: str, shape: dict[str, int]) -> list[Case]:
    width, hidden = shape["width"], shape["hidden"]
    qkv_width = width + 2 * shape["kv_heads"] * width // shape["heads"]
    layers = {
        "qkv": (project, projection_inputs, qkv_width, width),
        "out": (project_and_add, residual_inputs, width, width),
        "gate_up": (project_and_gate, projection_inputs, 2 * hidden, width),
        "down": (project_and_add, residual_inputs, width, hidden),
    }
    return [
        Case(f"{model} {name} M={m}", function, make_inputs, (m, n, k))
        for name, (function, make_inputs, n, k) in layers.items()
        for m in ROWS
    ]


SPLIT_K = [Case("split-k {}x{}x{}".format(*sizes), biased_relu, split_k_inputs, sizes) for sizes in SPLIT_K_SHAPES]
PROJECTIONS = [case for model, shape in DECODERS.items() for case in projections(model, shape)]


def print_gains_from_tuning(timed: dict[Case, dict[str, Row]]) -> None:
    gains = {
        case.name: rows["fxpasses"]["us"] / rows["fxpasses-tuned"]["us"]
        for case, rows in timed.items()
        if "us" in rows["fxpasses"] and "us" in rows["fxpasses-tuned"]
    }
    if gains:
        mean = statistics.geometric_mean(gains.values())
        print(f"The default choice takes {mean:.2f}x the time of the tuned one (geometric mean). The largest gaps:")
        for name in sorted(gains, key=gains.__getitem__, reverse=True)[:8]:
            print(f"  {gains[name]:.2f}x  {name}")


def main() -> int:
    parser = make_case_parser(__doc__)
    parser.add_argument("--tuned", action="store_true", help="also time autotune=True")
    args = parser.parse_args()
    split_k, sweep = Comparison("split-k", "inductor-tuned"), Comparison("projections", "inductor")
    comparisons = dict.fromkeys(SPLIT_K, split_k) | dict.fromkeys(PROJECTIONS, sweep)
    ours = ["fxpasses", "fxpasses-tuned"] if args.tuned else ["fxpasses"]
    cases = {case: [table.peer, *ours] for case, table in comparisons.items() if re.search(args.only, case.name)}
    if not cases:
        parser.error(f"no case matches {args.only!r}")

    results, timed = Results(args.json), {}
    for case, rows in time_cases(cases, args, results):
        comparisons[case].add(case, rows)
        timed[case] = rows
    split_k.summarize()
    sweep.summarize()
    if args.tuned:
        print_gains_from_tuning(timed)
    return int(results.exit_status or split_k.missing + sweep.missing > 0)


if __name__ == "__main__":
    raise SystemExit(main())
