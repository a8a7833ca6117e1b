"""Takes ops with ordered effects out of the wrapper that tracing put around them."""

from __future__ import annotations

from torch import fx

from fxpasses.compat.higher_order_ops import with_effects
from fxpasses.compat.operators import OpOverload
from fxpasses.graphs.editing import call_directly
from fxpasses.ops.cuts import CutSet


def unwrap_effects(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Call effectful ops directly. Later stages keep their order, so the tokens just pass through."""
    graph = gm.graph
    for node in graph.find_nodes(op="call_function", target=with_effects):
        token, op, *args = node.args
        if isinstance(op, OpOverload):
            call_directly(node, op, args, node.kwargs, first=1, others={0: token})
