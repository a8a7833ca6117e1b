"""Records CUDA graphs whose kernels can later be pointed at other memory."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch

from fxpasses.compat.cuda_pools import allocating_in, allocator_must_know_of_captures, hold_pool, release_pool
from fxpasses.compat.device_state import raw_cuda_stream
from fxpasses.devices import cuda_driver
from fxpasses.devices.base import BrokenCapture, Graph, KernelTask
from fxpasses.diagnostics.wording import first_line_of
from fxpasses.errors import DeviceError

_ONE_CAPTURE = threading.RLock()
_RETIRED: deque[tuple[int, int, Any]] = deque()  # pools that wait for their stream: the device, the stream, the id


class CudaPool:
    """Holds what library calls allocate inside graphs, until the last launch of those graphs on `stream` is over."""

    def __init__(self, index: int, stream: int, reserve: int = 0) -> None:
        self.id, self.reserve = torch.cuda.graph_pool_handle(), reserve
        self.first_graph: torch.cuda.CUDAGraph | None = None  # torch cannot use a pool again once its graphs are gone
        hold_pool(index, self.id)
        weakref.finalize(self, _retire, index, stream, self.id).atexit = False


def _retire(*pool: Any) -> None:
    """The allocator knows only the stream that a graph was captured on, and may unmap memory once that is idle."""
    _RETIRED.append(pool)
    with suppress(IndexError):  # another thread took the rest
        for _ in range(len(_RETIRED)):
            index, stream, pool_id = _RETIRED.popleft()
            with torch.cuda.device(index):
                cuda_driver.bind_context(index)
                if cuda_driver.drain(stream):
                    release_pool(index, pool_id)
                else:
                    _RETIRED.append((index, stream, pool_id))


@cache
def _capture_stream(index: int, caller: int) -> tuple[torch.cuda.Stream, CudaPool]:
    """cuBLAS keeps a workspace for each stream that it sees, so graphs that may run at once are captured on two."""
    return torch.cuda.ExternalStream(cuda_driver.new_stream(), index), CudaPool(index, caller)


def _settle_blas_workspace(device: torch.device, pool: CudaPool) -> None:
    """Puts the current stream's workspace in a pool that is never freed, since graphs will hold its address."""
    with allocating_in(device.index, pool.id):
        square = torch.empty(16, 16, dtype=torch.float16, device=device)
        torch.addmm(square[0], square, square)


class CudaGraph:
    def __init__(
        self, instance: int, launch: Callable[[], object], pool: CudaPool | None, owner: object = None
    ) -> None:
        self.instance, self.launch, self.pool, self.owner = instance, launch, pool, owner
        self.updaters: dict[int, Callable[[], None]] = {}

    def update(self, handle: Any, task: KernelTask) -> None:
        (node,) = handle
        if node not in self.updaters:
            self.updaters[node] = cuda_driver.updater(self.instance, node, task)
        self.updaters[node]()


class _Recorder:
    """A step's handle is the graph nodes that end it.

    torch captures only if it must: while it does, no other thread can draw random numbers.
    """

    def __init__(
        self, device: torch.device, stream: int, pool: CudaPool, calls: Sequence[Any], runs: bool, contexts: ExitStack
    ) -> None:
        self.device, self.caller, self.pool, self.contexts = device, stream, pool, contexts
        self.stream, self.runs, self.allocates = raw_cuda_stream(device.index), runs, bool(calls)
        self.may_draw = any(call.random or call.opaque for call in calls)
        through_torch = self.may_draw or (calls and allocator_must_know_of_captures())
        self.torch_graph = torch.cuda.CUDAGraph(keep_graph=True) if through_torch else None
        self.has_begun = self.failed_to_end = False
        self.loose_ends: dict[int, None] = {}

    def begin(self) -> None:
        """At the first step. Until then, memory can be had from the pool with no capture that torch must know of."""
        self.has_begun = True
        if self.torch_graph is None:
            self.contexts.enter_context(allocating_in(self.device.index, self.pool.id))
            cuda_driver.begin_capture(self.stream)
        else:
            with torch.inference_mode(False):
                self.torch_graph.capture_begin(self.pool.id, capture_error_mode="thread_local")
            self.pool.first_graph = self.pool.first_graph or self.torch_graph

    def allocate(self, nbytes: int) -> torch.Tensor:
        self.allocates = self.allocates or nbytes > 0
        with nullcontext() if self.has_begun else allocating_in(self.device.index, self.pool.id):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def _step(self, work: Callable[[], Any], after: Sequence[Any]) -> tuple[Any, Any]:
        if not self.has_begun:
            self.begin()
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
        except Exception as error:
            # torch refuses some calls before they reach the driver, and then says that a capture is the cause.
            if cuda_driver.is_capturing(self.stream) and "captur" not in str(error).lower():
                raise
            raise BrokenCapture(first_line_of(error)) from error

    def finish(self) -> Graph:
        if not self.has_begun:
            self.begin()
        cuda_driver.set_capture_frontier(self.stream, list(self.loose_ends))
        if self.torch_graph is None:
            captured = cuda_driver.end_capture(self.stream)
            instance = cuda_driver.instantiate(captured)
        else:
            self._end_torch_capture(self.torch_graph)
            self.torch_graph.instantiate()
            instance = self.torch_graph.raw_cuda_graph_exec()
        if self.torch_graph is not None and self.may_draw:
            graph = CudaGraph(instance, self.torch_graph.replay, self.pool)  # which advances the generator
        else:
            launch = cuda_driver.launcher(instance, self.caller, str(torch.version.cuda))
            graph = CudaGraph(instance, launch, self.pool if self.allocates else None, self.torch_graph)
        if self.torch_graph is None:
            weakref.finalize(graph, cuda_driver.destroy, captured, instance).atexit = False
        self.contexts.close()
        if self.runs and (status := graph.launch()):
            raise DeviceError(f"the first launch of a graph failed with CUDA error {status}")
        return graph

    def _end_torch_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_end()
            except RuntimeError:
                self.failed_to_end = True
                raise

    def abandon(self) -> None:
        """It asks the driver how far the capture got, since an interrupt may have come at any line."""
        if self.failed_to_end or not cuda_driver.is_free(self.stream):
            cuda_driver.abandon_capture(self.stream)
            if self.torch_graph is not None:
                # torch puts its allocator and its generator back only after a capture that ends well. So give it one.
                cuda_driver.begin_capture(self.stream)
                self._end_torch_capture(self.torch_graph)
                self.pool.first_graph = self.pool.first_graph or self.torch_graph


@contextmanager
def record(
    device: torch.device, stream: int, pool: CudaPool, calls: Sequence[Any], runs: bool = True
) -> Iterator[_Recorder]:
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
            contexts.callback(gc.enable)
            gc.disable()
        recorder = _Recorder(device, stream, pool, calls, runs, contexts)
        try:
            if calls and pool.reserve:  # one block, freed at once, which the graphs of every size cut their own from
                recorder.allocate(pool.reserve)
                pool.reserve = 0
            yield recorder
        finally:
            recorder.abandon()
