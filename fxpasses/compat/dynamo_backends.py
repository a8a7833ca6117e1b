"""Dynamo's registry of backends, and what it wraps around them.

Needs: register_backend, list_backends, OptimizedModule, BackendCompilerFailed and flatten_graph_inputs.
Why: A source tree has no entry point, and `explain` unwraps compiled modules and errors.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxpasses.compat.probing import private_apis_for

with private_apis_for("its backend"):
    from torch._dynamo import OptimizedModule, list_backends, register_backend
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._dynamo.utils import flatten_graph_inputs

__all__ = ["BackendCompilerFailed", "flatten_graph_inputs", "list_backends", "register_backend"]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    return model._orig_mod if isinstance(model, OptimizedModule) else model
