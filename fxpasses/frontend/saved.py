"""Corrections to what torch chooses to save for the backward."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, fx

from fxpasses.compat.aot_metadata import written_afterwards
from fxpasses.compat.joint_graph import is_saved_unchecked, is_sym_node
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import aten, storages, value
from fxpasses.graphs.views import clone_with_strides
from fxpasses.ops.cuts import CutSet

_SAVED_AS = "fxpasses_saved_as"


def copy_overwritten(forward: fx.GraphModule, user_outputs: int) -> None:
    """Saves a copy of each input that the backward recomputes from and that the forward then writes."""
    writes = forward.graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = storages(value([[write.args[0] for write in writes], written_afterwards(forward.graph)]))
    output = forward.graph.output_node()
    results = list(tree_leaves(output.args[0]))
    for i, node in enumerate(results):
        if i >= user_outputs and node not in writes and storages(value(node)) & written:
            after = node.next
            while after.op == "placeholder":
                after = after.next
            results[i] = clone_with_strides(NodeBuilder(after, node), node)
            results[i].meta[_SAVED_AS] = node.name
    output.args = (tuple(results),)
    forward.recompile()


def name_in_backward(saved: fx.Node) -> str:
    return saved.meta.get(_SAVED_AS, saved.name)


def bases_of(saved: list[fx.Node], joint: fx.Graph, user_outputs: int, cuts: CutSet) -> list[fx.Node]:
    """What to save in the place of `saved`: each base once, and the sizes that its views take.

    A view inside a graph costs nothing, while one that crosses to the backward is a new tensor object on every call.
    """
    outputs: Any = joint.output_node().args[0]
    # A write to these must be noticed through the very tensor that eager would have saved.
    exposed = storages(value([outputs[:user_outputs], [nodes.written_by(node) for node in joint.nodes]]))
    found: dict[fx.Node, None] = {}
    for node in saved:
        is_movable = isinstance(value(node), Tensor) and not storages(value(node)) & exposed
        found.update(dict.fromkeys(_base_and_sizes(node, cuts) if is_movable else [node]))
    return list(found)


def _base_and_sizes(node: fx.Node, cuts: CutSet) -> list[fx.Node]:
    view: Any = node.args[0] if node.target is operator.getitem else node  # one piece of a split
    # The offset of an `as_strided` counts from the start of a storage, which a saved tensor need not keep.
    if view.target in (operator.getitem, aten.as_strided.default) or not nodes.is_view(view):
        return [node]
    base, *sizes = view.all_input_nodes
    can_repeat = nodes.is_pure(view, cuts) and base.op != "get_attr" and all(map(is_sym_node, sizes))
    if not can_repeat or is_saved_unchecked(node) or is_saved_unchecked(base):
        return [node]
    return [*_base_and_sizes(base, cuts), *sizes]
