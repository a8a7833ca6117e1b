"""Keeps images channels-last from one convolution to the next, as the matrix units want them.

cuDNN would else transpose each operand and each result. Ops that take any layout are given the new one. Every other
reader, and the caller, gets a copy with eager's strides, which dies if there is no such reader.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tag, Tensor, fx

from fxpasses.compat.operators import OpOverload
from fxpasses.compat.symbolic_sizes import has_unbacked_symbols
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, calls, refresh_alias
from fxpasses.graphs.nodes import aten, value
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import OpCall, op_facts
from fxpasses.ops.tables import ANY_LAYOUT, VIEWS_OF_ANY_LAYOUT
from fxpasses.passes.dead_code import remove_dead_code

DEVICES = ("cuda",)
_IMAGES: dict[Any, int] = {aten.convolution.default: 2, aten.convolution_backward.default: 3}  # among its arguments
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_FEWEST = 2  # one convolution alone has its result transposed either way
_PLACEMENT = ("partitioner_tag", "recompute", "ac_graph_id")  # of a joint graph's node: its pass, and its checkpoint


def keep_channels_last(gm: fx.GraphModule, cuts: CutSet) -> None:
    """The graph must be as functionalization left it."""
    chosen = {node for node in calls(gm.graph) if _gains(node) and nodes.is_pure(node, cuts)}
    if sum(node.target is aten.convolution.default for node in chosen) < _FEWEST:
        return
    if all(_is_channels_last(image) for node in chosen for image in node.args[: _IMAGES[node.target]]):
        return
    twins: dict[fx.Node, fx.Node] = {}  # the same values, in the new layout
    copies: dict[fx.Node, fx.Node] = {}
    changed: set[fx.Node] = set()  # the calls that give a tuple, and have been given twins

    def channels_last(image: Any, user: fx.Node) -> fx.Node:
        if not _is_channels_last(image) and image not in copies:
            order = _FORMATS[value(image).dim()]
            copies[image] = _builder(user, user).call(aten.clone.default, image, memory_format=order)
        return copies.get(image, image)

    for node in calls(gm.graph):
        if node.target is operator.getitem and node.args[0] in changed:
            _give(node, value(node.args[0])[node.args[1]], twins)
            continue
        refresh_alias(node)
        if (node in chosen or not twins.keys().isdisjoint(node.all_input_nodes)) and nodes.is_pure(node, cuts):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: twins.get(x, x))
            if node in chosen:
                count = _IMAGES[node.target]
                args = (*(channels_last(image, node) for image in args[:count]), *args[count:])
            if node.target is operator.getitem or _is_in(node, VIEWS_OF_ANY_LAYOUT):
                _view_the_twin(node, args, kwargs, twins)
            elif _is_in(node, ANY_LAYOUT) or Tag.pointwise in getattr(node.target, "tags", ()):
                node.args, node.kwargs = args, kwargs
                _give(node, nodes.run_fake(node.target, value(args), value(kwargs)), twins)
                changed.add(node)
    remove_dead_code(gm, cuts)


def _gains(node: fx.Node) -> bool:
    """A grouped convolution is as fast in either layout, and so takes the one that it is given."""
    if node.target not in _IMAGES or OpCall(node.target, node.args, node.kwargs).argument("groups") != 1:  # type: ignore[arg-type]
        return False
    image = value(node.args[0])
    is_suited = image.dim() in _FORMATS and image.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return is_suited and image.device.type in DEVICES and not has_unbacked_symbols(image)


def _is_channels_last(image: Any) -> bool:
    fake = value(image)
    return bool(fake.is_contiguous(memory_format=_FORMATS[fake.dim()]))


def _is_in(node: fx.Node, names: frozenset[str]) -> bool:
    return isinstance(node.target, OpOverload) and op_facts(node.target).name in names


def _builder(anchor: fx.Node, origin: fx.Node) -> NodeBuilder:
    build = NodeBuilder(anchor, origin)
    build.meta |= {key: origin.meta[key] for key in _PLACEMENT if key in origin.meta}
    return build


def _view_the_twin(node: fx.Node, args: Any, kwargs: Any, twins: dict[fx.Node, fx.Node]) -> None:
    if node.target is aten.view.dtype or (node.target in nodes.RESHAPES and not _can_view(value(args[0]), value(node))):
        return
    twins[node] = _builder(node, node).call(node.target, *args, **kwargs)  # type: ignore[arg-type]


def _can_view(source: Tensor, result: Tensor) -> bool:
    return nodes.storages(nodes.run_fake(Tensor.reshape, (source, result.shape), {})) == nodes.storages(source)


def _give(node: fx.Node, new: Any, twins: dict[fx.Node, fx.Node]) -> None:
    """Makes `new` the node's value. If it is laid out otherwise, the node's readers get a copy that is as it was."""
    old = value(node)
    node.meta["val"] = new
    # Even the stride of a dimension of size 1 counts: eager's next convolution chooses its layout by it.
    if isinstance(old, Tensor) and not nodes.equal(old.stride(), new.stride()):
        users, build, order = list(node.users), _builder(node.next, node), list(old.dim_order())
        copy = build.call(aten.permute.default, node, order)
        copy = build.call(aten.clone.default, copy, memory_format=torch.contiguous_format)
        copy = build.call(aten.permute.default, copy, [order.index(dim) for dim in range(old.dim())])
        twins[copy] = node
        for user in users:
            user.replace_input_with(node, copy)
