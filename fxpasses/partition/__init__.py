"""Split an FX graph into capturable partitions and the cuts between them. `split.py` shows the stages in order."""

from fxpasses.ops.cuts import Rule
from fxpasses.partition.facts import main_device
from fxpasses.partition.plan import NodeInfo, Partition, Plan, Reason, ValueInfo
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
