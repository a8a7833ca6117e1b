"""Gives fused attention its keys and values where they lie. Models often copy them first, which it has no need of."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from fxpasses.compat.operators import OpOverload
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import calls
from fxpasses.graphs.nodes import aten, storages, value
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import op_facts
from fxpasses.ops.tables import FUSED_ATTENTION

_ALIGNMENT = 16  # bytes, of each row that the library reads


def read_keys_in_place(gm: fx.GraphModule, cuts: CutSet) -> None:
    """The graph must be as functionalization left it. The queries stay, since the result is laid out as they are."""
    for node in calls(gm.graph):
        if not isinstance(node.target, OpOverload) or op_facts(node.target).name not in FUSED_ATTENTION:
            continue
        for i in (1, 2):
            copy: Any = node.args[i]
            if copy.target is aten.clone.default and len(copy.users) == 1 and nodes.is_pure(copy, cuts):
                if _is_made_here(copy.args[0], cuts) and _has_aligned_rows(value(copy.args[0])):
                    node.update_arg(i, copy.args[0])


def _is_made_here(node: fx.Node, cuts: CutSet) -> bool:
    """Then its address is aligned, and nobody else can write to it."""
    while nodes.is_view(node) and storages(value(node)) <= storages(value(node.args[0])):
        node = node.all_input_nodes[0]
    return nodes.is_pure(node, cuts)


def _has_aligned_rows(fake: Tensor) -> bool:
    *steps, last = fake.stride()
    is_aligned = all(nodes.equal([n * fake.itemsize % _ALIGNMENT], [0]) for n in (*steps, fake.storage_offset()))
    return is_aligned and nodes.equal([last], [1]) and not any(nodes.equal([step], [0]) for step in steps)
