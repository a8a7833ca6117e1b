"""Nests of values, as torch flattens them.

Needs: torch.utils._pytree, and its tables of registered classes.
Why: Only its registry knows the containers that torch's graphs and models' results use.
Versions: torch 2.11 to 2.16.
Probe: The import.
On failure: A VersionError.
"""

from __future__ import annotations

from fxpasses.compat.probing import private_apis_for

with private_apis_for("reading nested values"):
    from torch.utils._pytree import (
        SERIALIZED_TYPE_TO_PYTHON_TYPE,
        SUPPORTED_NODES,
        SUPPORTED_SERIALIZED_TYPES,
        TreeSpec,
        keystr,
        tree_leaves,
        tree_leaves_with_path,
        tree_map_only,
    )

__all__ = [
    "SERIALIZED_TYPE_TO_PYTHON_TYPE",
    "SUPPORTED_NODES",
    "SUPPORTED_SERIALIZED_TYPES",
    "TreeSpec",
    "keystr",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map_only",
]
