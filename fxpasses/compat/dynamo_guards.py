"""What Dynamo guards on, and what it does not.

Needs: install_guard, and torch's test of whether tensors overlap.
Why: Dynamo guards neither on forward-mode differentiation nor on inputs that overlap.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.tensor_internals import in_dual_level

with private_apis_for("tracing"):
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource


def overlapping(tensors: list[torch.Tensor]) -> Iterable[int]:
    """The positions of those tensors of one storage that may share an element with another, as tracing judges it."""
    return torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False)


def guard_dual_level() -> bool:
    """Has Dynamo guard on the level of forward-mode differentiation, and says whether one is open."""
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return in_dual_level()
