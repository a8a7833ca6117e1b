"""Marks each call of `flex_attention` that the code generator takes, so that it is no cut, and says why not."""

from __future__ import annotations

from torch import Tensor, fx

from fxpasses.codegen.lower import HIGHER_ORDER_RULES, obstacle_to
from fxpasses.compat.operators import HigherOrderOperator
from fxpasses.graphs.editing import calls
from fxpasses.graphs.nodes import GENERATED, NOT_GENERATED, value
from fxpasses.ops.cuts import CutSet
from fxpasses.passes.dead_code import remove_dead_code
from fxpasses.passes.literals import fold_literals


def admit_flex_attention(gm: fx.GraphModule, cuts: CutSet) -> None:
    for node in calls(gm.graph):
        if not isinstance(node.target, HigherOrderOperator) or node.target.name() not in HIGHER_ORDER_RULES:
            continue
        for source in (source for source in node.all_input_nodes if source.op == "get_attr"):
            if isinstance(function := getattr(gm, str(source.target)), fx.GraphModule):
                fold_literals(function, cuts)
                remove_dead_code(function, cuts)
                function.recompile()
        devices = {fake.device for fake in value(node.all_input_nodes) if isinstance(fake, Tensor)}
        why = "its function captures a tensor on another device; move it" if len(devices) > 1 else obstacle_to(node)
        node.meta |= {NOT_GENERATED: why} if why else {GENERATED: True}
