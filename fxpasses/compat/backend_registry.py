"""Registers the backend where no entry point does, without importing Dynamo.

Needs: The module of Dynamo's registry, and a place at the start of sys.meta_path.
Why: A source tree has no entry point, and a process that only loads saved files must not wait for Dynamo's import.
Versions: torch 2.11 to 2.16.
Probe: tests/standalone starts a process from a bare source tree.
On failure: torch.compile says that it knows no such backend. Installing the package mends that.
"""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def register_with_dynamo(name: str, backend: Callable[..., Any]) -> None:
    """At once if Dynamo has been imported, and else when it is."""

    def register(registry: ModuleType) -> None:
        from importlib.metadata import entry_points

        if name not in registry._COMPILER_FNS and not entry_points(group="torch_dynamo_backends", name=name):
            registry.register_backend(backend, name)

    if _REGISTRY in sys.modules:
        register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterImport(register))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, then: Callable[[ModuleType], None]) -> None:
        self.then = then

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_then(module: ModuleType) -> None:
                execute(module)
                self.then(module)

            spec.loader.exec_module = execute_and_then
        return spec
