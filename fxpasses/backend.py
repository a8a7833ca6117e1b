"""The torch.compile backend. `_Compiler.compile_graph` shows every stage in order."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import fx

from fxpasses.cliffs import warn_of_ignored_settings, warn_of_unfused_ops
from fxpasses.codegen.lower import decompositions
from fxpasses.compat.probing import private_apis_for
from fxpasses.compiled import CompiledGraph
from fxpasses.devices import backend_for
from fxpasses.diagnostics import notices
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.frontend import AtenGraph, GraphCache, trace
from fxpasses.generation import Generator, describe
from fxpasses.ops.cuts import CutSet, resolve_cuts
from fxpasses.options import Options, parse_options
from fxpasses.partition import apply_partition_pass, main_device
from fxpasses.passes import BEFORE_TRACING, ON_JOINT_GRAPH, run_passes, simplify
from fxpasses.record import GraphRecord
from fxpasses.runtime import assemble, boundary_of
from fxpasses.setting import Setting

log = logging.getLogger("fxpasses")

Observer = Callable[[GraphRecord], None]


class _Backend:
    """An object, so that a compiled module can be pickled and `torch.compiler.reset()` reaches us."""

    __name__ = "fxpasses"

    def __init__(self, observer: Observer | None) -> None:
        self.observer = observer

    @private_apis_for("tracing")
    def __call__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], options: Any = None, mode: str | None = None, name: Any = None
    ) -> Any:
        device = main_device(gm.graph)
        parsed = parse_options(options, mode, backend_for(device).option_defaults)
        warn_of_ignored_settings()
        compiler = _Compiler(parsed, resolve_cuts(parsed.split_ops), self.observer, time.perf_counter())
        setting = Setting.of(device, parsed, compiler.is_watched)
        key = compiler.trace_key = setting.trace_key(compiler.cuts)
        cache = GraphCache(setting.store, key, compiler.on_load) if setting.store and key else None
        return trace(
            gm,
            inputs,
            cuts=compiler.cuts,
            decompositions=decompositions(),
            prepare=partial(run_passes, BEFORE_TRACING, cuts=compiler.cuts),
            prepare_joint=partial(run_passes, ON_JOINT_GRAPH, cuts=compiler.cuts),
            compile_graph=compiler.compile_graph,
            cache=cache,
            eager_backward=self.observer is not None,
        )

    def reset(self) -> None:
        notices.forget()

    def __reduce__(self) -> Any:
        return "backend" if self is backend else (_Backend, (self.observer,))


def make_backend(observer: Observer | None = None) -> Callable[..., Any]:
    """A Dynamo backend. With an observer, it reports each graph, and compiles a backward along with its forward."""
    return _Backend(observer)


backend = make_backend()


@dataclass
class _Compiler:
    """Compiles the ATen graphs that come of one Dynamo graph."""

    options: Options
    cuts: CutSet
    observer: Observer | None
    started: float
    trace_key: str | None = None

    @property
    def is_watched(self) -> bool:
        return self.observer is not None or self.options.dump_dir is not None

    @private_apis_for("compiling a graph")
    def compile_graph(self, graph: AtenGraph) -> CompiledGraph:
        seconds = {} if graph.kind == "backward" else {"trace": time.perf_counter() - self.started}
        with _timed(seconds, "simplify"):
            simplify(graph.gm, self.cuts)
        setting = Setting.of(main_device(graph.gm.graph), self.options, self.is_watched)
        with _timed(seconds, "partition"):
            split: Any = apply_partition_pass(graph.gm, self.cuts)
        with _timed(seconds, "generate"):
            generator = Generator(setting, split)
            generated = generator.generate()
        with _timed(seconds, "compile"):
            generated = generator.build() if setting.runs_kernels else generated
        with _timed(seconds, "generate"):
            programs = {name: code.program for name, code in generated.items()}
            boundary = boundary_of(graph, split.plan)
            script = assemble(split, programs, setting.device, boundary, self.options.verify)
            code = describe(script, split.plan, generated)
            if not setting.runs_kernels and programs:  # they were generated only to be shown
                script = assemble(split, {}, setting.device, boundary)
        record = GraphRecord(graph.kind, str(setting.device), split.plan, code, setting.runs_kernels, seconds)
        # A backward is compiled later, perhaps under other settings than those that its trace is filed under.
        compiled = CompiledGraph(script, record, storable=setting.trace_key(self.cuts) == self.trace_key)
        self.start(compiled, setting, seconds, from_cache=generator.all_came_from_cache)
        return compiled

    def on_load(self, compiled: CompiledGraph) -> None:
        seconds = compiled.forget_timings()
        seconds["load"] = time.perf_counter() - self.started
        self.start(
            compiled, Setting.of(compiled.script.device, self.options, self.is_watched), seconds, from_cache=True
        )

    def start(self, compiled: CompiledGraph, setting: Setting, seconds: dict[str, float], from_cache: bool) -> None:
        with _timed(seconds, "compile"):
            compiled.start(setting)
        self.started = time.perf_counter()
        if setting.store is not None:
            COUNTERS.cache_hits += from_cache
            COUNTERS.cache_misses += not from_cache
        record = compiled.record
        warn_of_unfused_ops(record)
        log.info("%s graph of %d partitions: %s", record.kind, len(record.plan.partitions), _show(seconds))
        if self.options.dump_dir is not None:
            from fxpasses.report import dump

            dump(record, self.options.dump_dir)
        if self.observer is not None:
            self.observer(record)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - start


def _show(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{phase} {spent:.2f} s" for phase, spent in seconds.items())
