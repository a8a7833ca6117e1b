"""Split an FX graph into capturable partitions and the cuts between them. `split.py` shows the stages in order."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fxpasses.ops.cuts import Rule
from fxpasses.partition.facts import main_device
from fxpasses.partition.plan import NodeInfo, Partition, Plan, Reason, ValueInfo

if TYPE_CHECKING:
    from fxpasses.partition.reasons import cut_reasons
    from fxpasses.partition.split import apply_partition_pass

__all__ = [
    "NodeInfo",
    "Partition",
    "Plan",
    "Reason",
    "Rule",
    "ValueInfo",
    "apply_partition_pass",
    "cut_reasons",
    "main_device",
]

# Imported on first use, since a start from the cache only reads a plan.
_HOMES = {"apply_partition_pass": "split", "cut_reasons": "reasons"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
