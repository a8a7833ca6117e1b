"""Cut FX graphs around ops that a CUDA graph cannot hold, and replay the rest. See docs/api.md for every name here."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fxpasses.compat.old_pickles import MovedModules
from fxpasses.registration import register_backend

if TYPE_CHECKING:
    from fxpasses.codegen.errors import CompileError, LookupTableError
    from fxpasses.codegen.lower import register_decomposition
    from fxpasses.codegen.target import Target
    from fxpasses.codegen.templates import override_heuristic, register_heuristic
    from fxpasses.devices import DeviceBackend, register_device
    from fxpasses.diagnostics.counters import stats
    from fxpasses.errors import (
        FxpassesError,
        FxpassesWarning,
        OpNameError,
        OptionError,
        VerificationError,
        VersionError,
    )
    from fxpasses.partition import Plan, Rule, apply_partition_pass
    from fxpasses.report import Report, explain
    from fxpasses.viz import render, to_dot

__all__ = [
    "CompileError",
    "DeviceBackend",
    "FxpassesError",
    "FxpassesWarning",
    "LookupTableError",
    "OpNameError",
    "OptionError",
    "Plan",
    "Report",
    "Rule",
    "Target",
    "VerificationError",
    "VersionError",
    "apply_partition_pass",
    "explain",
    "override_heuristic",
    "register_decomposition",
    "register_device",
    "register_heuristic",
    "render",
    "stats",
    "to_dot",
]

# Each name is imported on first use, so that `fxpasses --help` does not wait for torch.
_HOMES = {
    "codegen.errors": ("CompileError", "LookupTableError"),
    "codegen.lower": ("register_decomposition",),
    "codegen.target": ("Target",),
    "codegen.templates": ("override_heuristic", "register_heuristic"),
    "diagnostics.counters": ("stats",),
    "devices": ("DeviceBackend", "register_device"),
    "errors": ("FxpassesError", "FxpassesWarning", "OpNameError", "OptionError", "VerificationError", "VersionError"),
    "partition": ("Plan", "Rule", "apply_partition_pass"),
    "report": ("Report", "explain"),
    "viz": ("render", "to_dot"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


register_backend()
sys.meta_path.append(MovedModules())
