"""Removes nodes whose results nobody reads."""

from __future__ import annotations

from torch import fx

from fxpasses.graphs import nodes
from fxpasses.graphs.nodes import aten
from fxpasses.ops.cuts import CutSet


def remove_dead_code(gm: fx.GraphModule, cuts: CutSet) -> None:
    graph = gm.graph
    for node in reversed(graph.nodes):
        checked_while_tracing = node.target is aten._assert_tensor_metadata.default and not nodes.is_named(node, cuts)
        if not node.users and (node.op == "get_attr" or checked_while_tracing or nodes.is_pure(node, cuts)):
            graph.erase_node(node)
