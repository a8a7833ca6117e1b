"""All that a graph's code depends on besides the graph, and the cache keys that cover it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from pathlib import Path, PurePath
from typing import Any

import torch

from fxpasses.cache import Store, digest, open_store, source_digest
from fxpasses.codegen.lower import user_decompositions
from fxpasses.codegen.target import Target
from fxpasses.codegen.templates import LookupTable, has_custom_heuristics
from fxpasses.compat.probing import version_of
from fxpasses.devices import DeviceBackend, InterpreterBackend, backend_for
from fxpasses.errors import DeviceError, OptionError
from fxpasses.ops.cuts import CutSet
from fxpasses.options import Options
from fxpasses.runtime import Kernels

_INTERPRETER = InterpreterBackend()
_PLAIN = (int, float, str, bytes, Enum, PurePath, torch.dtype, torch.device)


@dataclass(frozen=True)
class Setting:
    device: torch.device
    backend: DeviceBackend
    options: Options
    target: Target | None  # None if no kernels are generated
    runs_kernels: bool
    store: Store | None
    table: LookupTable | None

    @classmethod
    def of(cls, device: torch.device, options: Options, watched: bool) -> Setting:
        """If someone is watching, a device that runs ATen still gets kernels, to show what a GPU would run."""
        if options.interpret and device.type not in ("cpu", "meta"):
            raise OptionError(f"interpret=True needs CPU tensors, and these are on {device}. Move them, or drop it.")
        backend = _INTERPRETER if options.interpret and device.type == "cpu" else backend_for(device)
        target = backend.target(device)
        if options.autotune and target is not None and type(backend).seconds is DeviceBackend.seconds:
            raise OptionError(f"{type(backend).__name__} cannot time kernels, for it has no `seconds`. Drop autotune.")
        shown = _INTERPRETER.target(device) if watched else None
        table = LookupTable(options.lookup_table) if options.lookup_table else None
        return cls(
            device,
            backend,
            options,
            target or shown,
            target is not None,
            open_store() if options.cache else None,
            table,
        )

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.backend, self.device, self.store, self._device_key)

    def _device_key(self) -> str:
        """Never remembered: a kernel's variant may be compiled long after its graph, under another configuration."""
        versions = torch.__version__, version_of("triton"), source_digest()
        kind: type = type(self.backend)
        config = _values_of(self.backend.config, f"{kind.__name__}.config")
        return digest(versions, self.device.type, self.target, _code_of(kind), config)

    @cached_property
    def code_key(self) -> str | None:
        """For generated programs, or None if a user's heuristic has a say in them."""
        if has_custom_heuristics(self.device.type):
            return None
        options, backends = self.options, torch.backends
        precision = [owner.fp32_precision for owner in (backends, backends.cuda.matmul, backends.mkldnn.matmul)]  # type: ignore[attr-defined]
        deterministic = torch.are_deterministic_algorithms_enabled()
        choosing = options.autotune, options.templates, options.verify, options.capture, self.runs_kernels
        return digest(self._device_key(), choosing, precision, deterministic)

    def trace_key(self, cuts: CutSet) -> str | None:
        """For whole traces. Without one, each partition is still keyed by what a rule or a decomposition made of it."""
        fills_table = self.table is not None and self.options.autotune
        if self.code_key is None or cuts.key is None or user_decompositions() or fills_table:
            return None
        return digest(self.code_key, str(self.device), cuts.key, self.table and self.table.cards)


@cache
def _code_of(backend: type) -> str:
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
