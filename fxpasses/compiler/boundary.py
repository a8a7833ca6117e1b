"""What assembly needs to know of a graph that the split module no longer shows."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from torch import Tensor, fx

from fxpasses.executable.definition import GraphKind
from fxpasses.frontend.tracing import AtenGraph
from fxpasses.ops.facts import is_builtin, is_view_op
from fxpasses.ops.nests import leaves
from fxpasses.partition import Plan


@dataclass(frozen=True)
class Boundary:
    """Inputs and outputs are given by position."""

    kind: GraphKind = "inference"
    static: frozenset[int] = frozenset()  # inputs that seldom move
    saved: frozenset[int] = frozenset()  # inputs that a forward saved
    kept: frozenset[int] = frozenset()  # outputs that go to autograd and not to the caller
    read_late: frozenset[str] = frozenset()  # results of custom ops, by name, with a reader that moved past another
    expendable: frozenset[int] = frozenset()  # saved inputs that our own stages made, for the backward alone


def boundary_of(graph: AtenGraph, plan: Plan) -> Boundary:
    outputs = list(leaves(graph.gm.graph.output_node().args))
    kept = frozenset(range(len(outputs))) if graph.kind == "backward" else graph.internal_outputs
    read_late = _read_late(graph.gm.graph, plan, {outputs[i] for i in graph.internal_outputs})
    return Boundary(graph.kind, graph.static_inputs, graph.saved_inputs, kept, read_late, graph.expendable_inputs)


def _read_late(graph: fx.Graph, plan: Plan, saved: set[fx.Node]) -> frozenset[str]:
    """The backward counts as a late reader, since it may recompute from a result that eager would not have saved."""
    nodes = {node.name: node for node in graph.nodes}
    in_cuts = (nodes[info.name] for partition in plan.partitions if partition.is_cut for info in partition.nodes)
    custom = {node for node in in_cuts if hasattr(node.target, "namespace") and not is_builtin(node.target)}

    def cuts_before(order: list[fx.Node]) -> dict[fx.Node, int]:
        counts, count = {}, 0
        for node in order:
            counts[node] = count
            count += node in custom
        return counts

    written = cuts_before(list(graph.nodes))
    planned = cuts_before([nodes[info.name] for partition in plan.partitions for info in partition.nodes])

    def is_late(node: fx.Node) -> bool:
        if node in saved:
            return True
        aliases = {user for user in node.users if is_view_op(user.target) or user.target is operator.getitem}
        return any(is_late(user) if user in aliases else planned.get(user, 0) > written[user] for user in node.users)

    results = list(custom)
    for result in results:  # it grows, to reach the tensors in a tuple of lists
        results += [user for user in result.users if user.target is operator.getitem]
    return frozenset(node.name for node in results if isinstance(node.meta.get("val"), Tensor) and is_late(node))
