"""NVIDIA GPUs."""

from __future__ import annotations

import statistics
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from fxpasses.compat.convolution import convolve_into
from fxpasses.compat.device_state import current_cuda_device, raw_cuda_stream
from fxpasses.devices import cuda_driver, cuda_graphs
from fxpasses.devices.base import DeviceBackend, Graph, KernelTask, Recorder
from fxpasses.devices.building import compile_binary
from fxpasses.errors import DeviceError
from fxpasses.executable.kernels import Binary, Source, Variant
from fxpasses.executable.target import Target
from fxpasses.ops.facts import op_facts


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def cuda_target(
    device_type: str, name: str, arch: int, processors: int, shared_memory: int, cache_bytes: int, tf32: bool
) -> Target:
    traits = {"dependent_launch": arch >= 90, "fp8": arch >= 89, "tf32": tf32, "scalar_reciprocal": True, "ptx": True}
    return Target(device_type, name, processors, shared_memory, cache_bytes, **traits)


class CudaBackend(DeviceBackend):
    records_graphs = True

    def __init__(self) -> None:
        self.thread = threading.local()

    def target(self, device: torch.device) -> Target:
        card: Any = torch.cuda.get_device_properties(device)
        if torch.version.cuda is None or card.major < 8:
            raise DeviceError(
                f"fxpasses needs an NVIDIA GPU of compute capability 8.0 or later, and {card.name} is none"
            )
        sizes = card.multi_processor_count, card.shared_memory_per_block_optin, card.L2_cache_size
        return cuda_target("cuda", card.name, 10 * card.major + card.minor, *sizes, allows_tf32())

    def binary_family(self, device: torch.device) -> str:
        card: Any = torch.cuda.get_device_properties(device)
        return f"sm_{card.major}{card.minor}"

    def compile(self, source: Source, variant: Variant, device: torch.device) -> Binary:
        card: Any = torch.cuda.get_device_properties(device)
        return compile_binary(source, variant, ("cuda", 10 * card.major + card.minor, card.warp_size))

    def load(self, binary: Binary, device: torch.device) -> Any:
        with torch.cuda.device(device):
            cuda_driver.bind_context(device.index)
            return cuda_driver.load(binary)

    def launch(self, task: KernelTask, stream: Any) -> None:
        cuda_driver.launch(task, stream)

    def launcher(self, task: KernelTask, stream: Any) -> Callable[[], None]:
        return cuda_driver.kernel_launcher(task, stream)

    def adapt(self, op: Any) -> Callable[..., Any] | None:
        aten = torch.ops.aten
        if op is aten.convolution.out:
            return convolve_into
        backwards = aten._scaled_dot_product_efficient_attention_backward, aten._efficient_attention_backward
        return partial(_with_seed_where_it_is_read, op) if any(op is each.default for each in backwards) else None

    def switch_to(self, device: torch.device) -> AbstractContextManager[Any] | None:
        return None if current_cuda_device() == device.index else torch.cuda.device(device)

    def stream(self, device: torch.device) -> int:
        if not self.thread.__dict__:
            cuda_driver.bind_context(device.index)
            self.thread.has_context = True
        return raw_cuda_stream(device.index)

    def is_capturing(self, device: torch.device) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @contextmanager
    def watching_host_reads(self) -> Iterator[list[str]]:
        reads: list[str] = []
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                yield reads
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if "synchronizing CUDA operation" in str(warning.message):
                reads.append(str(warning.message))
            else:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)

    def memory_pool(self, device: torch.device, stream: Any, reserve: int) -> Any:
        return cuda_graphs.CudaPool(device.index, stream, reserve)

    def record(
        self, device: torch.device, stream: Any, pool: Any, calls: Sequence[Any]
    ) -> AbstractContextManager[Recorder]:
        return cuda_graphs.record(device, stream, pool, calls)

    def record_ahead(
        self, device: torch.device, stream: Any, pool: Any, calls: Sequence[Any]
    ) -> AbstractContextManager[Recorder]:
        return cuda_graphs.record(device, stream, pool, calls, runs=False)

    def seconds(self, graph: Graph, device: torch.device) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        graph.launch()
        for event in events:
            graph.launch()
            event.record()
        events[-1].synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False)) / 1e3


def _with_seed_where_it_is_read(op: Any, *args: Any, **kwargs: Any) -> Any:
    """These ops read dropout's seed on the device during a capture, and on the host otherwise."""
    named = dict(zip(op_facts(op).positions, args, strict=False)) | kwargs
    if named["dropout_p"] and not torch.cuda.is_current_stream_capturing():
        named |= {name: named[name].cpu() for name in ("philox_seed", "philox_offset")}
    return op(**named)
