"""Times products with narrow weights on an 8B decoder's shapes, by GPU time.

Few rows are compared with our own product of bfloat16 weights, and 2,048 rows with Inductor on the same format.

    python -m benchmarks.quantized [--only 'int4 .* M=1$'] [--json FILE]
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.formats import FORMATS
from benchmarks.gputime import Case, Comparison, make_case_parser, randn, time_cases
from benchmarks.harness import DEVICE, WRONG, Results, Table

SHAPES = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
FEW_ROWS, MANY_ROWS = (1, 16, 32), 2048


@dataclass(frozen=True)
class Linear:
    """`name` is a format's, "bf16", or "scaled_mm", which has fp8 on both sides."""

    name: str

    def __call__(self, x: Tensor, *weight: Tensor) -> Tensor:
        if self.name == "scaled_mm":
            return torch._scaled_mm(x, weight[0].T, *weight[1:], out_dtype=torch.bfloat16)
        return F.linear(x, FORMATS[self.name].expand(*weight) if self.name in FORMATS else weight[0])


@dataclass(frozen=True)
class Operands:
    name: str

    def __call__(self, rows: int, outputs: int, length: int) -> tuple[Tensor, ...]:
        if self.name in FORMATS:
            return randn(rows, length), *FORMATS[self.name].make(outputs, length, torch.bfloat16, DEVICE)
        operands = randn(rows, length), randn(outputs, length)
        if self.name == "bf16":
            return operands
        scales = (torch.rand(size, device=DEVICE) for size in ((rows, 1), (1, outputs)))
        return *(x.to(torch.float8_e4m3fn) for x in operands), *scales


def _case(name: str, shape: str, rows: int) -> Case:
    return Case(f"{name} {shape} M={rows}", Linear(name), Operands(name), (rows, *SHAPES[shape]))


def main() -> int:
    parser = make_case_parser(__doc__)
    args = parser.parse_args()
    names, cases = [*FORMATS, "scaled_mm"], {}
    for shape, rows in ((shape, rows) for rows in FEW_ROWS for shape in SHAPES):
        if chosen := [case for name in names if re.search(args.only, (case := _case(name, shape, rows)).name)]:
            cases |= {case: ["fxpasses"] for case in (_case("bf16", shape, rows), *chosen)}
    many = (_case(name, "qkv", MANY_ROWS) for name in names)
    cases |= {case: ["inductor", "fxpasses"] for case in many if re.search(args.only, case.name)}
    if not cases:
        parser.error(f"no case matches {args.only!r}")

    results, comparison, failed, plain = Results(args.json), Comparison("many rows", "inductor"), 0, None
    table = Table("few rows", [("our us", ".1f"), ("bf16 / ours", ".2f"), ("TB/s", ".2f"), ("error", ".0e")], 28)
    for case, rows in time_cases(cases, args, results):
        name, (_, outputs, length), us = case.name.split()[0], case.sizes, rows["fxpasses"].get("us")
        plain = us if name == "bf16" else plain
        if "inductor" in rows:
            comparison.add(case, rows)
        elif us and plain and rows["fxpasses"]["error"] < WRONG:
            bits = FORMATS[name].bits if name in FORMATS else 16 if name == "bf16" else 8
            table.line(case.name, us, plain / us, outputs * length * bits / 8e6 / us, rows["fxpasses"]["error"])
        else:
            failed += 1
            table.line(case.name, us, None, None, rows["fxpasses"].get("error"))
    comparison.summarize()
    return int(failed + comparison.missing > 0)


if __name__ == "__main__":
    raise SystemExit(main())
