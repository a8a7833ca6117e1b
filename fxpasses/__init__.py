"""Cut FX graphs around ops that a CUDA graph cannot hold, and replay the rest. See docs/api.md for every name here."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fxpasses.compat.backend_registry import register_with_dynamo
from fxpasses.compat.old_pickles import MovedModules
from fxpasses.diagnostics import notices

if TYPE_CHECKING:
    from fxpasses.backend import explain
    from fxpasses.codegen.lower import register_decomposition
    from fxpasses.codegen.templates import override_heuristic, register_heuristic
    from fxpasses.compiler.report import Report
    from fxpasses.devices import DeviceBackend, register_device
    from fxpasses.diagnostics.counters import stats
    from fxpasses.errors import (
        CompileError,
        FormatError,
        FxpassesError,
        FxpassesWarning,
        InputError,
        LookupTableError,
        NotStorable,
        OpNameError,
        OptionError,
        PassError,
        VerificationError,
        VersionError,
    )
    from fxpasses.executable.target import Target
    from fxpasses.partition import Plan, Rule, apply_partition_pass
    from fxpasses.passes.rewriting.rule import rewrite
    from fxpasses.runtime.warming import warm_up
    from fxpasses.standalone.compiling import compile
    from fxpasses.standalone.loading import load
    from fxpasses.standalone.model import CompiledModel
    from fxpasses.standalone.saving import save
    from fxpasses.viz import render, to_dot

__all__ = [
    "CompileError",
    "CompiledModel",
    "DeviceBackend",
    "FormatError",
    "FxpassesError",
    "FxpassesWarning",
    "InputError",
    "LookupTableError",
    "NotStorable",
    "OpNameError",
    "OptionError",
    "PassError",
    "Plan",
    "Report",
    "Rule",
    "Target",
    "VerificationError",
    "VersionError",
    "apply_partition_pass",
    "compile",
    "explain",
    "load",
    "override_heuristic",
    "register_decomposition",
    "register_device",
    "register_heuristic",
    "render",
    "rewrite",
    "save",
    "stats",
    "to_dot",
    "warm_up",
]

# Each name is imported on first use, so that `fxpasses --help` does not wait for torch.
_HOMES = {
    "backend": ("explain",),
    "codegen.lower": ("register_decomposition",),
    "executable.target": ("Target",),
    "codegen.templates": ("override_heuristic", "register_heuristic"),
    "diagnostics.counters": ("stats",),
    "devices": ("DeviceBackend", "register_device"),
    "errors": (
        "CompileError",
        "FormatError",
        "FxpassesError",
        "FxpassesWarning",
        "InputError",
        "LookupTableError",
        "NotStorable",
        "OpNameError",
        "OptionError",
        "PassError",
        "VerificationError",
        "VersionError",
    ),
    "partition": ("Plan", "Rule", "apply_partition_pass"),
    "passes.rewriting.rule": ("rewrite",),
    "compiler.report": ("Report",),
    "runtime.warming": ("warm_up",),
    "standalone.compiling": ("compile",),
    "standalone.loading": ("load",),
    "standalone.model": ("CompiledModel",),
    "standalone.saving": ("save",),
    "viz": ("render", "to_dot"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


def _lazy_backend(*args: Any, **kwargs: Any) -> Any:
    """Stands in for the real one, whose import can wait."""
    from fxpasses.backend import backend

    return backend(*args, **kwargs)


_lazy_backend.reset = notices.forget  # type: ignore[attr-defined]
register_with_dynamo(__name__, _lazy_backend)
sys.meta_path.append(MovedModules())
