"""Gives the checks of numbers that were read from data a message with the cause and the remedy."""

from __future__ import annotations

import torch
from torch import fx

from fxpasses.graphs.sources import first_line
from fxpasses.ops.cuts import CutSet


def explain_checks_of_data(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Dynamo's own message for a failed check names only a symbol and a node."""
    checks = gm.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    for node in (node for node in checks if len(node.args) == 2):
        cause = "A number or a size that was read from data is not what torch._check, or an op's tracing, assumed"
        remedy = "Keep it in that range, or read it in a function under torch.compiler.disable"
        line = first_line([node, *node.all_input_nodes])
        node.update_arg(1, f"{node.args[1]}. {cause}. {remedy}." + (f"\n  read at {line}" if line else ""))
    if checks:
        gm.recompile()
