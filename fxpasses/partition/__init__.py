"""Split an FX graph into capturable partitions and the cuts between them."""

from fxpasses.partition.plan import NodeInfo, Partition, Plan, Reason, ValueInfo

__all__ = ["NodeInfo", "Partition", "Plan", "Reason", "ValueInfo"]
