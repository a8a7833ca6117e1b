"""What Dynamo wraps around modules, backends and their errors.

Needs: OptimizedModule, BackendCompilerFailed and flatten_graph_inputs.
Why: `explain` unwraps compiled modules and errors, and compiled autograd passes lists as inputs.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxpasses.compat.probing import private_apis_for

with private_apis_for("its backend"):
    from torch._dynamo import OptimizedModule
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._dynamo.utils import flatten_graph_inputs

__all__ = ["BackendCompilerFailed", "flatten_graph_inputs"]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    return model._orig_mod if isinstance(model, OptimizedModule) else model
