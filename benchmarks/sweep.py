"""Compiles a layer and the head of each model family, attention, and narrow weights, for six cards with no GPU.

python -m benchmarks.sweep [--families gpt2,heads-80] [--rows 1,32] [--cards A10,H100] [--sample 20] [--json FILE]
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from benchmarks import families
from benchmarks.attention_variants import VARIANTS, variant
from benchmarks.families import FAMILIES
from benchmarks.formats import FORMATS
from benchmarks.harness import add_jobs_option, names_from
from fxpasses.cache.store import DiskStore
from fxpasses.compiler.context import CompileContext
from fxpasses.compiler.generation import PlanGenerator
from fxpasses.compiler.pipeline import Compiler
from fxpasses.devices import Binary, Source, Variant
from fxpasses.devices.offline import CARDS, OfflineBackend
from fxpasses.frontend import AtenGraph
from fxpasses.options import Options
from fxpasses.partition import apply_partition_pass
from fxpasses.passes import simplify


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype
    rows: tuple[int, ...]
    tf32: bool = False
    trains: bool = False


MODES = {
    # Both sides of each row count at which the heuristics change their tile or their template.
    "bf16": Mode(torch.bfloat16, (1, 2, 7, 16, 17, 32, 33, 64, 65, 128, 129, 200, 256, 512, 1023, 4096)),
    "fp16": Mode(torch.float16, (48,)),
    "fp32": Mode(torch.float32, (8,)),
    "tf32": Mode(torch.float32, (24,), tf32=True),
    "train": Mode(torch.bfloat16, (64, 2048), trains=True),
}

HEADS = {f"heads-{size}": size for size in (64, 80, 128, 256)}  # families that are attention alone
WEIGHTS = {f"weights-{name}": name for name in (*FORMATS, "both")}  # and one product; "both" has 8-bit operands
_QUERIES = (1, 8, 24, 48, 128, 2048, 4096)
_WEIGHT_ROWS = (1, 8, 16, 24, 32, 48, 64, 128, 4096)

_MOST_DECODED, _CACHE_LENGTH, _LONGEST = 200, 128, 512


class Offline(OfflineBackend):
    _one_at_a_time = threading.Lock()  # the sweep's processes fill the cores already

    def compile(self, source: Source, variant: Variant, device: torch.device) -> Binary:
        with self._one_at_a_time:
            return super().compile(source, variant, device)


@dataclass(frozen=True)
class Case:
    family: str
    mode: str
    rows: int
    card: str

    def __str__(self) -> str:
        return f"{self.family} {self.mode} M={self.rows} {self.card}"


@dataclass(frozen=True)
class Outcome:
    case: Case
    kernels: tuple[str, ...] = ()  # names, which are hashes of their text
    shared_memory: int = 0  # of its largest kernel
    gave_way: tuple[str, ...] = ()  # the choices that were refused once compiled, each with why
    error: str | None = None


def all_cases() -> list[Case]:
    shapes = [(name, rows) for name, mode in MODES.items() for rows in mode.rows]
    cases = [
        Case(family, *shape, card) for family in (*FAMILIES, *HEADS, *WEIGHTS) for shape in shapes for card in CARDS
    ]
    return [
        case
        for case in cases
        if case.family in FAMILIES or case.rows in (_QUERIES if case.family in HEADS else _WEIGHT_ROWS)
    ]


def sample(cases: Sequence[Case], count: int, seed: int) -> list[Case]:
    """Random cases, among which every family, card and mode appears before chance alone decides."""
    left, chosen = random.Random(seed).sample(cases, len(cases)), []
    seen: set[str] = set()
    while left and len(chosen) < count:
        chosen.append(case := max(left, key=lambda case: len({case.family, case.card, case.mode} - seen)))
        seen |= {case.family, case.card, case.mode}
        left.remove(case)
    return chosen


def _step(name: str, mode: Mode, rows: int) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """A decoder's few rows are a batch that decodes into a static cache. Other rows are whole sequences."""
    from transformers import StaticCache

    model = families.build(name, 1, mode.dtype, "meta").to_empty(device="cpu").train(mode.trains)  # no page is touched
    model.tie_weights()
    decodes = FAMILIES[name].is_decoder and not mode.trains and rows <= _MOST_DECODED
    length = 1 if decodes else max(n for n in range(1, _LONGEST + 1) if rows % n == 0)
    tokens = torch.zeros(rows // length, length, dtype=torch.long)
    arguments: dict[str, Any] = {"use_cache": decodes}
    if decodes:
        arguments["position_ids"] = torch.zeros_like(tokens)
        arguments["attention_mask"] = torch.ones(rows, _CACHE_LENGTH, dtype=torch.long)
        arguments["past_key_values"] = cache = StaticCache(config=model.config, max_cache_len=_CACHE_LENGTH)
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        heads = 1 if getattr(config, "multi_query", False) else heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        cache.early_initialization(rows, heads, width, mode.dtype, "cpu")
    if model.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = tokens.clone()

    def step(tokens: Tensor) -> Tensor:
        logits = model(tokens, **arguments).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten()) if mode.trains else logits

    return step, tokens


def _attention_step(name: str, mode: Mode, rows: int) -> tuple[Callable[[Tensor], Any], Tensor]:
    """Every variant of `flex_attention` or, if it does not train, two of them and each other form of attention."""
    batch, heads, keys = 2, 16, rows if rows == 128 else 4096
    names = VARIANTS if mode.trains else ("document", "soft_capped")
    variants = [variant(each, batch, heads, rows, keys, mode.dtype, "cpu") for each in names]
    masks = [v.mask_mod and flex.create_block_mask(v.mask_mod, batch, None, rows, keys, "cpu") for v in variants]
    sizes = (batch, heads, rows), (batch, heads // 4, keys), (batch, heads // 4, keys)
    q, k, v = (torch.empty(*size, HEADS[name], dtype=mode.dtype, requires_grad=mode.trains) for size in sizes)
    past = torch.tensor(0)

    def step(q: Tensor) -> list[Tensor]:
        results = [flex.flex_attention(q, k, v, x.score_mod, m, enable_gqa=True) for x, m in zip(variants, masks)]
        if mode.trains:  # float32 has the largest tiles
            return [*results, flex.flex_attention(q.float(), k.float(), v.float(), enable_gqa=True)]
        shown = torch.arange(keys) <= torch.arange(rows)[:, None] + past
        weights = (q[:, ::4] @ k.mT).masked_fill(~shown, torch.finfo(q.dtype).min).softmax(-1)
        return [*results, F.scaled_dot_product_attention(q, k, v, shown, enable_gqa=True), weights @ v]

    return step, q


def _weights_step(name: str, mode: Mode, rows: int) -> tuple[Callable[[Tensor], Any], Tensor]:
    """A gated MLP, in whose first kernel two products meet."""
    x, form = torch.empty(rows, 4096, dtype=mode.dtype, requires_grad=mode.trains), FORMATS.get(WEIGHTS[name])
    if form is None:
        (weight, scale), fp8 = FORMATS["int8"].make(4096, 4096, torch.float32, "cpu")[:2], torch.float8_e4m3fn

        def both(x: Tensor) -> Tensor:
            y = torch._int_mm(x.detach().to(torch.int8), weight.T) * scale.flatten()
            peak = y.abs().amax(1, keepdim=True)
            return x * torch._scaled_mm(
                (y / peak).to(fp8), weight.view(fp8).T, peak, scale.view(1, -1), None, None, y.dtype
            )

        return both, x
    up, down = form.make(4096, 4096, mode.dtype, "cpu"), form.make(4096, 2048, mode.dtype, "cpu")

    def step(x: Tensor) -> Tensor:
        gate, value = F.linear(x, form.expand(*up)).chunk(2, 1)
        return x + F.linear(F.silu(gate) * value, form.expand(*down))

    return step, x


class _Traced(Exception):
    """Ends the call before the model runs."""


def _ignore(*args: Any) -> None:
    pass


def partitioned(name: str, mode: Mode, rows: int) -> list[Any]:
    """The split modules of the forward, and of the backward if it trains. No card has had a say in them yet."""
    compiler, splits = Compiler(Options(), observer=_ignore), []  # with an observer, the backward is traced at once

    def stop(*args: Any) -> Any:
        raise _Traced

    def keep(graph: AtenGraph) -> Callable[..., Any]:
        simplify(graph.gm, compiler.cuts)
        splits.append(apply_partition_pass(graph.gm, compiler.cuts))
        return stop

    def backend(gm: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiler.trace(gm, inputs, keep)
        return stop

    step, tokens = (_attention_step if name in HEADS else _weights_step if name in WEIGHTS else _step)(name, mode, rows)
    torch.compiler.reset()
    on_any_device = mock.patch.object(flex, "_validate_device", _ignore)  # torch refuses the backward on the CPU
    with torch.set_grad_enabled(mode.trains), on_any_device, contextlib.suppress(_Traced):
        torch.compile(step, backend=backend, fullgraph=True, dynamic=False)(tokens)
    if name in HEADS and any(partition.is_cut for split in splits for partition in split.plan.partitions):
        raise RuntimeError("attention was cut, and not generated")
    if len(splits) != 1 + mode.trains:
        raise RuntimeError(f"{len(splits)} graphs were traced, and not {1 + mode.trains}")
    return splits


def _build(case: Case, splits: Sequence[Any], store: DiskStore) -> Outcome:
    device, backend = torch.device("cpu"), Offline(case.card, CARDS[case.card], MODES[case.mode].tf32)
    context = CompileContext(
        device, backend, Options(), backend.target(device), runs_kernels=True, store=store, table=None, passes_key=""
    )
    gave_way = []
    for split in splits:
        generator = PlanGenerator(context, split)
        generator.build()
        gave_way += [f"{tiling}: {why}" for tiling, why in generator.builder.selector.refused.items()]
    binaries = context.kernels.functions.values()
    largest = max(binary.shared_memory for binary in binaries)
    return Outcome(case, tuple(sorted(binary.name for binary in binaries)), largest, tuple(gave_way))


def _run_alike(cases: Sequence[Case], store: DiskStore) -> list[Outcome]:
    """Cases that differ only in their card, and so share a trace."""
    try:
        splits = partitioned(cases[0].family, MODES[cases[0].mode], cases[0].rows)
    except Exception:
        return [Outcome(case, error=traceback.format_exc()) for case in cases]
    outcomes = []
    for case in cases:
        try:
            outcomes.append(_build(case, splits, store))
        except Exception:
            outcomes.append(Outcome(case, error=traceback.format_exc()))
    return outcomes


def run(cases: Sequence[Case], folder: Path, jobs: int = 1) -> Iterator[Outcome]:
    """Outcomes as they come. The processes share their binaries through a disk cache in `folder`."""
    alike: dict[Case, list[Case]] = defaultdict(list)
    for case in cases:
        alike[replace(case, card="")].append(case)
    # Neighbours have kernels in common, which both would compile if they ran at once. So they are shuffled apart.
    groups = random.Random(0).sample(list(alike.values()), len(alike))
    groups.sort(key=lambda group: (not MODES[group[0].mode].trains, group[0].rows > _MOST_DECODED))  # longest first
    store = DiskStore(folder)
    if jobs == 1:
        for group in groups:
            yield from _run_alike(group, store)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for done in as_completed([pool.submit(_run_alike, group, store) for group in groups]):
            yield from done.result()


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = ["| card | cases | failed | distinct kernels | choices that gave way | most shared memory | limit |"]
    lines.append("|---|---|---|---|---|---|---|")

    def counts(some: Sequence[Outcome]) -> str:
        kernels = {(outcome.case.card, name) for outcome in some for name in outcome.kernels}
        failed, gave_way = sum(o.error is not None for o in some), sum(len(o.gave_way) for o in some)
        return f"{len(some)} | {failed} | {len(kernels)} | {gave_way}"

    for name, card in CARDS.items():
        if some := [outcome for outcome in outcomes if outcome.case.card == name]:
            most = max(outcome.shared_memory for outcome in some)
            lines.append(f"| {name} (sm_{card.arch}) | {counts(some)} | {most} | {card.shared_memory} |")
    return "\n".join([*lines, f"| all | {counts(outcomes)} | | |"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    rows = sorted({count for mode in MODES.values() for count in mode.rows})
    for flag, known in (
        ("families", [*FAMILIES, *HEADS, *WEIGHTS]),
        ("modes", [*MODES]),
        ("rows", rows),
        ("cards", [*CARDS]),
    ):
        parser.add_argument(f"--{flag}", type=names_from(known), default=known, help=", ".join(map(str, known)))
    parser.add_argument("--sample", type=int, metavar="N", help="run only N of the cases")
    parser.add_argument("--seed", type=int, default=0)
    add_jobs_option(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every case's outcome")
    args = parser.parse_args(argv)
    cases = [
        case
        for case in all_cases()
        if case.family in args.families and case.mode in args.modes and case.rows in args.rows
        if case.card in args.cards
    ]
    cases = cases if args.sample is None else sample(cases, args.sample, args.seed)
    if not cases:
        parser.error("no case is left to run")

    outcomes, start = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")  # or gigabytes would stay in the user's cache
        for outcome in run(cases, Path(folder, "binaries"), args.jobs):
            outcomes.append(outcome)
            note = "FAILED" if outcome.error else f"{len(outcome.kernels)} kernels, {len(outcome.gave_way)} gave way"
            at = f"[{len(outcomes)}/{len(cases)}, {time.perf_counter() - start:.0f} s]"
            print(f"{at} {outcome.case}: {note}", file=sys.stderr, flush=True)
    if args.json:
        args.json.write_text(json.dumps([asdict(outcome) for outcome in outcomes], indent=1))
    failures = [outcome for outcome in outcomes if outcome.error]
    for outcome in failures:
        print(f"FAILED {outcome.case}\n{outcome.error}")
    print(summary(outcomes))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
