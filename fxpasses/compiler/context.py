"""All that a graph's code depends on besides the graph, and the cache keys that cover it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch

from fxpasses.cache.digests import digest
from fxpasses.cache.store import DiskStore, open_store
from fxpasses.codegen.lower import user_decompositions
from fxpasses.codegen.templates import Heuristics, LookupTable
from fxpasses.devices import INTERPRETER, DeviceBackend, backend_under
from fxpasses.errors import OptionError
from fxpasses.executable.target import Target
from fxpasses.ops.cuts import CutSet
from fxpasses.options import Options
from fxpasses.runtime.kernels import KernelCache


@dataclass(frozen=True)
class CompileContext:
    device: torch.device
    backend: DeviceBackend
    options: Options
    target: Target | None  # None if no kernels are generated
    runs_kernels: bool
    store: DiskStore | None
    table: LookupTable | None
    passes_key: str | None
    heuristics: Heuristics = field(default_factory=Heuristics)

    @classmethod
    def of(
        cls,
        device: torch.device,
        options: Options,
        watched: bool,
        backend: DeviceBackend | None = None,
        passes_key: str | None = "",
    ) -> CompileContext:
        """If someone is watching, a device that runs ATen still gets kernels, to show what a GPU would run.

        `passes_key` is None if the user's passes have none, and then nothing is cached.
        """
        backend = backend or backend_under(device, options.interpret)
        target = backend.target(device)
        if options.autotune and target is not None and type(backend).seconds is DeviceBackend.seconds:
            raise OptionError(f"{type(backend).__name__} cannot time kernels, for it has no `seconds`. Drop autotune.")
        shown = INTERPRETER.target(device) if watched else None
        table = LookupTable(options.lookup_table) if options.lookup_table else None
        return cls(
            device,
            backend,
            options,
            target or shown,
            target is not None,
            open_store() if options.cache and passes_key is not None else None,
            table,
            passes_key,
        )

    @cached_property
    def kernels(self) -> KernelCache:
        return KernelCache(self.backend, self.device, self.target, self.store)

    @cached_property
    def code_key(self) -> str | None:
        """For generated programs, or None if a user's heuristic has a say in them."""
        if self.heuristics.are_custom(self.device.type):
            return None
        options, backends = self.options, torch.backends
        precision = [owner.fp32_precision for owner in (backends, backends.cuda.matmul, backends.mkldnn.matmul)]  # type: ignore[attr-defined]
        deterministic = torch.are_deterministic_algorithms_enabled()
        choosing = options.autotune, options.templates, options.verify, options.capture, self.runs_kernels
        return digest(self.kernels.toolchain(), choosing, precision, deterministic, self.passes_key)

    def trace_key(self, cuts: CutSet) -> str | None:
        """For whole traces. Without one, each partition is still keyed by what a rule or a decomposition made of it."""
        fills_table = self.table is not None and self.options.autotune
        if self.code_key is None or cuts.key is None or user_decompositions() or fills_table:
            return None
        return digest(self.code_key, str(self.device), cuts.key, self.table and self.table.cards)
