"""Compiles the plans and the binaries of every range of sizes, and puts them into a file. `stored` reads them back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from fxpasses.compiler.compiled import CompiledGraph
from fxpasses.diagnostics.progress import progress
from fxpasses.errors import CompileError, NotStorable
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.helpers import COPY, FILL, SIZED_COPY
from fxpasses.executable.kernels import POINTER_ALIGNMENT, Source, Variant
from fxpasses.executable.literals import resolve
from fxpasses.executable.plans import Address
from fxpasses.executable.serial import to_bytes
from fxpasses.executable.stages import CallOp
from fxpasses.runtime.launching import is_wide
from fxpasses.runtime.ranges import Bounds, Ranges
from fxpasses.standalone.archive import Parts
from fxpasses.standalone.builds import Case
from fxpasses.standalone.fitting import custom_ops

LARGEST_TUNED = 4096  # of a size with no bound. Larger ones run the kernels of this one.
_MOST_RANGES = 128  # for a case. With more, neighbouring octaves share their kernels.

Kernel = tuple[Source, Variant]


def pack(cases: Mapping[Case, CompiledGraph], parts: Parts) -> dict[str, Any]:
    entries, ops = [], []
    binaries: dict[tuple[str, Variant], Any] = {}
    for case, compiled in cases.items():
        executable = _without_binaries(compiled.executable)
        head = parts.add("case.zip", to_bytes((case.guards, case.written, case.results, case.tokens)))
        entry = {"case": head, "executable": parts.add("executable.zip", to_bytes(executable))}
        ranges, kernels = [], dict[Kernel, None]()
        octaves = list(_octaves(compiled.ranges))
        for bounds in progress(octaves, "compiling ranges", len(octaves)):
            tops = {name: top for name, (_, top) in bounds.items()}
            plans = dict(compiled.ranges.source.plans_at(tops)) if compiled.ranges.source else {}
            others = {name: plan for name, plan in plans.items() if plan not in executable.plans}
            ranges.append({"tops": tops, "plans": parts.add("plans.zip", to_bytes(others))})
            kernels |= dict.fromkeys(_kernels(executable.with_plans(plans), bounds))
        if whole := executable.whole:
            kernels |= dict.fromkeys(_kernels(whole, {}))
        if kernels:
            compiled.kernels.prepare(kernels)
        binaries |= {(s.name, variant): compiled.kernels.binaries[s.name, variant] for s, variant in kernels}
        entries.append(entry | {"ranges": ranges})
        ops += [resolve(step.op) for step in executable.steps if isinstance(step, CallOp)]
        ops += [resolve(call.op) for each in executable.plans for call in each.calls]
    plan = parts.add("plan.json", next(iter(cases.values())).plan.to_json().encode())
    return {
        "plan": plan,
        "cases": entries,
        "binaries": parts.add("binaries.zip", _bytes(binaries)),
        "ops": custom_ops(ops),
    }


def _without_binaries(executable: Executable) -> Executable:
    whole = executable.whole and _without_binaries(executable.whole)
    return replace(executable, binaries={}, toolchain="", whole=whole)


def _bytes(binaries: Mapping[Any, Any]) -> bytes:
    try:
        return to_bytes(binaries)
    except CompileError as error:
        raise NotStorable(
            "its device's backend compiles kernels to objects that only pickle could store. Have `compile` return a "
            "Binary, or tuples of bytes, strings, numbers, Sources and Variants"
        ) from error


def _octaves(ranges: Ranges) -> Iterator[dict[str, Bounds]]:
    def rising(name: str) -> list[Bounds]:
        symbol, found = ranges.symbols[name], []
        largest = (ranges.capture_sizes or [LARGEST_TUNED])[-1] if symbol.high is None else symbol.high
        size = max(symbol.low or 1, 1)
        while size <= max(largest, symbol.traced or 0):
            found.append(ranges.octave(name, size))
            size = found[-1][1] + 1
        return found or [ranges.octave(name, symbol.traced or 0)]

    each = list(map(rising, ranges.sizes))
    while math.prod(map(len, each)) > _MOST_RANGES:
        longest = max(each, key=len)
        longest[:] = [(longest[max(i - 1, 0)][0], longest[i][1]) for i in range(len(longest) - 1, -1, -2)][::-1]
    return (dict(zip(ranges.sizes, bounds)) for bounds in product(*each))


def _kernels(executable: Executable, bounds: Mapping[str, Bounds]) -> Iterator[Kernel]:
    """Every variant that these sizes call for, given that each tensor from outside is aligned."""
    if any(plan.calls for plan in executable.plans):
        copies = (COPY, SIZED_COPY) if executable.needed_symbols else (COPY,)
        yield from ((copy, Variant(frozenset(loose))) for copy in copies for loose in ((), (0,), (1,)))
    if executable.needed_symbols and executable.plans:
        yield FILL, Variant()
    for plan, places in {(run.plan, tuple(run.places.items())): None for run in executable.runs}:
        starts = {buffer: start for buffer, (_, start) in places}
        for sizes, launch in product(_samples(plan.hints, bounds), plan.launches):
            at = partial(value_at, symbols=sizes)
            pointers = ((i, arg) for i, arg in enumerate(launch.args) if isinstance(arg, Address))
            try:
                odd = frozenset(
                    i for i, arg in pointers if (at(starts.get(arg.buffer, 0)) + at(arg.offset)) % POINTER_ALIGNMENT
                )
                yield launch.source, Variant(odd, is_wide(launch, at))
            except ZeroDivisionError:  # no call can have these sizes
                continue


def _samples(hints: Symbols, bounds: Mapping[str, Bounds]) -> Sequence[Symbols]:
    """Both ends of the range, and enough sizes below its top for an offset to take every alignment."""
    steps = range(POINTER_ALIGNMENT) if bounds else ()
    near_tops = ({name: max(top - step, low) for name, (low, top) in bounds.items()} for step in steps)
    lows = {name: low for name, (low, _) in bounds.items()}
    return [dict(sizes) for sizes in {tuple({**hints, **it}.items()) for it in (lows, *near_tops)}]
