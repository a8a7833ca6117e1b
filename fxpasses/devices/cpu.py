"""The CPU: ATen, or Triton's interpreter with a recorder that is as unforgiving as a CUDA graph."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from fxpasses.compat.tensor_internals import borrow
from fxpasses.devices.base import DeviceBackend, Graph, KernelTask, Recorder
from fxpasses.devices.building import interpreted
from fxpasses.executable.kernels import Source, Variant
from fxpasses.executable.target import Target
from fxpasses.ops.nests import map_leaves


class CpuBackend(DeviceBackend):
    """Runs each partition's ops with ATen."""


class InterpreterBackend(DeviceBackend):
    """Runs the kernels that a GPU would get, on host memory."""

    records_graphs = True

    def target(self, device: torch.device) -> Target:
        return Target(device.type, "interpreter", fp8=True)

    def compile(self, source: Source, variant: Variant, device: torch.device) -> Any:
        return source, variant

    def load(self, binary: Any, device: torch.device) -> Any:
        return interpreted(*binary)

    def launch(self, task: KernelTask, stream: Any) -> None:
        task.function(task.programs, task.arguments)

    def record(
        self, device: torch.device, stream: Any, pool: Any, calls: Sequence[Any]
    ) -> AbstractContextManager[Recorder]:
        return nullcontext(_HostGraph(device))

    def record_ahead(
        self, device: torch.device, stream: Any, pool: Any, calls: Sequence[Any]
    ) -> AbstractContextManager[Recorder]:
        return nullcontext(_HostGraph(device, runs=False))

    def seconds(self, graph: Graph, device: torch.device) -> float:
        start = time.perf_counter()
        graph.launch()
        return time.perf_counter() - start


def _blank(value: Any) -> Any:
    """Only by making a call can its results be had. So one that must have no effect is made on tensors of zeros."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_zeros(value.untyped_storage().nbytes() // value.itemsize).as_strided(value.shape, value.stride())


class _HostGraph:
    """Replays against the very addresses that it recorded, and keeps none of the caller's memory alive.

    It runs the latest step that is ready first, so that a missing dependency gives a wrong result.
    """

    def __init__(self, device: torch.device, runs: bool = True) -> None:
        self.device, self.runs = device, runs
        self.steps: list[Callable[[], Any]] = []
        self.waits: list[set[int]] = []
        self.owned: list[torch.Tensor] = []
        self.order: list[int] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        self.owned.append(torch.empty(nbytes, dtype=torch.uint8, device=self.device))
        return self.owned[-1]

    def _add(self, step: Callable[[], Any], after: Sequence[int]) -> int:
        self.steps.append(step)
        self.waits.append(set(after))
        return len(self.steps) - 1

    def kernel(self, task: KernelTask, after: Sequence[Any]) -> Any:
        handle = self._add(lambda: None, after)
        self.update(handle, task)
        if self.runs:
            self.steps[handle]()
        return handle

    def update(self, handle: Any, task: KernelTask) -> None:
        frozen = replace(task, arguments=list(task.arguments))
        self.steps[handle] = lambda: frozen.function(frozen.programs, frozen.arguments)

    def call(self, function: Callable[..., Any], arguments: Any, after: Sequence[Any]) -> tuple[Any, Any]:
        with torch.random.fork_rng([], enabled=not self.runs):
            results = function(*(arguments if self.runs else map_leaves(_blank, arguments)))
        borrowed = map_leaves(lambda x: borrow(x) if isinstance(x, torch.Tensor) else x, arguments)

        def again() -> None:
            for recorded, new in zip(results, function(*borrowed), strict=True):
                recorded.copy_(new)

        return self._add(again, after), results

    def finish(self) -> Graph:
        ready = [-i for i, waits in enumerate(self.waits) if not waits][::-1]
        while ready:
            done = -heapq.heappop(ready)
            self.order.append(done)
            for i in range(done + 1, len(self.waits)):
                if done in self.waits[i]:
                    self.waits[i].remove(done)
                    if not self.waits[i]:
                        heapq.heappush(ready, -i)
        return self

    def launch(self) -> None:
        for i in self.order:
            self.steps[i]()
