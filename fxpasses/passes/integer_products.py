"""Spells an int8 product as `_int_mm`, where torchao has wrapped it in the higher-order op `out_dtype`."""

from __future__ import annotations

import torch
from torch import fx

from fxpasses.graphs.editing import calls
from fxpasses.graphs.nodes import aten, value
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.names import op_name


def unwrap_integer_products(gm: fx.GraphModule, cuts: CutSet) -> None:
    for node in calls(gm.graph):
        if op_name(node.target) == "higher_order::out_dtype" and node.args[:2] == (aten.mm.default, torch.int32):
            if all(operand.dtype == torch.int8 for operand in value(node.args[2:])):
                node.target, node.args = aten._int_mm.default, node.args[2:]
