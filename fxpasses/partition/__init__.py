"""Split an FX graph into capturable partitions and the cuts between them. `split.py` shows the stages in order."""

from fxpasses.partition.facts import main_device
from fxpasses.partition.names import CutSet, Rule, op_name, resolve_cuts
from fxpasses.partition.plan import NodeInfo, Partition, Plan, Reason, ValueInfo
from fxpasses.partition.reasons import cut_reasons
from fxpasses.partition.sources import first_line
from fxpasses.partition.split import apply_partition_pass

__all__ = [
    "CutSet",
    "NodeInfo",
    "Partition",
    "Plan",
    "Reason",
    "Rule",
    "ValueInfo",
    "apply_partition_pass",
    "cut_reasons",
    "first_line",
    "main_device",
    "op_name",
    "resolve_cuts",
]
