"""Every stage, in order: `Compiler.compile` traces, and `Compiler.compile_graph` does the rest."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxpasses import passes
from fxpasses.cache.digests import digest
from fxpasses.codegen.lower import decompositions
from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.symbolic_sizes import size_hint
from fxpasses.compiler.cliffs import warn_of_unfused_ops
from fxpasses.compiler.compiled import CheckedGraph, CompiledGraph, Rewritten
from fxpasses.compiler.context import CompileContext
from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics import notices
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.executable.definition import Executable
from fxpasses.executable.kernels import Binary
from fxpasses.executable.text import executable_text
from fxpasses.executable.verifier import verify_executable
from fxpasses.frontend.graph_cache import GraphCache
from fxpasses.frontend.tracing import AtenGraph, Compiled, trace
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.options import Options
from fxpasses.partition.facts import main_device
from fxpasses.passes.users.protocol import user_passes
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.launching import kernels_of

if TYPE_CHECKING:
    from fxpasses.compiler.report import GraphRecord
    from fxpasses.compiler.user_passes import PassRunner

log = logging.getLogger("fxpasses")

Observer = Callable[["GraphRecord", CompiledGraph], None]


class Compiler:
    """Compiles the ATen graphs that come of one Dynamo graph."""

    def __init__(self, options: Options, observer: Observer | None, backend: DeviceBackend | None = None) -> None:
        """`backend` stands in for the device's own."""
        self.options, self.observer, self.cuts = options, observer, resolve_cuts(options.split_ops)
        self.backend = backend
        self.is_watched = observer is not None or options.dump_dir is not None
        self.after_passes: list[tuple[str, str]] | None = [] if options.dump_dir else None
        self.passes: PassRunner | None = None
        if given := user_passes(options.passes or ()):
            from fxpasses.compiler import user_passes as running

            self.passes = running.PassRunner(given, self.cuts, options)
        self.trace_key: str | None = None
        self.started = time.perf_counter()

    def context(self, device: torch.device) -> CompileContext:
        return CompileContext.of(
            device, self.options, self.is_watched, self.backend, self.passes.key if self.passes else ""
        )

    def compile(self, gm: fx.GraphModule, inputs: Sequence[Any], device: torch.device) -> Callable[..., Any]:
        context = self.context(device)
        key = self.trace_key = context.trace_key(self.cuts)
        if key and self.is_watched and (sizes := [size_hint(x) for x in inputs if isinstance(x, torch.SymInt)]):
            key = digest(key, sizes)  # a report is of this call's range, and a stored trace may have been of another
        cache = GraphCache(context.store, key, self.on_load) if context.store and key else None
        return self.trace(gm, inputs, self.compile_graph, cache)

    def trace(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        compile_graph: Callable[[AtenGraph], Compiled],
        cache: GraphCache | None = None,
    ) -> Callable[..., Any]:
        return trace(
            gm,
            inputs,
            cuts=self.cuts,
            decompositions=decompositions(),
            prepare=partial(passes.run_passes, passes.BEFORE_TRACING, cuts=self.cuts, log=self.after_passes),
            prepare_joint=partial(passes.run_passes, passes.ON_JOINT_GRAPH, cuts=self.cuts, log=self.after_passes),
            compile_graph=compile_graph,
            cache=cache,
            eager_backward=self.observer is not None,
        )

    @private_apis_for("compiling a graph")
    def compile_graph(self, graph: AtenGraph) -> CompiledGraph:
        # Imported here, as are the report and the diagram below, because a start from the cache needs none of them.
        from fxpasses.compiler.assembly import assemble
        from fxpasses.compiler.boundary import boundary_of
        from fxpasses.compiler.generation import PlanGenerator
        from fxpasses.compiler.whole import capturable_cuts
        from fxpasses.partition import apply_partition_pass

        seconds = {} if graph.kind == "backward" else {"trace": time.perf_counter() - self.started}
        rewritten = Rewritten(graph)
        if self.passes:
            with _timed(seconds, "passes"):
                rewritten = self.passes.run(graph, self.after_passes)
        with _timed(seconds, "simplify"):
            passes.simplify(graph.gm, self.cuts, self.after_passes, rewritten.is_functional)
        context = self.context(main_device(graph.gm.graph))
        with _timed(seconds, "partition"):
            split: Any = apply_partition_pass(graph.gm, self.cuts)
        with _timed(seconds, "generate"):
            records = context.runs_kernels and self.options.capture and not self.options.verify
            others, conditions = capturable_cuts(split, self.cuts, context.device) if records else (set(), ())
            generator = PlanGenerator(context, split, others)
            plans = generator.generate()
        with _timed(seconds, "compile"):
            plans = generator.build() if context.runs_kernels else plans
        with _timed(seconds, "generate"):
            boundary = boundary_of(rewritten.graph, split.plan)
            pieces = {name: plan for name, plan in plans.items() if name not in others}
            executable = assemble(split, pieces, context.device, boundary, context.target, self.options.verify)
            if others:
                whole = _with_binaries(
                    assemble(split, plans, context.device, boundary, context.target), context.kernels
                )
                executable = dataclasses.replace(executable, whole=dataclasses.replace(whole, conditions=conditions))
            preview = None
            if plans and not context.runs_kernels:  # they were generated only to be shown
                executable, preview = assemble(split, {}, context.device, boundary), executable
            executable = verify_executable(_with_binaries(executable, context.kernels))
        # A backward is compiled later, perhaps under other settings than those that its trace is filed under.
        storable = context.trace_key(self.cuts) == self.trace_key
        programs = generator.programs if context.runs_kernels else {}
        compiled = CompiledGraph(executable, split.plan, programs, preview, rewritten.infos, storable)
        if rewritten.check:
            compiled = CheckedGraph(rewritten.check, compiled)
        self._start(compiled, context, seconds, from_cache=generator.builder.all_came_from_cache)
        return compiled

    def on_load(self, compiled: CompiledGraph) -> None:
        seconds = {"load": time.perf_counter() - self.started}
        context = self.context(compiled.executable.device)
        self._start(compiled, context, seconds, from_cache=True)

    def _start(
        self, compiled: CompiledGraph, context: CompileContext, seconds: dict[str, float], from_cache: bool
    ) -> None:
        with _timed(seconds, "compile"):
            compiled.start(context, self.cuts)
        if context.store is not None:
            COUNTERS.cache_hits += from_cache
            COUNTERS.cache_misses += not from_cache
        kind, plan = compiled.executable.kind, compiled.plan
        with notices.collecting() as warned:
            warn_of_unfused_ops(plan, is_backward=kind == "backward")
        phases = ", ".join(f"{phase} {spent:.2f} s" for phase, spent in seconds.items())
        log.info("%s graph of %d partitions: %s", kind, len(plan.partitions), phases)
        if self.is_watched:
            from fxpasses.compiler.describing import describe, placed
            from fxpasses.compiler.dump import dump
            from fxpasses.compiler.report import GraphRecord

            code = describe(compiled.preview or compiled.executable, plan, self.options.capture_sizes)
            facts = context.runs_kernels, seconds, compiled.passes, placed(warned, plan)
            record = GraphRecord(kind, str(context.device), plan, code, *facts)
            if self.options.dump_dir is not None:
                dump(record, self.options.dump_dir, self._listings(compiled))
            if self.observer is not None:
                self.observer(record, compiled)
        self.started = time.perf_counter()

    def _listings(self, compiled: CompiledGraph) -> dict[str, str]:
        from fxpasses.compiler.dump import file_name

        files = {"executable.txt": f"{executable_text(compiled.executable)}\n"}
        files |= {f"host/{name}.py": source for name, source in compiled.sources().items()}
        if self.after_passes:
            files |= {f"passes/{i:02}_{file_name(name)}.txt": text for i, (name, text) in enumerate(self.after_passes)}
            self.after_passes.clear()
        return files


def _with_binaries(executable: Executable, kernels: KernelCache) -> Executable:
    """What a device's backend compiles in a form of its own stays in the kernel cache."""
    built = {
        (source.name, variant): kernels.binaries[source.name, variant]
        for source, variant in kernels_of(executable.plans)
    }
    binaries = {key: binary for key, binary in built.items() if type(binary) is Binary}
    return dataclasses.replace(executable, binaries=binaries, toolchain=kernels.toolchain()) if binaries else executable


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - start
