"""Corrections to what torch chooses to save for the backward."""

from __future__ import annotations

import operator
from collections.abc import Set
from typing import Any

import torch
from torch import Tag, Tensor, fx

from fxpasses.compat.aot_metadata import written_afterwards
from fxpasses.compat.joint_graph import in_backward, is_saved_unchecked, is_sym_node
from fxpasses.compat.operators import OpOverload
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import aten, storages, value
from fxpasses.graphs.views import clone_with_strides
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import op_facts
from fxpasses.ops.tables import REARRANGING

SAVED_AS = "fxpasses_saved_as"
_MOST_EXPANDING_OPS = 128
_WORDS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
_PRODUCTS = (aten.mm.default, aten.bmm.default)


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
            results[i].meta[SAVED_AS] = node.name
    output.args = (tuple(results),)
    forward.recompile()


def name_in_backward(saved: fx.Node) -> str:
    return saved.meta.get(SAVED_AS, saved.name)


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


def without_activations(saved: list[fx.Node], joint: fx.Graph, user_outputs: int, cuts: CutSet) -> list[fx.Node]:
    """Leaves out each activation that only a weight's gradient reads, if what it was computed from is saved too.

    The kernel for the activation's own gradient reads the same, so computing it again there costs only its store.
    """
    outputs: Any = joint.output_node().args[0]
    visible, kept, needed = storages(value(outputs[:user_outputs])), dict.fromkeys(saved), set[fx.Node]()
    for node in saved:
        is_free = isinstance(value(node), Tensor) and not (storages(value(node)) & visible or is_saved_unchecked(node))
        if is_free and node not in needed and _read_by_products_alone(node):
            if sources := _saved_sources(node, kept.keys() - {node}, cuts):
                needed |= sources
                del kept[node]
    return list(kept)


def _read_by_products_alone(node: fx.Node) -> bool:
    """In the backward, that is."""
    return all(
        _read_by_products_alone(user) if nodes.is_view(user) else user.target in _PRODUCTS or not in_backward(user)
        for user in node.users
    )


def _saved_sources(node: fx.Node, saved: Set[fx.Node], cuts: CutSet) -> set[fx.Node] | None:
    """The saved tensors, each of its own size, that it is an elementwise function of."""
    sources, seen, stack = set(), {node}, [node]
    while stack:
        each = stack.pop()
        if not isinstance(fake := value(each), Tensor) or not nodes.equal([fake.numel()], [value(node).numel()]):
            return None
        tags = getattr(each.target, "tags", ())
        is_elementwise = each.target in (*nodes.CASTS, *nodes.RESHAPES) or Tag.pointwise in tags
        if each in saved and each.op != "placeholder":
            sources.add(each)
        elif is_elementwise and nodes.is_pure(each, cuts) and "recompute" not in each.meta:
            stack += [source for source in each.all_input_nodes if source not in seen]
            seen.update(each.all_input_nodes)
        else:
            return None
    return sources


def packed_weights_for(saved: list[fx.Node], cuts: CutSet) -> list[fx.Node]:
    return [source for node in saved for source in _narrower_sources(node, cuts) or [node]]


def _narrower_sources(saved: fx.Node, cuts: CutSet) -> list[fx.Node] | None:
    """The inputs that a frozen weight is expanded from, if they are smaller. The backward can expand it again."""
    sources, seen, stack = [], {saved}, [saved]
    while stack:
        node = stack.pop()
        if node.op == "placeholder" or is_sym_node(node):
            sources.append(node)
        elif node.op == "get_attr":
            continue  # a constant, which the backward has too
        elif len(seen) <= _MOST_EXPANDING_OPS and nodes.is_pure(node, cuts) and _only_rearranges(node):
            stack += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
        else:
            return None
    tensors = [fake for fake in value(sources) if isinstance(fake, Tensor)]
    if not isinstance(expanded := value(saved), Tensor) or not tensors or any(map(is_saved_unchecked, seen)):
        return None
    narrow, wide = (sum(fake.numel() * fake.dtype.itemsize for fake in some) for some in (tensors, [expanded]))
    if type(narrow) is not int or type(wide) is not int or narrow >= wide or not _feeds_a_product(saved):
        return None
    # Eager saves none of the sources, so masks and indices, which callers refill, are left alone.
    is_packed = any(fake.dtype in _WORDS and 8 * fake.numel() * fake.itemsize >= expanded.numel() for fake in tensors)
    return sources if is_packed else None


def _only_rearranges(node: fx.Node) -> bool:
    """Whether each element of the result comes from a few of the operands'."""
    if nodes.is_view(node):
        return True
    return isinstance(op := node.target, OpOverload) and (Tag.pointwise in op.tags or op_facts(op).name in REARRANGING)


def _feeds_a_product(node: fx.Node) -> bool:
    return any(_feeds_a_product(user) if nodes.is_view(user) else user.target in _PRODUCTS for user in node.users)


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
