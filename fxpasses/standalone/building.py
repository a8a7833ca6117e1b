"""A build that compiles: it traces a case when sizes need one, and all the cases and ranges that a file should hold."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.aot_metadata import written_inputs
from fxpasses.compat.exported import fresh_trace, outside_any_trace
from fxpasses.compat.probing import private_apis_for
from fxpasses.compiler.compiled import CompiledGraph
from fxpasses.compiler.describing import describe
from fxpasses.compiler.pipeline import Compiler
from fxpasses.compiler.report import GraphRecord
from fxpasses.devices import DeviceBackend
from fxpasses.devices.offline import OfflineBackend
from fxpasses.errors import InputError
from fxpasses.executable.formulas import Symbols
from fxpasses.executable.interface import Interface, all_hold
from fxpasses.frontend.absent_cards import as_on_a_card
from fxpasses.frontend.flattening import copy_of
from fxpasses.frontend.moving import move
from fxpasses.frontend.retracing import Retracing
from fxpasses.frontend.tracing import AtenGraph
from fxpasses.options import Options
from fxpasses.standalone.archive import Parts
from fxpasses.standalone.builds import Build, Case
from fxpasses.standalone.fitting import circumstances
from fxpasses.standalone.packing import LARGEST_TUNED, pack

_MOST_CASES, _MOST_PROBES = 16, 4096


class LiveBuild(Build):
    def __init__(
        self,
        gm: fx.GraphModule,
        interface: Interface,
        weights: Sequence[Tensor],
        device: torch.device,
        backend: DeviceBackend,
        options: Options,
    ) -> None:
        super().__init__()
        self.gm, self.interface, self.weights, self.device = gm, interface, weights, device
        self.compiler = Compiler(options, None, backend)
        self.is_absent = isinstance(backend, OfflineBackend)
        self.backend, self.compiled = backend, dict[Case, CompiledGraph]()
        self.circumstances: list[dict[str, Any]] = []  # of each case, since settings may change in between
        self.seconds: dict[str, float] = {}
        self.graph = cache(self._moved_graph)  # type: ignore[method-assign]

    @private_apis_for("compiling exported programs")
    def add_case(self, sizes: Symbols) -> Case:
        compiler, found, start = self.compiler, [], time.perf_counter()
        compiler.started = start

        def compile_graph(graph: AtenGraph) -> CompiledGraph:
            found.append((written_inputs(len(inputs)), compiler.compile_graph(graph)))
            return found[0][1]

        with fresh_trace() as mode, as_on_a_card() if self.is_absent else nullcontext():
            traced = Retracing(self.gm, self.interface, self.weights, self.device, sizes, mode)
            compiler.trace(traced.gm, inputs := traced.inputs(), compile_graph)
            guards = traced.guards()
        if not found:
            raise InputError("The program moves a tensor's memory, with `set_` or `resize_`. Use `copy_` instead.")
        ((written, compiled),) = found
        tokens = len(compiled.executable.inputs) - len(inputs)
        assert written is not None and all_hold(guards, sizes), guards
        self.cases.append(case := Case(guards, tuple(sorted(written)), traced.results, tokens, lambda: compiled))
        self.compiled[case] = compiled
        passes = (compiler.passes.key or "unknown") if compiler.passes else ""
        self.circumstances.append(
            circumstances(self.backend, self.device, compiler.options, compiler.cuts.reasons, passes)
        )
        self.seconds = self.seconds or {"compile": time.perf_counter() - start}
        return case

    def _moved_graph(self) -> fx.GraphModule:
        move(gm := copy_of(self.gm), self.interface.device, self.device)
        gm.recompile()
        return gm

    def record(self) -> GraphRecord:
        compiled = self.compiled[self.cases[0]]
        executable, plan = compiled.executable, compiled.plan
        code = describe(executable, plan, self.compiler.options.capture_sizes)
        facts = bool(executable.target), self.seconds, compiled.passes
        return GraphRecord("inference", str(self.device), plan, code, *facts)

    def store(self, parts: Parts) -> dict[str, Any]:
        with self.lock, outside_any_trace():
            self._cover()
            first, *others = self.circumstances
            # Code that was made under two sets of settings fits neither.
            merged = {key: it if all(other[key] == it for other in others) else "mixed" for key, it in first.items()}
            return {"device": str(self.device), "built_for": merged, **pack(self.compiled, parts)}

    def _cover(self) -> None:
        """Traces a case for each probe that has none. A size of 1 needs its own, and so may an odd one."""
        attempts = 0
        for sizes in _probes(self.interface):
            if attempts < _MOST_CASES and not any(all_hold(case.guards, sizes) for case in self.cases):
                attempts += 1
                with suppress(InputError):  # eager fails at these sizes too, and a call will say so
                    self.add_case(sizes)


def _probes(interface: Interface) -> Iterator[Mapping[str, int]]:
    """The ends of every dimension, and the sizes around each power of two. Those with ones come last."""
    choices = []
    for it in interface.dimensions:
        top = max(LARGEST_TUNED, it.example) if it.high is None else it.high
        near = {(1 << bits) + step for bits in range(1, top.bit_length() + 1) for step in (-1, 0, 1)}
        sizes = {it.example, it.low or 1, top, *near}
        choices.append(sorted((n for n in sizes if it.allows(n) and n <= top), key=lambda n: abs(n - it.example)))
    if math.prod(map(len, choices)) <= _MOST_PROBES:
        points = list(product(*choices))
    else:
        draw = random.Random(0).choice
        points = [tuple(draw([draw(sizes), min(sizes)]) for sizes in choices) for _ in range(_MOST_PROBES)]
    for point in sorted(points, key=lambda point: point.count(1)):
        if interface.allows(sizes := dict(zip(interface.example, point))):  # type: ignore[assignment]
            yield sizes  # type: ignore[misc]
