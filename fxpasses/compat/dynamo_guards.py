"""A guard that Dynamo lacks.

Needs: install_guard.
Why: Dynamo does not guard on forward-mode differentiation.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.tensor_internals import in_dual_level

with private_apis_for("tracing"):
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource


def guard_dual_level() -> bool:
    """Has Dynamo guard on the level of forward-mode differentiation, and says whether one is open."""
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return in_dual_level()
