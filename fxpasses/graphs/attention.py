"""The calls of scaled dot-product attention in Dynamo's graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxpasses.compat.tensor_internals import is_transformed
from fxpasses.graphs.nodes import aten, graphs_of
from fxpasses.ops.cuts import CutSet

_SPELLINGS = (
    torch.nn.functional.scaled_dot_product_attention,
    aten.scaled_dot_product_attention,
    aten.scaled_dot_product_attention.default,
)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def attention_calls(gm: fx.GraphModule, cuts: CutSet) -> list[fx.Node]:
    """Those that a pass may change: none if attention is named as a cut, and none inside `vmap` or `grad`."""
    if cuts.names(aten.scaled_dot_product_attention.default):
        return []
    everything = (node for module in graphs_of(gm) for node in module.graph.nodes)
    calls = (node for node in everything if node.op == "call_function" and node.target in _SPELLINGS)
    return [call for call in calls if not is_transformed(example(call))]


def arguments_of(call: fx.Node) -> dict[str, Any]:
    return {**dict(zip(_PARAMETERS, call.args)), **call.kwargs}


def set_arguments(call: fx.Node, arguments: dict[str, Any]) -> None:
    call.args = tuple(arguments[name] for name in _PARAMETERS[:3])
    call.kwargs = {name: given for name, given in arguments.items() if name not in _PARAMETERS[:3]}


def example(argument: Any) -> Any:
    """An argument, or a nest of them, with each node replaced by Dynamo's fake value."""
    return fx.map_arg(argument, lambda node: node.meta.get("example_value"))
