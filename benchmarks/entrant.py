"""One contender on one workload, in a worker process of its own."""

from __future__ import annotations

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import (
    DEVICE,
    WRONG,
    Row,
    relative_error,
    reserved_mib,
    serialize_inductor_tuning,
    settle_blas_workspaces,
)
from benchmarks.workers import CORES, Failure, Pool
from benchmarks.workloads import Workload

LEAD_IN_STEPS, TIMED_STEPS = 5, 20
CHECKED_INPUT = 5


class InFloat32(TorchFunctionMode):
    """Turns autocast off, and stands in for the products that cannot take or give float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.autocast(DEVICE, enabled=False):
            if func is torch._scaled_mm:
                a, b, a_scale, b_scale = args
                return (a.float() * a_scale) @ (b.float() * b_scale)
            if func is torch.ops.aten._weight_int4pack_mm:
                x, weight, group, scale = args
                return func(x.bfloat16(), weight, group, scale.bfloat16()).float()
            return func(*args, **(kwargs or {}))


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = [relative_error(a.to(DEVICE), e.to(DEVICE)) for a, e in zip(actual, expected, strict=True)]
    return torch.tensor(errors).max().item()  # unlike Python's max, this keeps a NaN


class Entrant:
    def __init__(self, make_workload: Callable[[], Workload], contender: str) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):  # inputs are made where they stay, since a copy would lose its mark_dynamic
            self.workload = make_workload()
            self.inputs = [self.workload.make_inputs() for _ in range(self.workload.inputs)]
        torch.set_grad_enabled(self.workload.trains)
        self.make_workload, self.contender = make_workload, contender
        self.run = self.workload.model
        self.module = self.run if isinstance(self.run, nn.Module) else nn.Module()
        self.expected = self.observe()
        self.module.zero_grad()
        self.reserved = reserved_mib()

    def step(self, i: int) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        out = self.run(*self.inputs[i % len(self.inputs)])
        if self.workload.trains:
            self.module.zero_grad()
            out.backward()
        return out

    def steps(self, count: int) -> None:
        for i in range(count):
            self.step(i)
        torch.cuda.synchronize()

    def observe(self) -> list[Tensor]:
        """One step from the rewound state: its output or, in training, its gradients, and then its changes."""
        self.workload.rewind()
        torch.manual_seed(0)
        out = self.step(CHECKED_INPUT).detach()
        if self.workload.trains:
            out = torch.cat([p.grad.flatten() for p in self.module.parameters() if p.grad is not None])
        return [part.to("cpu", copy=True) for part in (out, *self.workload.changes())]

    def observe_in_float32(self) -> list[Tensor]:
        """The same step on the same values, without 16-bit rounding. It leaves this entrant in float32."""
        inputs = [tensor for inputs in self.inputs for tensor in inputs]
        for tensor in (*self.module.parameters(), *self.module.buffers(), *self.workload.caches, *inputs):
            if tensor.dtype in (torch.bfloat16, torch.float16):
                tensor.data = tensor.data.float()
        with InFloat32(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.observe()

    def check(self) -> Row:
        """The error against eager. If that is large, also this contender's and eager's against float32."""
        actual = self.observe()
        finite = all(part.isfinite().all() for part in actual)
        row = {"error": worst_error(actual, self.expected) if finite else math.nan}
        if not finite or row["error"] < WRONG:
            return row
        if self.workload.unchecked:
            return {"error": None, "unchecked": self.workload.unchecked}
        try:
            exact = Entrant(self.make_workload, "eager").observe_in_float32()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the contender can still be timed
            return row | {"float32_failed": Failure.of(error).summary}
        return row | {"float32_error": worst_error(actual, exact), "eager_error": worst_error(self.expected, exact)}

    def compile(self) -> Row:
        start = time.perf_counter()
        self.run = CONTENDERS[self.contender](self.workload)
        self.steps(self.workload.warmup_steps)
        row = {"compile_s": time.perf_counter() - start, "extra_mb": reserved_mib() - self.reserved} | self.check()
        gc.collect()
        torch.cuda.empty_cache()  # the other workers need what the check took
        linears = [module for module in self.module.modules() if isinstance(module, nn.Linear)]
        return row | {"weight_bytes": sum(linear.weight.nbytes for linear in linears)}

    def time_round(self) -> float:
        """Wall-clock microseconds a step. With more inputs than the default, a turn takes each of them once."""
        count = len(self.inputs) if len(self.inputs) > Workload.inputs else TIMED_STEPS
        self.workload.rewind()
        self.steps(LEAD_IN_STEPS)
        start = time.perf_counter()
        self.steps(count)
        return (time.perf_counter() - start) / count * 1e6

    def profile(self) -> Row:
        with torch.profiler.profile(acc_events=True) as profile:
            self.steps(1)
        events = profile.events()
        kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
        counts, times = Counter(e.name for e in kernels), Counter[str]()
        for kernel in kernels:
            times[kernel.name] += kernel.device_time
        busy, end = 0.0, 0.0  # branches of a graph overlap, and so does a kernel that starts early and waits
        for span in sorted((kernel.time_range for kernel in kernels), key=lambda span: span.start):
            busy, end = busy + max(span.end - max(span.start, end), 0), max(span.end, end)
        return {
            "kernels": len(kernels),
            "busy_us": busy,
            "gpu_us": times.total(),
            "graphs": sum("GraphLaunch" in e.name for e in events),
            "top": [{"name": name[:200], "count": counts[name], "us": us} for name, us in times.most_common()],
        }


_entrant: Entrant


def enter(make_workload: Callable[[], Workload], contender: str) -> None:
    """Builds this worker's entrant, and runs it in eager for the expected result."""
    global _entrant
    serialize_inductor_tuning()
    settle_blas_workspaces()
    _entrant = Entrant(make_workload, contender)


def ask(method: Callable[[Entrant], Any]) -> Any:
    """Calls a method of this worker's entrant."""
    return method(_entrant)


def one_by_one(
    make_workload: Callable[[], Workload], jobs: Mapping[tuple[str, str], Callable[[Entrant], Row]], patience: float
) -> Iterator[tuple[str, str, Row | Failure]]:
    """Runs each job, keyed by a turn and a contender, in a new process that has the machine to itself.

    A contender's later turns find the caches that its earlier ones left.
    """
    with Pool(compile_threads=CORES) as pool:
        # Importing torch and building the model are not timed, so all processes do that at once.
        workers = {(turn, name): pool.start(caches=name) for turn, name in jobs}
        for (_, name), worker in workers.items():
            worker.submit(enter, make_workload, name)
        failures = {key: worker.result(patience) for key, worker in workers.items()}
        for key, worker in workers.items():
            figures = failures[key] or worker.call(ask, jobs[key], seconds=patience)
            worker.stop()
            yield *key, figures
