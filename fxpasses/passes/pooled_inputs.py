"""Keeps a pooling's input from being saved. Its backward is given that tensor, and reads only its sizes."""

from __future__ import annotations

from torch import fx

from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, calls
from fxpasses.graphs.nodes import aten, value
from fxpasses.ops.cuts import CutSet

_BACKWARDS = frozenset(
    getattr(aten, name.format(rank)).default
    for name in ("max_pool{}d_with_indices_backward", "avg_pool{}d_backward", "_adaptive_avg_pool{}d_backward")
    for rank in (2, 3)
)


def forget_pooled_inputs(gm: fx.GraphModule, cuts: CutSet) -> None:
    for node in calls(gm.graph):
        if node.target in _BACKWARDS and not nodes.is_named(node, cuts):
            build, image = NodeBuilder(node), value(node.args[1])
            layout = ([*map(build.size, numbers)] for numbers in (image.shape, image.stride()))
            node.update_arg(1, build.call(aten.new_empty_strided.default, node.args[0], *layout))
