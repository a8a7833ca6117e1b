"""Everything that is specific to a kind of device, behind one interface, and the registry of its implementations."""

from __future__ import annotations

import importlib.metadata

import torch

from fxpasses.compat.device_state import privateuse1_name
from fxpasses.devices.base import BrokenCapture, DeviceBackend, Graph, KernelTask, Recorder
from fxpasses.devices.building import compile_binary, interpreted
from fxpasses.devices.cpu import CpuBackend, InterpreterBackend
from fxpasses.devices.cuda import CudaBackend
from fxpasses.errors import DeviceError, OptionError
from fxpasses.executable.kernels import Binary, Source, Variant

__all__ = [
    "Binary",
    "BrokenCapture",
    "DeviceBackend",
    "DeviceError",
    "Graph",
    "InterpreterBackend",
    "KernelTask",
    "Recorder",
    "Source",
    "Variant",
    "backend_for",
    "compile_binary",
    "interpreted",
    "register_device",
]

ENTRY_POINT_GROUP = "fxpasses.devices"
INTERPRETER = InterpreterBackend()

_BACKENDS: dict[str, DeviceBackend] = {"cpu": CpuBackend(), "cuda": CudaBackend(), "meta": DeviceBackend()}


def register_device(device_type: str, backend: DeviceBackend) -> None:
    """Makes `backend` serve a device type. "privateuse1" stands for that device under whatever name it is given."""
    if not isinstance(device_type, str) or not device_type or ":" in device_type:
        raise TypeError(f'register_device needs the name of a device type, such as "xpu", and got {device_type!r}')
    if not isinstance(backend, DeviceBackend):
        raise TypeError(f"register_device needs an instance of a DeviceBackend subclass, and got {backend!r}")
    _BACKENDS[device_type] = backend


def backend_for(device: torch.device) -> DeviceBackend:
    names = [device.type]
    if device.type == privateuse1_name():
        names += ["privateuse1", "privateuseone"]
    for name in names:
        if name in _BACKENDS:
            return _BACKENDS[name]
    for name in names:
        for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
            return _BACKENDS.setdefault(name, _from_entry_point(entry))
    raise DeviceError(
        f"fxpasses has no backend for the device type {device.type!r}. Register one with "
        f"fxpasses.register_device({device.type!r}, backend), or an entry point in the group {ENTRY_POINT_GROUP!r}."
    )


def backend_under(device: torch.device, interpret: bool) -> DeviceBackend:
    """The same, with the option `interpret`."""
    if interpret and device.type not in ("cpu", "meta"):
        raise OptionError(f"interpret=True needs CPU tensors, and these are on {device}. Move them, or drop it.")
    return INTERPRETER if interpret and device.type == "cpu" else backend_for(device)


def _from_entry_point(entry: importlib.metadata.EntryPoint) -> DeviceBackend:
    where = f"The entry point `{entry.name} = {entry.value}` in the group {ENTRY_POINT_GROUP!r}"
    try:
        found = entry.load()
        backend = found() if callable(found) else found
    except Exception as error:
        raise DeviceError(f"{where} failed with {error!r}. Repair or uninstall its package.") from error
    if not isinstance(backend, DeviceBackend):
        raise DeviceError(f"{where} gave {backend!r}. It must name a DeviceBackend subclass, or an instance of one.")
    return backend
