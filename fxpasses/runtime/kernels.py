"""Compiles each distinct kernel once for a process, and once for a disk cache."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fxpasses.cache import Store, digest
from fxpasses.codegen.compiler import Binary, Variant
from fxpasses.codegen.errors import DoesNotFit
from fxpasses.codegen.ir.launch import Source
from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.progress import progress

# A loaded kernel is small, and graphs may hold its address, so none is ever unloaded.
_LOADED: dict[tuple[Any, ...], Any] = {}


class Kernels:
    """The kernels of one device. `key()` covers all that a binary depends on besides its source."""

    def __init__(
        self, backend: DeviceBackend, device: torch.device, store: Store | None, key: Callable[[], str]
    ) -> None:
        self.backend, self.device, self.store, self.key = backend, device, store, key
        self.functions: dict[tuple[str, Variant], Any] = {}

    def get(self, source: Source, variant: Variant) -> Any:
        function = self.functions.get((source.name, variant))
        if function is None:
            self.prepare([(source, variant)])
            function = self.functions[source.name, variant]
        return function

    def prepare(self, kernels: Iterable[tuple[Source, Variant]]) -> None:
        """Compiles and loads them. Those that need more than the target has are left out, and then raised together."""
        key, target, too_large = self.key(), self.backend.target(self.device), {}
        wanted = {(key, self.device, source, variant): None for source, variant in kernels}
        missing = [entry for entry in wanted if entry not in _LOADED]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:  # Triton compiles without the GIL
            binaries = pool.map(lambda entry: self._binary(key, *entry[2:]), missing)
            for entry, (binary, is_new) in zip(
                missing, progress(binaries, "compiling kernels", len(missing)), strict=True
            ):
                COUNTERS.kernels_compiled += is_new
                if target and isinstance(binary, Binary) and binary.shared_memory > target.shared_memory:
                    needs = f"needs {binary.shared_memory} bytes of shared memory"
                    too_large[entry[2].name] = f"{needs}, and {target.name} has {target.shared_memory}"
                else:
                    _LOADED[entry] = self.backend.load(binary, self.device)
        if too_large:
            raise DoesNotFit(too_large)
        self.functions.update({(entry[2].name, entry[3]): _LOADED[entry] for entry in wanted})

    def _binary(self, device_key: str, source: Source, variant: Variant) -> tuple[Any, bool]:
        key = digest("kernel", device_key, source, sorted(variant.misaligned), variant.wide)
        data = self.store.get(key) if self.store else None
        if data is not None:
            return pickle.loads(data), False
        binary = self.backend.compile(source, variant, self.device)
        if self.store:
            self.store.put(key, pickle.dumps(binary))
        return binary, True
