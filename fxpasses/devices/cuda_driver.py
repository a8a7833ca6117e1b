"""The few calls of the CUDA driver that torch does not offer. They need a driver for CUDA 12.3 or later.

Handles are plain integers outside this module.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from fxpasses.devices.base import KernelTask
from fxpasses.errors import DeviceError
from fxpasses.executable.kernels import Binary

_SCRATCH_POINTERS = 2  # that Triton adds after a kernel's own parameters


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            f"fxpasses needs NVIDIA's bindings on a GPU: run `pip install cuda-bindings`. ({error})"
        ) from error
    return driver


def _call(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        _fail(name, status)
    return results


def _fail(name: str, status: Any) -> None:
    text = _driver().cuGetErrorString(status)[1] or b"unknown"
    raise DeviceError(f"{name} failed with CUDA error {int(status)}: {text.decode()}")


def _create(name: str, *arguments: Any) -> int:
    return int(_call(name, *arguments)[0])


def _with_edge_data(name: str, suffix: str) -> str:
    """In the bindings for CUDA 12, the plain name is still the form that knows no overlapping launches."""
    return name + suffix if hasattr(_driver(), name + suffix) else name


def bind_context(index: int) -> None:
    """Gives this thread the device's context. torch does so only when it first has work for the device."""
    if not _create("cuCtxGetCurrent"):
        _call("cuCtxSetCurrent", _create("cuDevicePrimaryCtxRetain", index))


def new_stream() -> int:
    """A stream of our own. torch's come from a small pool that the user's code draws from too."""
    return _create("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING)


@dataclass(frozen=True)
class CudaFunction:
    handle: Any
    threads: int
    shared_memory: int


def load(binary: Binary) -> CudaFunction:
    (function,) = _call("cuModuleGetFunction", _create("cuModuleLoadData", binary.code), binary.name.encode())
    limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, limit, binary.shared_memory)
    return CudaFunction(function, binary.threads, binary.shared_memory)


class _Arguments:
    """One 8-byte cell an argument. A 32-bit parameter reads its cell's first half, which holds the low bits."""

    def __init__(self, values: Sequence[Any]) -> None:
        count = len(values) + _SCRATCH_POINTERS
        self.format = "".join(["d" if type(value) is float else "q" for value in values])
        self.cells = (ctypes.c_uint64 * count)()
        start = ctypes.addressof(self.cells)
        self.pointers = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        self.address = ctypes.addressof(self.pointers)
        self.set(values)

    def set(self, values: Sequence[Any]) -> None:
        struct.pack_into(self.format, self.cells, 0, *values)


def _shaped(parameters: Any, task: KernelTask) -> Any:
    parameters.gridDimX, parameters.blockDimX = task.programs, task.function.threads
    parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
    parameters.sharedMemBytes = task.function.shared_memory
    return parameters


@cache
def _overlap() -> list[Any]:
    attribute = _driver().CUlaunchAttribute()
    attribute.id = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return [attribute]


def _prepared(task: KernelTask, stream: int) -> tuple[Any, _Arguments]:
    config = _shaped(_driver().CUlaunchConfig(), task)
    config.hStream = stream
    if task.overlaps:
        config.attrs, config.numAttrs = _overlap(), 1
    return config, _Arguments(task.arguments)


def launch(task: KernelTask, stream: int) -> None:
    config, arguments = _prepared(task, stream)
    _call("cuLaunchKernelEx", config, task.function.handle, arguments.address, 0)


def kernel_launcher(task: KernelTask, stream: int) -> Callable[[], None]:
    config, arguments = _prepared(task, stream)
    return _with_present_arguments(
        task, arguments, "cuLaunchKernelEx", config, task.function.handle, arguments.address, 0
    )


def _with_present_arguments(task: KernelTask, arguments: _Arguments, name: str, *given: Any) -> Callable[[], None]:
    call = partial(getattr(_driver(), name), *given)

    def run() -> None:
        arguments.set(task.arguments)
        if status := call()[0]:
            _fail(name, status)

    return run


def _relaxed() -> Any:
    return _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def begin_capture(stream: int) -> None:
    _call("cuStreamBeginCapture", stream, _relaxed())


def end_capture(stream: int) -> int:
    return _create("cuStreamEndCapture", stream)


def is_capturing(stream: int) -> bool:
    """Whether a capture is under way, and has not been broken."""
    return _capture_status(stream) == _driver().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE


def is_free(stream: int) -> bool:
    """Whether it is in no capture. The default stream is not free while it would break one."""
    return _capture_status(stream) == _driver().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def _capture_status(stream: int) -> Any:
    failure, status = _driver().cuStreamIsCapturing(stream)
    return None if failure else status


def abandon_capture(stream: int) -> None:
    failure, graph = _driver().cuStreamEndCapture(stream)
    if not failure:
        _driver().cuGraphDestroy(graph)


def drain(stream: int) -> bool:
    """Waits for a stream's work, unless it is being captured. Captures of other streams are not disturbed."""
    if not is_free(stream):
        return False
    (mode,) = _call("cuThreadExchangeStreamCaptureMode", _relaxed())
    try:
        _driver().cuStreamSynchronize(stream)  # an error here is one that torch's next call reports
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(mode)
    return True


def capture_frontier(stream: int) -> tuple[int, ...]:
    """The nodes that the next captured work would wait for. It raises if the capture has been broken."""
    status, _, _, nodes, *_ = _call(_with_edge_data("cuStreamGetCaptureInfo", "_v3"), stream)
    if status != _driver().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DeviceError("the capture was invalidated")
    return tuple(map(int, nodes))


def set_capture_frontier(stream: int, nodes: Sequence[int]) -> None:
    """Forks and joins the capture, as events between several streams would."""
    name, handles = _with_edge_data("cuStreamUpdateCaptureDependencies", "_v2"), [*map(_driver().CUgraphNode, nodes)]
    replace = _driver().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    _call(name, stream, handles, None, len(handles), replace)


def instantiate(graph: int) -> int:
    return _create("cuGraphInstantiate", graph, 0)


def destroy(graph: int, instance: int) -> None:
    _driver().cuGraphExecDestroy(instance)  # it does not wait: a launch in flight runs on, and is freed after
    _driver().cuGraphDestroy(graph)


def launcher(instance: int, stream: int, cuda_version: str) -> Callable[[], int]:
    """Launches through the CUDA runtime that torch has loaded, because torch.profiler shows only its calls.

    The bindings have a copy of the runtime of their own.
    """
    return partial(_torchs_runtime(cuda_version).cudaGraphLaunch, ctypes.c_void_p(instance), ctypes.c_void_p(stream))


@cache
def _torchs_runtime(version: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudart.so.{version.partition('.')[0]}")


def updater(instance: int, node: int, task: KernelTask) -> Callable[[], None]:
    """A function that gives a kernel node the task's present arguments. Launches already queued keep the old ones."""
    driver, arguments = _driver(), _Arguments(task.arguments)
    parameters = _shaped(driver.CUDA_KERNEL_NODE_PARAMS(), task)
    parameters.func, parameters.kernelParams = task.function.handle, arguments.address
    handles = driver.CUgraphExec(instance), driver.CUgraphNode(node)
    return _with_present_arguments(task, arguments, "cuGraphExecKernelNodeSetParams", *handles, parameters)
