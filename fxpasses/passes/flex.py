"""Marks each call of `flex_attention` that the code generator takes, so that it is no cut, and says why not."""

from __future__ import annotations

from torch import Tensor, fx

from fxpasses.codegen.lower import HIGHER_ORDER_RULES, obstacle_to
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.graphs.editing import calls, replace
from fxpasses.graphs.nodes import GENERATED, NOT_GENERATED, aten, is_view, value, written_by
from fxpasses.ops.cuts import CutSet
from fxpasses.passes.dead_code import remove_dead_code
from fxpasses.passes.literals import fold_literals


def admit_flex_attention(gm: fx.GraphModule, cuts: CutSet) -> None:
    for node in calls(gm.graph):
        if not isinstance(node.target, HigherOrderOperator) or node.target.name() not in HIGHER_ORDER_RULES:
            continue
        for source in (source for source in node.all_input_nodes if source.op == "get_attr"):
            if isinstance(function := getattr(gm, str(source.target)), fx.GraphModule):
                _make_functional(function.graph)
                fold_literals(function, cuts)
                remove_dead_code(function, cuts)
                function.recompile()
        devices = {fake.device for fake in value(node.all_input_nodes) if isinstance(fake, Tensor)}
        why = "its function captures a tensor on another device; move it" if len(devices) > 1 else obstacle_to(node)
        node.meta |= {NOT_GENERATED: why} if why else {GENERATED: True}


def _make_functional(graph: fx.Graph) -> None:
    """A `mask_mod` comes as it was traced, with its literals and its updates of its own variables, as in `m &= x`."""
    for node in calls(graph):
        if node.target is aten.lift_fresh.default:
            node.target = aten.lift_fresh_copy.default
        elif node.target is aten.detach_.default:
            replace(node, node.all_input_nodes[0])
        elif isinstance(node.target, OpOverload) and len(written := written_by(node)) == 1:
            (old,), (packet, overload) = written, node.target.__name__.split(".")
            is_own = old.op == "call_function" and not any(is_view(n) or n > node for n in (old, *old.users))
            name = f"__{packet[3:]}" if packet.startswith("__i") else packet.removesuffix("_")
            if is_own and (functional := getattr(getattr(aten, name, None), overload, None)):
                node.target = functional
