"""Times autotuning's candidates, on tensors of its own."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fxpasses.codegen.emit import emit
from fxpasses.codegen.ir.program import ExpandedStep, Program
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import View
from fxpasses.codegen.schedule import schedule
from fxpasses.compat.quick_calls import below_autograd
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.notices import warn
from fxpasses.diagnostics.progress import progress
from fxpasses.diagnostics.wording import first_line_of
from fxpasses.errors import CompileError, TritonFailed
from fxpasses.executable.kernels import Variant
from fxpasses.executable.plans import LaunchPlan, TensorRef
from fxpasses.executable.target import Target
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.launching import Memory, SizedPlan
from fxpasses.runtime.recording import Recording

log = logging.getLogger("fxpasses.autotune")

_MAX_COPIES = 32
_TOLERANCE = 2e-2  # of the result's norm: above any rounding, and far below any mistake


def time_candidates(
    kernels: KernelCache, target: Target, title: str, trials: Sequence[Program[ExpandedStep]]
) -> list[float]:
    """Seconds a run of each, or infinity for one that does not build or that disagrees with the first."""
    plans = [emit(schedule(trial, target), target) for trial in trials]
    with ThreadPoolExecutor(16) as pool:
        usable = list(pool.map(lambda plan: _compiles(kernels, plan), plans))
    generator = torch.Generator(kernels.device).manual_seed(0)  # the user's random numbers stay as they are
    views = [view for view in trials[0].inputs if isinstance(view, View)]
    nbytes = sum(hint(view.buffer.nbytes) for view in views)
    # Enough copies of the inputs that each has left the cache before its next turn.
    copies = max(1, min(2 * target.cache_bytes // max(nbytes, 1) + 1, _MAX_COPIES))
    inputs = [[_filled(view, kernels.device, generator) for view in views] for _ in range(copies)]
    times, expected = [], None
    with below_autograd(), torch.autocast(kernels.device.type, enabled=False):
        for plan, trial, ok in zip(progress(plans, f"tuning {title}", len(plans)), trials, usable, strict=True):
            outputs = [torch.zeros(hint(v.buffer.numel), dtype=v.dtype, device=kernels.device) for v in trial.outputs]
            buffers = [ref.buffer for ref in (*plan.inputs, *plan.outputs) if isinstance(ref, TensorRef)]
            memories = [{b: (t, 0) for b, t in zip(buffers, given + outputs, strict=True)} for given in inputs]
            sized = SizedPlan(plan, plan.hints, kernels)
            if ok:
                sized.run(dict(memories[0]))
                results = [output.double().nan_to_num(0, 0, 0) for output in outputs]
                expected = expected or results
                ok = all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(results, expected, strict=True))
                if not ok:
                    warn(
                        f"Autotuning dropped a candidate for {title} that gave a wrong result: "
                        f"{', '.join(step.name for step in plan.steps)}. This is a bug in fxpasses' code "
                        "generator. Please report it, and check your model once with the option verify=True."
                    )
            times.append(_seconds(sized, memories) if ok else math.inf)
            log.debug("%s: %s takes %.2f us", title, [step.name for step in plan.steps], times[-1] * 1e6)
    return times


def _compiles(kernels: KernelCache, plan: LaunchPlan) -> bool:
    try:
        kernels.prepare((step.source, Variant()) for step in plan.launches)
    except TritonFailed as error:
        warn(f"Autotuning dropped a candidate, because {first_line_of(error)}")
        return False
    except CompileError as error:  # it does not fit, or the device's backend declines it
        log.debug("skipping a candidate: %s", error)
        return False
    return True


def _filled(view: View, device: torch.device, generator: torch.Generator) -> torch.Tensor:
    values = torch.randn(hint(view.buffer.numel), device=device, generator=generator, dtype=torch.float32)
    return (values / 8 if view.dtype.is_floating_point else values > 0).to(view.dtype)


def _seconds(sized: SizedPlan, memories: Sequence[Memory]) -> float:
    backend, device = sized.kernels.backend, sized.kernels.device
    stream = backend.stream(device)
    arena = torch.empty(sized.scratch().nbytes, dtype=torch.uint8, device=device)
    table = sized.new_table(stream)
    last: list[Any] = []
    runs = list(memories) * (-(-8 // len(memories)) if len(memories) > 1 else 1)
    with backend.record(device, stream, backend.memory_pool(device, stream, 0), sized.plan.calls) as recorder:
        for memory in runs:
            last = Recording(sized, sized.scratch(), table, {}, (), set(), set()).write(
                recorder, memory, (arena, 0), last
            )
        graph = recorder.finish()
    COUNTERS.candidates_timed += 1
    return backend.seconds(graph, device) / len(runs)
