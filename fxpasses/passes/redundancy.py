"""Removes repeated work, and ops that change nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from fxpasses.compat.higher_order_ops import triton_kernel_wrapper_functional
from fxpasses.compat.joint_graph import in_backward
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import calls, refresh_alias, replace
from fxpasses.graphs.nodes import CASTS, aten, storages, value
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import only_allocates

_ALIASES = (aten.alias.default, aten.detach.default)
_COPIES = (*CASTS, aten.lift_fresh_copy.default)
_ONE_IS_NEUTRAL = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.pow.Tensor_Scalar)
_ADDS = (aten.add.Tensor, aten.add.Scalar)
_SUBTRACTS = (aten.sub.Tensor, aten.sub.Scalar)


def remove_redundancy(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Replace a node with an earlier one of the same value: its twin, or the argument of an identity."""
    graph = gm.graph
    written, exposed, foreign = _survey(graph, cuts)
    outputs = set(graph.output_node().all_input_nodes)
    writes: Counter[int] = Counter()
    seen: dict[Hashable, fx.Node] = {}
    retired = []  # a freed storage's id could be given to a new one

    def can_share(node: fx.Node, earlier: fx.Node, is_twin: bool) -> bool:
        own, theirs = storages(value(node)), storages(value(earlier))
        if nodes.is_view(node):
            return node not in outputs  # the same memory already, but each output is an object of its own
        if own & written or theirs & written or theirs & foreign:
            return False
        if own & exposed:
            if theirs & exposed or not is_twin:
                return False
            exposed.update(theirs)
        return True

    for node in calls(graph):
        retired.append(value(node))
        refresh_alias(node)
        for target in nodes.written_by(node):
            writes.update(storages(value(target)))
        if nodes.is_named(node, cuts):
            # Sharing across a cut would add tensors to the boundary, and make equal layers differ.
            seen.clear()
        if not nodes.is_pure(node, cuts) or only_allocates(node.target):
            continue
        if _is_identity(node) and can_share(node, node.all_input_nodes[0], is_twin=False):
            replace(node, node.all_input_nodes[0])
            continue
        ages = tuple(writes[storage] for x in node.all_input_nodes for storage in storages(value(x)))
        region = (in_backward(node), node.meta.get("recompute"), node.meta.get("ac_graph_id"))
        key = (node.target, _hashable(node.args), _hashable(node.kwargs), ages, region)
        if key in seen and can_share(node, seen[key], is_twin=True):
            replace(node, seen[key])
        else:
            seen[key] = node


def _survey(graph: fx.Graph, cuts: CutSet) -> tuple[set[int], set[int], set[int]]:
    """The storages that are written, that someone outside the graph gets to hold, and that an op may own."""
    written: set[int] = set()
    exposed: set[int] = set()
    foreign: set[int] = set()
    for node in graph.nodes:
        written |= storages(value(nodes.written_by(node)))
        if node.op == "output" or nodes.is_opaque(node, cuts):
            arguments = storages(value(node.all_input_nodes))
            exposed |= arguments
            foreign |= storages(value(node)) - arguments
            if node.target in (*nodes.FUNCTIONALIZED, triton_kernel_wrapper_functional):
                written |= arguments  # they will be, once the call is unwrapped
    return written, exposed, foreign


def _is_identity(node: fx.Node) -> bool:
    """Whether the result is the first argument, bit for bit: NaN, infinity and the sign of zero included."""
    source, result = value(node.args[0]) if node.args else None, value(node)
    if not (isinstance(source, Tensor) and isinstance(result, Tensor)):
        return False
    if node.target in _ALIASES:
        return True
    if node.target in _COPIES:
        neutral = not node.kwargs.get("pin_memory")
    elif len(node.args) != 2 or node.kwargs or not isinstance(number := node.args[1], (int, float)):
        return False
    elif node.target in _ONE_IS_NEUTRAL:
        neutral = number == 1
    elif node.target in _ADDS + _SUBTRACTS and number == 0:
        # -0.0 + 0.0 is 0.0, so a float may only have -0.0 added, or 0.0 taken away.
        neutral = not result.is_floating_point() or (math.copysign(1, number) < 0) == (node.target in _ADDS)
    else:
        return False
    return neutral and not result.is_complex() and nodes.same_strides(source, result)


def _hashable(argument: Any) -> Hashable:
    if isinstance(argument, (list, tuple)):
        return tuple(map(_hashable, argument))
    if isinstance(argument, dict):
        return tuple((name, _hashable(item)) for name, item in sorted(argument.items()))
    # Python holds 1, 1.0 and True equal, and 0.0 and -0.0, but ops do not.
    return argument if isinstance(argument, fx.Node) else repr(argument)
