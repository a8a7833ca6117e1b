"""Makes the small tensors that a program spells out on their device, so that no copy cuts the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, calls, replace
from fxpasses.graphs.nodes import CASTS, aten, value
from fxpasses.ops.cuts import CutSet


def fold_literals(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Make what `torch.tensor(...)` spells out in its final type and place. Weights never pass through that."""
    known: dict[Any, Tensor] = {}
    for node in calls(gm.graph):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.lift_fresh_copy.default and source.op == "get_attr":
            literal = nodes.attribute(source)
        elif node.target in CASTS and source in known:
            literal = known[source]
        else:
            continue
        fake = value(node)
        if nodes.is_named(node, cuts) or type(literal) is not Tensor or literal.is_meta:
            continue
        if not (0 < literal.numel() <= nodes.LITERAL_LIMIT and fake.layout == torch.strided and fake.is_contiguous()):
            continue
        with real_tensors():
            literal = literal.to("cpu", fake.dtype).contiguous()
            elements = literal.flatten().tolist()
        build = NodeBuilder(node)
        if len(set(map(repr, elements))) == 1:  # repr tells -0.0 from 0.0
            folded = build.call(aten.full.default, list(fake.shape), elements[0], dtype=fake.dtype, device=fake.device)
        elif fake.device != value(source).device and _is_present(fake.device):
            folded = build.call(aten.clone.default, _constant(gm, build, literal, fake))
        else:
            known[node] = literal
            continue
        known[folded] = literal
        folded.meta["val"] = fake  # its views point at this storage
        replace(node, folded)


def _is_present(device: torch.device) -> bool:
    """False when a graph is traced with fake tensors for a device that this machine lacks."""
    return device.type != "meta" and torch.get_device_module(device).is_available()


def _constant(gm: fx.GraphModule, build: NodeBuilder, literal: Tensor, like: Tensor) -> fx.Node:
    name = f"_literal_{build.anchor.name}"
    with real_tensors():
        gm.register_buffer(name, literal.to(like.device))
    with gm.graph.inserting_before(build.anchor):
        node = gm.graph.get_attr(name)
    node.meta["val"] = nodes.run_fake(aten.clone.default, (like,), {})
    return node
