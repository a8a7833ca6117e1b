"""Adds rows straight into the tensor that their total would be added to, as for the gradient of a tied embedding."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, calls, replace
from fxpasses.graphs.nodes import aten, value
from fxpasses.ops.cuts import CutSet


def scatter_into_sums(gm: fx.GraphModule, cuts: CutSet) -> None:
    """The graph must be as functionalization left it."""
    for node in calls(gm.graph):
        terms = node.all_input_nodes
        if node.target is not aten.add.Tensor or node.kwargs or len(terms) != 2 or nodes.is_named(node, cuts):
            continue
        rows: Any = next(filter(_scatters_into_zeros, terms), None)
        if rows is None or nodes.is_named(rows, cuts):
            continue
        other = terms[terms[0] is rows]
        if all(isinstance(fake, Tensor) and nodes.same_strides(fake, value(node)) for fake in value(terms)):
            replace(node, NodeBuilder(node).add(rows.target, (other, *rows.args[1:]), {}, value(node)))
            gm.graph.erase_node(rows)


def _scatters_into_zeros(node: fx.Node) -> bool:
    """Only an embedding's backward uses this op so. It has no one order of additions that the change could upset."""
    args: Any = node.args
    is_sum = node.target is aten._unsafe_index_put.default and args[3:] == (True,)
    return is_sum and len(node.users) == 1 and args[0].target is aten.new_zeros.default
