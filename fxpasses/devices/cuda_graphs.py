"""Records CUDA graphs whose kernels can later be pointed at other memory."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from functools import cache
from typing import Any

import torch

from fxpasses.devices import compat, cuda_driver
from fxpasses.devices.base import BrokenCapture, Graph, KernelTask
from fxpasses.errors import DeviceError

_ONE_CAPTURE = threading.RLock()


class Pool:
    """Holds what library calls allocate inside graphs, for as long as one of those graphs lives."""

    def __init__(self, index: int, reserve: int = 0) -> None:
        self.id, self.reserve = torch.cuda.graph_pool_handle(), reserve
        self.first_graph: torch.cuda.CUDAGraph | None = None  # torch cannot use a pool again once its graphs are gone
        compat.hold_pool(index, self.id)
        weakref.finalize(self, compat.release_pool, index, self.id).atexit = False


@cache
def _capture_stream(index: int, caller: int) -> tuple[torch.cuda.Stream, Pool]:
    """cuBLAS keeps a workspace for each stream that it sees, so graphs that may run at once are captured on two."""
    return torch.cuda.ExternalStream(cuda_driver.new_stream(), index), Pool(index)


def _settle_blas_workspace(device: torch.device, pool: Pool) -> None:
    """Puts the current stream's workspace in a pool that is never freed, since graphs will hold its address."""
    with compat.allocating_in(device.index, pool.id):
        square = torch.empty(16, 16, dtype=torch.float16, device=device)
        torch.addmm(square[0], square, square)


class CudaGraph:
    def __init__(self, executable: c_void_p, launch: Callable[[], object], pool: Pool) -> None:
        self.executable, self.launch, self.pool = executable, launch, pool
        self.updaters: dict[int, Callable[[], None]] = {}

    def update(self, handle: Any, task: KernelTask) -> None:
        (node,) = handle
        if node not in self.updaters:
            self.updaters[node] = cuda_driver.updater(self.executable, node, task)
        self.updaters[node]()


class _Recorder:
    """A step's handle is the graph nodes that end it.

    torch captures only if its random generator may be used: while it does, no other thread can draw numbers.
    """

    def __init__(self, device: torch.device, stream: int, pool: Pool, through_torch: bool, contexts: ExitStack) -> None:
        self.device, self.caller, self.pool, self.contexts = device, stream, pool, contexts
        self.stream = compat.raw_cuda_stream(device.index)
        self.torch_graph = torch.cuda.CUDAGraph(keep_graph=True) if through_torch else None
        if self.torch_graph is None:
            contexts.enter_context(compat.allocating_in(device.index, pool.id))
            cuda_driver.begin_capture(self.stream)
        else:
            with torch.inference_mode(False):
                self.torch_graph.capture_begin(pool.id, capture_error_mode="thread_local")
            pool.first_graph = pool.first_graph or self.torch_graph
        self.capturing = True
        self.loose_ends: dict[int, None] = {}

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def _step(self, work: Callable[[], Any], after: Sequence[Any]) -> tuple[Any, Any]:
        nodes = list(dict.fromkeys(node for handle in after for node in handle))
        cuda_driver.set_capture_frontier(self.stream, nodes)
        result = work()
        handle = cuda_driver.capture_frontier(self.stream)
        for node in nodes:
            self.loose_ends.pop(node, None)
        self.loose_ends.update(dict.fromkeys(handle))
        return handle, result

    def kernel(self, task: KernelTask, after: Sequence[Any]) -> Any:
        return self._step(lambda: cuda_driver.launch(task, self.stream), after)[0]

    def call(self, function: Callable[..., Any], arguments: Any, after: Sequence[Any]) -> tuple[Any, Any]:
        try:
            return self._step(lambda: function(*arguments), after)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # if the op fails by itself, it fails again when the caller runs it uncaptured
            raise BrokenCapture(str(error).partition("\n")[0]) from error

    def finish(self) -> Graph:
        cuda_driver.set_capture_frontier(self.stream, list(self.loose_ends))
        if self.torch_graph is None:
            captured = cuda_driver.end_capture(self.stream)
            self.capturing = False
            executable = cuda_driver.instantiate(captured)
            launch = cuda_driver.launcher(executable, self.caller, str(torch.version.cuda))
            graph = CudaGraph(executable, launch, self.pool)
            weakref.finalize(graph, cuda_driver.destroy, captured, executable).atexit = False
        else:
            self._end_torch_capture(self.torch_graph)
            self.torch_graph.instantiate()
            graph = CudaGraph(c_void_p(self.torch_graph.raw_cuda_graph_exec()), self.torch_graph.replay, self.pool)
        self.contexts.close()
        if status := graph.launch():
            raise DeviceError(f"the first launch of a graph failed with CUDA error {status}")
        return graph

    def _end_torch_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
        self.capturing = False

    def abandon(self) -> None:
        if self.capturing:
            cuda_driver.abandon_capture(self.stream)
            if self.torch_graph is not None:
                # torch puts its allocator and its generator back only after a capture that ends well. So give it one.
                cuda_driver.begin_capture(self.stream)
                self._end_torch_capture(self.torch_graph)


@contextmanager
def record(device: torch.device, stream: int, pool: Pool, calls: Sequence[Any]) -> Iterator[_Recorder]:
    with _ONE_CAPTURE, ExitStack() as contexts:
        side, lasting = _capture_stream(device.index, stream)
        if calls:  # both the workspace and torch's generator do a little real work on the side stream
            caller = torch.cuda.current_stream(device)
            side.wait_stream(caller)
            contexts.callback(caller.wait_stream, side)
        contexts.enter_context(torch.cuda.stream(side))
        if calls:
            _settle_blas_workspace(device, lasting)
        if gc.isenabled():  # collecting an old graph would break this capture
            gc.disable()
            contexts.callback(gc.enable)
        recorder = _Recorder(device, stream, pool, any(call.random or call.opaque for call in calls), contexts)
        try:
            if pool.reserve:  # one block, freed at once, which the graphs of every size then cut their own from
                recorder.allocate(pool.reserve)
                pool.reserve = 0
            yield recorder
        finally:
            recorder.abandon()
