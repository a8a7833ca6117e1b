"""An out-of-tree backend for the device of toy_device.py. Its "hardware" is Triton's interpreter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxpasses import DeviceBackend, Target
from fxpasses.devices import BrokenCapture, KernelTask, Source, Variant, interpreted


@dataclass
class ToyConfig:
    lanes: int = 64  # elements that one program handles
    index_bits: int = 32


class ToyBackend(DeviceBackend):
    option_defaults = {"templates": ["tiled"]}  # the device has no BLAS worth calling
    records_graphs = True

    def __init__(self) -> None:
        self.config = ToyConfig()

    def target(self, device: torch.device) -> Target:
        return Target(device.type, "Toy 1", processors=1, elements_per_program=self.config.lanes)

    def candidates(self, template: str, problem: Any, target: Target) -> list[dict[str, int]] | None:
        return [{"block_m": 16, "block_n": 16, "block_k": 16}] if template == "tiled" else None

    def compile(self, source: Source, variant: Variant, device: torch.device) -> tuple[Source, Variant]:
        return source, replace(variant, wide=variant.wide or self.config.index_bits == 64)

    def load(self, binary: tuple[Source, Variant], device: torch.device) -> Callable[..., None]:
        return interpreted(*binary)

    def launch(self, task: KernelTask, stream: Any) -> None:
        task.function(task.programs, task.arguments)

    def record(self, device: torch.device, stream: Any, pool: Any, calls: Sequence[Any]) -> AbstractContextManager[Any]:
        return nullcontext(CommandList(device))


class CommandList:
    """Both the recorder and the graph: kernels, run in the order in which they were recorded."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tasks: dict[int, KernelTask] = {}
        self.memory: list[torch.Tensor] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        self.memory.append(torch.empty(nbytes, dtype=torch.uint8, device=self.device))
        return self.memory[-1]

    def kernel(self, task: KernelTask, after: Sequence[int]) -> int:
        handle = len(self.tasks)
        self.update(handle, task)
        return handle

    def call(self, function: Callable[..., Any], arguments: Any, after: Sequence[int]) -> Any:
        raise BrokenCapture("a command list holds only kernels")

    def finish(self) -> "CommandList":
        self.launch()
        return self

    def update(self, handle: int, task: KernelTask) -> None:
        self.tasks[handle] = replace(task, arguments=list(task.arguments))  # the caller goes on changing its own

    def launch(self) -> None:
        for task in self.tasks.values():
            task.function(task.programs, task.arguments)
