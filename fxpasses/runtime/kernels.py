"""Compiles each distinct kernel once for a process, and once for a disk cache."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fxpasses.cache.digests import digest
from fxpasses.cache.store import DiskStore
from fxpasses.devices import DeviceBackend
from fxpasses.devices.toolchain import toolchain_key
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.diagnostics.progress import progress
from fxpasses.errors import DoesNotFit
from fxpasses.executable.definition import Executable
from fxpasses.executable.kernels import Binary, Source, Variant
from fxpasses.executable.target import Target

# Each binary with its function. A loaded kernel is small, and graphs may hold its address, so none is ever unloaded.
_LOADED: dict[tuple[Any, ...], tuple[Any, Any]] = {}


class KernelCache:
    """The kernels of one device, for code that was generated for `target`."""

    def __init__(
        self, backend: DeviceBackend, device: torch.device, target: Target | None, store: DiskStore | None = None
    ) -> None:
        self.backend, self.device, self.target, self.store = backend, device, target, store
        self.functions: dict[tuple[str, Variant], Any] = {}
        self.binaries: dict[tuple[str, Variant], Any] = {}

    def toolchain(self) -> str:
        """Never remembered: a kernel's variant may be compiled long after its graph, under another configuration."""
        return toolchain_key(self.backend, self.device, self.target)

    def get(self, source: Source, variant: Variant) -> Any:
        function = self.functions.get((source.name, variant))
        if function is None:
            self.prepare([(source, variant)])
            function = self.functions[source.name, variant]
        return function

    def prepare(self, kernels: Iterable[tuple[Source, Variant]], built: Executable | None = None) -> None:
        """Compiles and loads them. Those that need more than the target has are left out, and then raised together.

        The binaries in `built` are used if the same toolchain made them.
        """
        key, target, too_large = self.toolchain(), self.backend.target(self.device), {}
        at_hand = built.binaries if built and built.toolchain == key else {}
        wanted = {(key, self.device, source, variant): None for source, variant in kernels}
        missing = [entry for entry in wanted if entry not in _LOADED]

        def binary_for(source: Source, variant: Variant) -> tuple[Any, bool]:
            found = at_hand.get((source.name, variant))
            return (found, False) if found else self._binary(key, source, variant)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:  # Triton compiles without the GIL
            binaries = pool.map(lambda entry: binary_for(*entry[2:]), missing)
            for entry, (binary, is_new) in zip(
                missing, progress(binaries, "compiling kernels", len(missing)), strict=True
            ):
                COUNTERS.kernels_compiled += is_new
                if target and isinstance(binary, Binary) and binary.shared_memory > target.shared_memory:
                    needs = f"needs {binary.shared_memory} bytes of shared memory"
                    too_large[entry[2].name] = f"{needs}, and {target.name} has {target.shared_memory}"
                else:
                    _LOADED[entry] = binary, self.backend.load(binary, self.device)
        if too_large:
            raise DoesNotFit(too_large)
        for entry in wanted:
            self.binaries[entry[2].name, entry[3]], self.functions[entry[2].name, entry[3]] = _LOADED[entry]

    def _binary(self, toolchain: str, source: Source, variant: Variant) -> tuple[Any, bool]:
        key = digest("kernel", toolchain, source, sorted(variant.misaligned), variant.wide)
        data = self.store.get(key) if self.store else None
        if data is not None:
            return pickle.loads(data), False
        binary = self.backend.compile(source, variant, self.device)
        if self.store:
            self.store.put(key, pickle.dumps(binary))
        return binary, True
