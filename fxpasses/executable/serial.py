"""The serial form: a zip archive of one JSON document, and the bytes of the binaries and the constant tensors.

The document lists records, each as its class's name and its fields, with a record's parts before it. Reading it builds
only the classes below, and runs nothing.
"""

from __future__ import annotations

import dataclasses
import io
import json
import struct
import zipfile
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpasses.errors import CompileError, FormatError, NotStorable
from fxpasses.executable import definition, kernels, plans, stages
from fxpasses.executable.formulas import Formula
from fxpasses.executable.layouts import Layout
from fxpasses.executable.literals import TORCH_CONSTANTS, Opaque
from fxpasses.executable.target import Target

VERSION = 4

T = TypeVar("T")

_DOCUMENT = "executable.json"
_RECORDS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Formula, Layout, Target, kernels.Source, kernels.Variant, kernels.Binary),
        *(plans.BufferSpec, plans.TensorRef, plans.Address, plans.KernelLaunch, plans.LibraryCall, plans.Decision),
        *(stages.ValueRef, stages.CallOp, stages.CheckLayout, stages.CheckShape, stages.CopyIfHeld, stages.MakeView),
        *(definition.Symbol, definition.TensorType, definition.Input, definition.Output, definition.Allocation),
        *(plans.Touch, plans.Footprint, plans.LaunchPlan, stages.RunPlan, stages.Stage, definition.Executable),
    )
}
_FIELDS = {
    cls: Layout._fields if cls is Layout else tuple(field.name for field in dataclasses.fields(cls))
    for cls in _RECORDS.values()
}


def to_bytes(data: Any) -> bytes:
    """Takes an Executable or any of its parts. One that holds an Opaque raises NotStorable."""
    encoder = _Encoder()
    top = encoder.encode(data)
    document = json.dumps({"version": VERSION, "records": encoder.records, "top": top}, separators=(",", ":"))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in [
            (_DOCUMENT, document.encode()),
            *((str(i), blob) for i, blob in enumerate(encoder.blobs)),
        ]:
            archive.writestr(zipfile.ZipInfo(name), content)  # with no date, so that equal data gives equal bytes
    return file.getvalue()


def from_bytes(data: bytes, expected: type[T], devices: Mapping[str, torch.device] | None = None) -> T:
    """`devices` gives others in the place of those that were stored."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            document = json.loads(archive.read(_DOCUMENT))
            if document["version"] != VERSION:
                raise ValueError(f"it has version {document['version']!r}, and this release reads version {VERSION}")
            decoder = _Decoder(archive, devices or {})
            for name, *fields in document["records"]:
                decoder.records.append(_RECORDS[name](*map(decoder.decode, fields)))
            found = decoder.decode(document["top"])
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError, AttributeError, NotImplementedError) as error:
        raise FormatError(f"The stored {expected.__name__} cannot be read: {error!r}. Compile it again.") from error
    if not isinstance(found, expected):
        raise FormatError(f"Expected a stored {expected.__name__}, but found a {type(found).__name__}.")
    return found


class _Encoder:
    """A tuple is a JSON list. What JSON lacks is an object with one key, which names its kind."""

    def __init__(self) -> None:
        self.records: list[list[Any]] = []
        self.blobs: list[bytes] = []
        self.known: dict[int | str, int] = {}  # by identity, and for small records by their text too

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in _FIELDS:
            return {"record": self.record(value)}
        match value:
            case tuple():
                return [self.encode(item) for item in value]
            case list():
                return {"list": self.encode(tuple(value))}
            case frozenset():
                return {"set": self.encode(tuple(sorted(value)))}
            case dict():
                return {"dict": self.encode(tuple(value.items()))}
            case float():
                return {"float": struct.pack(">d", value).hex()}
            case complex():
                return {"complex": self.encode((value.real, value.imag))}
            case bytes():
                self.blobs.append(value)
                return {"bytes": len(self.blobs) - 1}
            case torch.device():
                return {"device": str(value)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
            case Tensor():
                return {"tensor": self.encode(_parts_of(value))}
            case Opaque():
                raise NotStorable(f"it holds a {value.name}, which would mean nothing to another process")
        raise CompileError(
            f"fxpasses could not store its compiled code, which holds a {kind.__name__}. Please report it. "
            "The option cache=False avoids it."
        )

    def record(self, value: Any) -> int:
        if id(value) not in self.known:
            row = [type(value).__name__, *(self.encode(getattr(value, name)) for name in _FIELDS[type(value)])]
            key = repr(row) if isinstance(value, Layout | Formula) else id(value)
            self.known[id(value)] = self.known.setdefault(key, len(self.records))
            if self.known[key] == len(self.records):
                self.records.append(row)
        return self.known[id(value)]


class _Decoder:
    def __init__(self, archive: zipfile.ZipFile, devices: Mapping[str, torch.device]) -> None:
        self.archive, self.devices = archive, devices
        self.records: list[Any] = []

    def decode(self, data: Any) -> Any:
        if type(data) is list:
            return tuple([self.decode(item) for item in data])
        if type(data) is not dict:
            return data
        ((kind, content),) = data.items()
        match kind:
            case "record":
                return self.records[content]
            case "list" | "set" | "dict":
                return {"list": list, "set": frozenset, "dict": dict}[kind](self.decode(content))
            case "float":
                return struct.unpack(">d", bytes.fromhex(content))[0]
            case "complex":
                return complex(*self.decode(content))
            case "bytes":
                return self.archive.read(str(content))
            case "device":
                return self.devices.get(content) or torch.device(content)
            case "torch" if isinstance(constant := vars(torch).get(content), TORCH_CONSTANTS):
                return constant
            case "tensor":
                return _tensor_of(*self.decode(content))
        raise ValueError(f"{data!r} is no value")


def _parts_of(tensor: Tensor) -> tuple[Any, ...]:
    storage = b"" if tensor.is_meta else _as_bytes(tensor).cpu().numpy().tobytes()
    return tensor.device, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), storage


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _tensor_of(device: torch.device, dtype: torch.dtype, sizes: Any, strides: Any, offset: int, data: bytes) -> Tensor:
    if not data:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    memory = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device, copy=True)
    return memory[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype).as_strided(sizes, strides, offset)
