"""The interface between fxpasses and a kind of device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol

import torch

from fxpasses.errors import FxpassesError
from fxpasses.executable.kernels import Source, Variant
from fxpasses.executable.target import Target


@dataclass(slots=True)
class KernelTask:
    """One launch. Pointers are addresses."""

    function: Any  # from DeviceBackend.load
    programs: int
    arguments: list[Any]
    overlaps: bool = False  # it may start before the kernel that it follows has finished


class BrokenCapture(FxpassesError):
    """From `Recorder.call`: the function cannot be recorded. None of the recording's work has run."""


class Graph(Protocol):
    def launch(self) -> object:
        """Runs the recorded work again, on the stream that it was recorded for. A true result is an error code."""

    def update(self, handle: Any, task: KernelTask) -> None:
        """Makes later launches use the arguments that the task has now."""


class Recorder(Protocol):
    """Takes down steps. Each waits for those whose handles are in `after`, and may run beside any other."""

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Memory that stays valid during every launch of the graph."""

    def kernel(self, task: KernelTask, after: Sequence[Any]) -> Any:
        """Returns the step's handle."""

    def call(self, function: Callable[..., Any], arguments: Any, after: Sequence[Any]) -> tuple[Any, Any]:
        """Records `function(*arguments)`, which gives a list of tensors. Returns the step's handle and that list."""

    def finish(self) -> Graph:
        """Ends the recording. The work has then been run, or queued, exactly once."""


class DeviceBackend:
    """As it stands, this runs partitions with ATen. A subclass adds kernels, and then graphs."""

    config: Any = None  # a dataclass or a torch config module; its values enter the cache key
    option_defaults: Mapping[str, Any] = MappingProxyType({})
    records_graphs = False
    # Optional, for `warm_up`: a method like `record`, whose recorder runs none of the work until the graph is launched.
    record_ahead: Any = None

    def target(self, device: torch.device) -> Target | None:
        """The properties that kernels are generated for, or None to run partitions with ATen."""
        return None

    def binary_family(self, device: torch.device) -> str | None:
        """A name for the devices that can run each other's saved files. With None, their targets must be equal."""
        return None

    # Kernels

    def candidates(self, template: str, problem: Any, target: Target) -> Iterable[Mapping[str, int]] | None:
        """A template's parameters for a matrix product, best first, or None for the built-in heuristic's."""
        return None

    def compile(self, source: Source, variant: Variant, device: torch.device) -> Any:
        """A picklable binary, which the disk cache keeps. Several threads may call this at once."""
        raise NotImplementedError

    def load(self, binary: Any, device: torch.device) -> Any:
        """The `function` of this binary's KernelTasks."""
        raise NotImplementedError

    def launch(self, task: KernelTask, stream: Any) -> None:
        raise NotImplementedError

    def launcher(self, task: KernelTask, stream: Any) -> Callable[[], None]:
        """A function that launches the task with the arguments that it has by then, for one that is launched often."""
        return partial(self.launch, task, stream)

    def adapt(self, op: Any) -> Callable[..., Any] | None:
        """A function to call in place of a library op, if this device needs one."""
        return None

    # Streams

    def switch_to(self, device: torch.device) -> AbstractContextManager[Any] | None:
        """A context in which the device is the current one, or None if it is already."""
        return None

    def stream(self, device: torch.device) -> Hashable:
        """The caller's stream. Work on one stream runs in order."""
        return None

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the caller is recording a graph of its own."""
        return False

    @contextmanager
    def watching_host_reads(self) -> Iterator[list[str]]:
        """Yields a list that gains an item if the code inside waits for the device."""
        yield []

    # Graphs

    def memory_pool(self, device: torch.device, stream: Any, reserve: int) -> Any:
        """What a group of graphs that never run at once share their temporaries through."""
        return None

    def record(
        self, device: torch.device, stream: Any, pool: Any, calls: Sequence[Any]
    ) -> AbstractContextManager[Recorder]:
        """Begins a recording that will hold these library calls. An exception inside it leaves no trace."""
        raise NotImplementedError

    def seconds(self, graph: Graph, device: torch.device) -> float:
        """How long the device takes over one launch of a graph. Only autotuning asks."""
        raise NotImplementedError
