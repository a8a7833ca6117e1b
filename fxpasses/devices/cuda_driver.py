"""The few calls of the CUDA driver that torch does not offer. They need a driver for CUDA 12.3 or later."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from fxpasses.codegen.compiler import Binary
from fxpasses.devices.base import KernelTask
from fxpasses.errors import DeviceError

_MAX_DYNAMIC_SHARED_MEMORY = 8  # CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
_NON_BLOCKING = 1  # CUstream_flags
_RELAXED = 2  # CUstreamCaptureMode
NOT_CAPTURING, CAPTURING, BROKEN = 0, 1, 2  # CUstreamCaptureStatus
_SET_DEPENDENCIES = 1  # CUstreamUpdateCaptureDependencies_flags
_SCRATCH_POINTERS = 2  # that Triton adds after a kernel's own parameters


class _Attribute(ctypes.Structure):
    _fields_ = [("id", c_uint64), ("value", c_int * 16)]


class _LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    ]


class _NodeParameters(ctypes.Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    ]


_OVERLAP = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _runtime(version: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudart.so.{version.partition('.')[0]}")


def _check(status: int, name: str) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DeviceError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_library(), name)(*arguments), name)


def _create(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


def bind_context(index: int) -> None:
    """Gives this thread the device's context. torch does so only when it first has work for the device."""
    if not _create("cuCtxGetCurrent"):
        _call("cuCtxSetCurrent", _create("cuDevicePrimaryCtxRetain", index))


def new_stream() -> int:
    """A stream of our own. torch's come from a small pool that the user's code draws from too."""
    return _create("cuStreamCreate", _NON_BLOCKING).value or 0


@dataclass(frozen=True)
class Function:
    handle: c_void_p
    threads: int
    shared_memory: int


def load(binary: Binary) -> Function:
    function = _create("cuModuleGetFunction", _create("cuModuleLoadData", binary.code), binary.name.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_MEMORY, binary.shared_memory)
    return Function(function, binary.threads, binary.shared_memory)


class _Arguments:
    """One 8-byte cell an argument. A 32-bit parameter reads its cell's first half, which holds the low bits."""

    def __init__(self, values: Sequence[Any]) -> None:
        count = len(values) + _SCRATCH_POINTERS
        self.format = "".join(["d" if type(value) is float else "q" for value in values])
        self.cells = (c_uint64 * count)()
        start = ctypes.addressof(self.cells)
        self.pointers = (c_void_p * count)(*range(start, start + 8 * count, 8))
        self.set(values)

    def set(self, values: Sequence[Any]) -> None:
        struct.pack_into(self.format, self.cells, 0, *values)


def launch(task: KernelTask, stream: int) -> None:
    function, arguments = task.function, _Arguments(task.arguments)
    shape = (task.programs, 1, 1), (function.threads, 1, 1), function.shared_memory
    config = _LaunchConfig(*shape, stream, _OVERLAP, task.overlaps)
    _call("cuLaunchKernelEx", byref(config), function.handle, arguments.pointers, None)


def begin_capture(stream: int) -> None:
    _call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)


def end_capture(stream: int) -> c_void_p:
    graph = c_void_p()
    _call("cuStreamEndCapture", c_void_p(stream), byref(graph))
    return graph


def capture_status(stream: int) -> int:
    """NOT_CAPTURING, CAPTURING or BROKEN. The default stream counts as broken while it would break a capture."""
    status = c_int()
    return BROKEN if _library().cuStreamIsCapturing(c_void_p(stream), byref(status)) else status.value


def abandon_capture(stream: int) -> None:
    graph = c_void_p()
    if not _library().cuStreamEndCapture(c_void_p(stream), byref(graph)):
        _library().cuGraphDestroy(graph)


def drain(stream: int) -> bool:
    """Waits for a stream's work, unless it is being captured. Captures of other streams are not disturbed."""
    if capture_status(stream) != NOT_CAPTURING:
        return False
    mode = c_int(_RELAXED)
    _library().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        _library().cuStreamSynchronize(c_void_p(stream))  # an error here is one that torch's next call reports
    finally:
        _library().cuThreadExchangeStreamCaptureMode(byref(mode))
    return True


def capture_frontier(stream: int) -> tuple[int, ...]:
    """The nodes that the next captured work would wait for. It raises if the capture has been broken."""
    status, nodes, edges, count = c_int(), POINTER(c_void_p)(), c_void_p(), c_size_t()
    _call(
        "cuStreamGetCaptureInfo_v3",
        c_void_p(stream),
        byref(status),
        None,
        None,
        byref(nodes),
        byref(edges),
        byref(count),
    )
    if status.value != CAPTURING:
        raise DeviceError("the capture was invalidated")
    return tuple(nodes[i] for i in range(count.value))


def set_capture_frontier(stream: int, nodes: Sequence[int]) -> None:
    """Forks and joins the capture, as events between several streams would."""
    array = (c_void_p * len(nodes))(*nodes) if nodes else None
    _call(
        "cuStreamUpdateCaptureDependencies_v2", c_void_p(stream), array, None, c_size_t(len(nodes)), _SET_DEPENDENCIES
    )


def instantiate(graph: c_void_p) -> c_void_p:
    return _create("cuGraphInstantiateWithFlags", graph, c_uint64(0))


def destroy(graph: c_void_p, executable: c_void_p) -> None:
    _library().cuGraphExecDestroy(executable)  # it does not wait: a launch in flight runs on, and is freed after
    _library().cuGraphDestroy(graph)


def launcher(executable: c_void_p, stream: int, cuda_version: str) -> Callable[[], int]:
    """Launches through the CUDA runtime that torch has loaded, because torch.profiler shows only its calls."""
    return partial(_runtime(cuda_version).cudaGraphLaunch, executable, c_void_p(stream))


def updater(executable: c_void_p, node: int, task: KernelTask) -> Callable[[], None]:
    """A function that gives a kernel node the task's present arguments. Launches already queued keep the old ones."""
    function, arguments = task.function, _Arguments(task.arguments)
    shape = (task.programs, 1, 1), (function.threads, 1, 1), function.shared_memory
    parameters = byref(_NodeParameters(function.handle, *shape, ctypes.addressof(arguments.pointers)))
    call, raw = _library().cuGraphExecKernelNodeSetParams_v2, c_void_p(node)

    def update() -> None:
        arguments.set(task.arguments)
        _check(call(executable, raw, parameters), "cuGraphExecKernelNodeSetParams")

    return update
