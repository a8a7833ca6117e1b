"""Moves an exported graph to another device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.compat.eager_rules import is_contiguous_or_false
from fxpasses.compat.exported import wrap_with_autocast
from fxpasses.compat.operators import OpOverload
from fxpasses.errors import InputError
from fxpasses.graphs import nodes
from fxpasses.graphs.nodes import aten
from fxpasses.ops.facts import op_facts


def move(gm: fx.GraphModule, source: torch.device, device: torch.device) -> None:
    """Changes every mention of one device in the graph to another."""

    def moved(argument: Any) -> Any:
        is_source = isinstance(argument, torch.device) and argument in (source, torch.device(source.type))
        return device if is_source else argument

    everything = [node for module in nodes.graphs_of(gm) for node in module.graph.nodes if source != device]
    written = _written_with_views(everything)
    for node in everything:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)  # type: ignore[misc, assignment]
        # The export dropped each `contiguous` that did nothing on its device. A copy in a view's place would lose
        # writes, so a tensor that is written is laid out where it is made.
        if node.target is aten.view.default and node not in written:
            node.target = aten.reshape.default
        elif node in written and _is_made_contiguous(node):
            with node.graph.inserting_after(node):
                laid_out = node.graph.call_function(aten.contiguous.default, (node,))
            node.replace_all_uses_with(laid_out)
            laid_out.args = (node,)
        if node.target is wrap_with_autocast and node.args[0] == source.type:
            if node.args[2] and not torch.get_device_module(device).is_available():
                raise InputError(
                    f"The program turns autocast on, which torch ignores for {device.type} on a machine that has none. "
                    "Cast the model to the narrow dtype instead, or build it where the device is."
                )
            node.update_arg(0, device.type)


def _is_made_contiguous(node: fx.Node) -> bool:
    is_made = isinstance(node.target, OpOverload) and not op_facts(node.target).aliased
    return is_made and isinstance(fake := nodes.value(node), torch.Tensor) and is_contiguous_or_false(fake)


def _written_with_views(everything: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes that may share memory with one that is written. A stored graph's fake values do not show that."""
    links: dict[fx.Node, list[fx.Node]] = {node: [] for node in everything}
    pending: list[fx.Node] = []
    for node in everything:
        is_op = isinstance(node.target, OpOverload)
        if is_op:
            pending += nodes.written_by(node)
        if node.target is operator.getitem or (is_op and op_facts(node.target).aliased):
            links[node].append(base := node.all_input_nodes[0])
            links[base].append(node)
    found = set()
    while pending:
        if (node := pending.pop()) in links and node not in found:
            found.add(node)
            pending += links[node]
    return found
