"""Everything that is specific to a kind of device, behind one interface, and the registry of its implementations."""

from __future__ import annotations

import importlib.metadata

import torch

from fxpasses.devices import compat
from fxpasses.devices.base import BrokenCapture, DeviceBackend, Graph, KernelTask, Recorder
from fxpasses.devices.cpu import CpuBackend, InterpreterBackend
from fxpasses.devices.cuda import CudaBackend
from fxpasses.errors import DeviceError

__all__ = [
    "BrokenCapture",
    "DeviceBackend",
    "Graph",
    "InterpreterBackend",
    "KernelTask",
    "Recorder",
    "backend_for",
    "register_device",
]

ENTRY_POINT_GROUP = "fxpasses.devices"

_BACKENDS: dict[str, DeviceBackend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


def register_device(device_type: str, backend: DeviceBackend) -> None:
    """Makes `backend` serve a device type. "privateuse1" stands for that device under whatever name it is given."""
    if not isinstance(backend, DeviceBackend):
        raise TypeError(f"register_device needs an instance of a DeviceBackend subclass, and got {backend!r}")
    _BACKENDS[device_type] = backend


def backend_for(device: torch.device) -> DeviceBackend:
    names = [device.type]
    if device.type == compat.privateuse1_name():
        names += ["privateuse1", "privateuseone"]
    for name in names:
        if name in _BACKENDS:
            return _BACKENDS[name]
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry.name in names:
            register_device(entry.name, entry.load()())
            return _BACKENDS[entry.name]
    raise DeviceError(
        f"fxpasses has no backend for the device type {device.type!r}. Register one with "
        f"fxpasses.register_device({device.type!r}, backend), or an entry point in the group {ENTRY_POINT_GROUP!r}."
    )
