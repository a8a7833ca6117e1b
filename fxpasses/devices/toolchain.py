"""The key for all that a kernel's binary depends on besides its source."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import torch

from fxpasses.cache.digests import digest, source_digest
from fxpasses.compat.probing import version_of
from fxpasses.devices.base import DeviceBackend
from fxpasses.errors import DeviceError
from fxpasses.executable.target import Target

_PLAIN = (int, float, str, bytes, Enum, PurePath, torch.dtype, torch.device)


def toolchain_key(backend: DeviceBackend, device: torch.device, target: Target | None) -> str:
    versions = torch.__version__, version_of("triton"), source_digest()
    kind: type = type(backend)
    return digest(versions, device.type, target, code_of(kind), settings_of(backend))


def settings_of(backend: DeviceBackend) -> Any:
    return _values_of(backend.config, f"{type(backend).__name__}.config")


@cache
def code_of(backend: type) -> str:
    """A backend's name, and the text of the files that define it."""
    parts: list[Any] = []
    for cls in backend.__mro__[:-1]:
        file = getattr(inspect.getmodule(cls), "__file__", None)
        parts += [cls.__qualname__, Path(file).read_bytes() if file and Path(file).is_file() else None]
    return digest(*parts)


def _values_of(config: Any, where: str) -> Any:
    """A backend's configuration as something whose repr is the same in every process."""
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        kind = type(config).__qualname__
        return kind, _values_of(
            {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}, where
        )
    if hasattr(config, "get_config_copy"):
        return _values_of(config.get_config_copy(), where)
    if isinstance(config, Mapping):
        return sorted((repr(key), _values_of(value, f"{where}.{key}")) for key, value in config.items())
    if isinstance(config, set | frozenset):
        return sorted(repr(_values_of(value, where)) for value in config)
    if isinstance(config, list | tuple):
        return [_values_of(value, where) for value in config]
    if config is None or isinstance(config, _PLAIN):
        return config
    # Its repr may stay the same while it changes, and stale code would then be loaded.
    raise DeviceError(
        f"{where} is a {type(config).__name__}, which cannot enter a cache key. Use a dataclass or a torch config "
        "module that holds numbers, strings, enums, paths, dtypes and containers of these."
    )
