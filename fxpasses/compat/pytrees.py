"""Nests of values, as torch flattens them.

Needs: torch.utils._pytree.
Why: Only its registry knows the containers that torch's graphs use.
Versions: torch 2.11 to 2.16.
Probe: The import.
On failure: A VersionError.
"""

from __future__ import annotations

from fxpasses.compat.probing import private_apis_for

with private_apis_for("reading nested values"):
    from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]
