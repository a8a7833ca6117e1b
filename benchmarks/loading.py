"""Times a new process from `load` to its first result, beside Inductor's warm start and AOTInductor's package.

One process for each contender builds its file or fills its caches. Then each has a new process and the machine to
itself, with the model's weights already on the card. Ours pays for its import too.

    python -m benchmarks.loading --workload decode_1b_b1
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive._package import AOTICompiledModel

from benchmarks.catalog import WORKLOADS
from benchmarks.contenders import inductor, load, save
from benchmarks.entrant import Entrant, one_by_one
from benchmarks.harness import Results, Row, Table, fault, make_parser


def package(entrant: Entrant, path: Path) -> None:
    """AOTInductor's file, with the weights left out as ours are."""
    program = torch.export.export(entrant.workload.model, entrant.inputs[0])
    settings = {"aot_inductor.package_constants_in_so": False}
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)


def unpack(entrant: Entrant, path: Path) -> Callable[..., Any]:
    """By the C++ loader. `aoti_load_package` first probes the CPU in new processes, which can take half a minute."""
    model = AOTICompiledModel(torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1))
    weights = dict([*entrant.module.named_parameters(), *entrant.module.named_buffers()])
    needed = {name: weights[name] for name in model.get_constant_fqns()}
    model.load_constants(needed, check_full_update=True, user_managed=True)
    return model


def prepare(name: str, path: Path, entrant: Entrant) -> Row:
    if name == "inductor":
        return entrant.compile()
    save(entrant.workload, path) if name == "fxpasses" else package(entrant, path)
    return {"file_mib": path.stat().st_size / 2**20}


def first_result(name: str, path: Path, entrant: Entrant) -> Row:
    starts = {
        "inductor": partial(inductor, entrant.workload),
        "aotinductor": partial(unpack, entrant, path),
        "fxpasses": partial(load, entrant.workload, path),
    }
    start = time.perf_counter()
    entrant.run = starts[name]()
    entrant.steps(1)
    return {"first_s": time.perf_counter() - start} | entrant.check()


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="decode_1b_b1")
    args = parser.parse_args()
    results, names = Results(args.json), ("inductor", "aotinductor", "fxpasses")
    rows: dict[str, Row] = {name: {} for name in names}
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.pt2" if name == "aotinductor" else f"{name}.fxp") for name in names}
        jobs = {(f.__name__, name): partial(f, name, paths[name]) for f in (prepare, first_result) for name in names}
        for turn, name, figures in one_by_one(WORKLOADS[args.workload], jobs, args.patience):
            rows[name] |= results.add({"turn": turn, "contender": name}, figures)
    table = Table(args.workload, [("first result s", ".3f"), ("of Inductor's", ".2f"), ("file MiB", ".1f"), ("", "s")])
    for name, row in rows.items():
        own, theirs = row.get("first_s"), rows["inductor"].get("first_s")
        table.line(name, own, own / theirs if own and theirs else None, row.get("file_mib"), fault(row) or "")
    return int(bool(fault(rows["fxpasses"])))


if __name__ == "__main__":
    raise SystemExit(main())
