"""One contender on one workload, in a worker process of its own."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import DEVICE, Row, relative_error, reserved_mib, serialize_inductor_tuning
from benchmarks.workloads import Workload


class Entrant:
    def __init__(self, make_workload: Callable[[], Workload], contender: str) -> None:
        serialize_inductor_tuning()
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.workload = make_workload()
            self.inputs = [self.workload.make_inputs() for _ in range(8)]
        torch.set_grad_enabled(self.workload.trains)
        self.contender = contender
        self.run: Callable[..., Tensor] = self.workload.model
        self.expected = self.observe()
        self.workload.model.zero_grad()
        self.reserved = reserved_mib()

    def step(self, i: int) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        out = self.run(*self.inputs[i % len(self.inputs)])
        if self.workload.trains:
            self.workload.model.zero_grad()
            out.backward()
        return out

    def steps(self, count: int) -> None:
        for i in range(count):
            self.step(i)
        torch.cuda.synchronize()

    def observe(self) -> Tensor:
        """One step's output or, in training, its gradients."""
        self.workload.rewind()
        out = self.step(5).detach().float().flatten()
        grads = [p.grad.float().flatten() for p in self.workload.model.parameters() if p.grad is not None]
        return torch.cat(grads).cpu() if self.workload.trains else out.cpu()

    def compile(self) -> Row:
        start = time.perf_counter()
        self.run = CONTENDERS[self.contender](self.workload)
        self.steps(self.workload.warmup_steps)
        linears = [module for module in self.workload.model.modules() if isinstance(module, nn.Linear)]
        return {
            "compile_s": time.perf_counter() - start,
            "extra_mb": reserved_mib() - self.reserved,
            "error": relative_error(self.observe(), self.expected),
            "weight_bytes": sum(linear.weight.nbytes for linear in linears),
        }

    def time_round(self) -> float:
        """Wall-clock microseconds a step."""
        self.workload.rewind()
        self.steps(5)
        start = time.perf_counter()
        self.steps(20)
        return (time.perf_counter() - start) / 20 * 1e6

    def profile(self) -> Row:
        with torch.profiler.profile(acc_events=True) as profile:
            self.steps(1)
        events = profile.events()
        kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
        counts, times = Counter(e.name for e in kernels), Counter[str]()
        for kernel in kernels:
            times[kernel.name] += kernel.device_time
        return {
            "kernels": len(kernels),
            "gpu_us": times.total(),
            "graphs": sum("GraphLaunch" in e.name for e in events),
            "top": [{"name": name[:200], "count": counts[name], "us": us} for name, us in times.most_common()],
        }


_entrant: Entrant


def enter(make_workload: Callable[[], Workload], contender: str) -> None:
    """Builds this worker's entrant, and runs it in eager for the expected result."""
    global _entrant
    _entrant = Entrant(make_workload, contender)


def ask(method: Callable[[Entrant], Any]) -> Any:
    """Calls a method of this worker's entrant."""
    return method(_entrant)
