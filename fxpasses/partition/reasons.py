"""The one place that decides whether a node can be captured."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.compat.symbolic_sizes import has_symbolic_sizes
from fxpasses.graphs.nodes import GENERATED, NOT_GENERATED
from fxpasses.graphs.sources import source_line
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.ops.facts import OpCall
from fxpasses.ops.names import op_name
from fxpasses.ops.tables import CONTROL_FLOW, LAUNCHERS, RNG_STATE, SCALAR_READS, SIZE_QUERIES, TRANSPARENT
from fxpasses.partition.calls import changes_host_state, hop_name
from fxpasses.partition.facts import UNKNOWN, Facts, bodies, label, tensors
from fxpasses.partition.matching import named_reason
from fxpasses.partition.plan import Reason

HINTS = {
    "unsafe_tag": "Remove the cudagraph_unsafe tag from the op, if it is safe to capture.",
    "effect": "Move the call out of the compiled function.",
    "collective": "Put collectives next to each other, so that they share one cut.",
    "control_flow": "Compute both sides and choose with torch.where, or use a Python loop of fixed length.",
    "higher_order": "Call the ops directly, or wrap them in a torch.library.custom_op.",
    "rng_state": "Use the default generator, and keep random ops out of checkpointed regions.",
    "host_state": "Switch the mode outside the traced function.",
    "host_read": "Keep the value in a tensor; for a boolean mask, use torch.where or masked_fill.",
    "data_dependent": "Keep sizes fixed and values in tensors: mask with torch.where, or pad to a known size.",
    "sparse": "Use dense tensors.",
    "object": "Pass tensors and numbers only.",
    "device_copy": "Move the tensor before the call, or create it on the device.",
    "cpu_op": "Create or move its tensors to the graph's device before the call.",
    "other_device": "Compile the work of each device on its own.",
}

_Finding = tuple[str, str]  # a kind from HINTS, and the detail


def cut_reasons(node: fx.Node, cuts: Any, device: torch.device | str, facts: Facts | None = None) -> tuple[Reason, ...]:
    """Why a node cannot be captured on `device`; empty if it can.

    It judges by `node.meta`. `apply_partition_pass` adds `facts`: what it learnt from the graph as a whole.
    """
    if not node.op.startswith("call"):
        return ()
    facts = facts or Facts()
    cuts = resolve_cuts(cuts)
    device = torch.device(device) if isinstance(device, str) else device
    while parent := facts.tuple_behind(node):
        node = parent

    named = named_reason(node, cuts, facts)
    reasons = [named] if named else []
    finding = _op_finding(node, facts) or value_finding(node, device, facts)
    if finding:
        reasons.append(Reason(*finding, source_line(node), HINTS[finding[0]]))
    for body in bodies(node):
        inside = (reason for inner in body.graph.nodes for reason in cut_reasons(inner, cuts, device, facts))
        # A node that is cut anyway lists only what the user asked for.
        reasons += [reason for reason in inside if not finding or reason.kind in ("named", "inlined")]
    return tuple(dict.fromkeys(reasons)) if reasons else ()


def _op_finding(node: fx.Node, facts: Facts) -> _Finding | None:
    """What rules a node out because of the op that it calls."""
    hop = hop_name(node)
    if hop in CONTROL_FLOW:
        return "control_flow", f"{label(node)} decides on the host what to run"
    if hop in RNG_STATE:
        return "rng_state", f"{label(node)} saves or sets a generator's state"
    if hop == "with_effects":
        return "effect", f"{op_name(node.args[1])} has an ordered side effect"
    if hop is not None and NOT_GENERATED in node.meta:
        return "higher_order", f"{label(node)} gets no kernel, because {node.meta[NOT_GENERATED]}"
    if hop is not None and hop not in TRANSPARENT and hop not in LAUNCHERS and GENERATED not in node.meta:
        return "higher_order", f"{label(node)} runs code that is not known to be safe to capture"
    if changes_host_state(node):
        return "host_state", f"{label(node)} changes a setting on the host"
    calls = facts.calls(node)
    if node in facts.observed:  # a composite op's own tags count too
        calls += tuple(call for call in facts.declared(node) if call.op is node.target)
    for call in calls:
        if finding := _call_finding(call, node, facts):
            return finding
    if facts.value(node) is UNKNOWN and _spells_device_copy(node):
        return "device_copy", f"{label(node)} may copy between devices"
    return None


def _call_finding(call: OpCall, node: fx.Node, facts: Facts) -> _Finding | None:
    op, name = call.op, call.facts.name
    if call.facts.tagged_unsafe:
        return "unsafe_tag", f"{op_name(op)} is tagged cudagraph_unsafe"
    if call.facts.collective:
        return "collective", f"{op_name(op)} is a collective"
    if name in ("prims::_make_token", "prims::_sink_tokens") or facts.has_ordered_effect(op):
        if name != "aten::_linalg_check_errors":
            return "effect", f"{op_name(op)} has an ordered side effect"
    if "generator" in call.facts.positions and call.argument("generator") is not None:
        return "rng_state", f"{op_name(op)} draws from a generator of its own"
    if call.waits_for_a_shape(facts.argument_value):
        if not any(has_symbolic_sizes(tensor) for tensor in tensors(facts.value(node))):
            facts.from_data.add(node)  # traced on real tensors, or not at all
        return "data_dependent", f"{op_name(op)} has a result whose shape depends on the data"
    if call.waits(facts.argument_value):
        if name in SCALAR_READS and not facts.summary(node).unbacked and not facts.summary(node).devices:
            facts.from_data.add(node)
        return "host_read", f"{op_name(op)} makes the host wait for a value from the device"
    if call.facts.makes_sparse:
        return "sparse", f"{op_name(op)} makes a sparse tensor"
    return None


def value_finding(node: fx.Node, device: torch.device, facts: Facts) -> _Finding | None:
    """What rules a node out because of the values that it takes or makes."""
    inputs = node.all_input_nodes
    elsewhere = None
    for involved in (node, *inputs):
        summary = facts.summary(involved)
        if summary.foreign:
            kind = "rng_state" if summary.foreign == "Generator" else "object"
            return kind, f"{label(node)} involves a {summary.foreign}, which is not a tensor"
        if not summary.strided or (not summary.devices and any(c.facts.makes_sparse for c in facts.calls(involved))):
            return "sparse", f"{label(node)} involves a tensor that is not strided"
        if summary.unbacked or (involved is not node and not summary.devices and _is_read_scalar(involved, facts)):
            return "data_dependent", f"{label(node)} involves a size or a number that depends on the data"
        for other in summary.devices:
            if other != device and not _same_device(other, device):
                elsewhere = other
    if facts.from_data and (origins := [n for n in inputs if _comes_from_data(n, facts)]):
        if _passes_dependence_on(node, origins, facts):
            facts.from_data.add(node)
        return "data_dependent", f"{label(node)} involves a size or a number that depends on the data"
    if elsewhere is None:
        return None
    read = [d for argument in inputs for d in facts.summary(argument).devices]
    made = facts.summary(node).devices
    copies = any(call.facts.name.endswith(("copy", "copy_", "::to", "device_put")) for call in facts.calls(node))
    if copies and len({*read, *made}) > 1 and made:
        origin = next((d for d in read if d != made[0]), elsewhere)
        return "device_copy", f"{label(node)} copies from {origin} to {made[0]}"
    kind = "cpu_op" if elsewhere.type == "cpu" else "other_device"
    return kind, f"{label(node)} involves a tensor on {elsewhere}, in a graph on {device}"


def _same_device(first: torch.device, second: torch.device) -> bool:
    return first.type == second.type and None in (first.index, second.index)


def _is_read_scalar(node: fx.Node, facts: Facts) -> bool:
    """Whether a float or bool came out of an op. Its symbol can be a backed one, as for Dynamo's Python floats."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if not current.op.startswith("call"):
            continue
        if not isinstance(facts.value(current), (float, bool, torch.SymFloat, torch.SymBool)):
            continue
        current = facts.tuple_behind(current) or current
        if any(call.facts.name in SIZE_QUERIES for call in facts.declared(current)) or current.target is getattr:
            continue
        if isinstance(current.target, (OpOverload, HigherOrderOperator)):
            return True
        if any(facts.summary(argument).devices for argument in current.all_input_nodes):
            return True
        pending += [argument for argument in current.all_input_nodes if argument not in seen]
        seen.update(current.all_input_nodes)
    return False


def _comes_from_data(node: fx.Node, facts: Facts) -> bool:
    return (facts.tuple_behind(node) or node) in facts.from_data


def _passes_dependence_on(node: fx.Node, origins: list[fx.Node], facts: Facts) -> bool:
    """Without symbols, assume that a result depends on the data unless it plainly has a fixed shape."""
    value = facts.value(node)
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and any(facts.summary(origin).devices for origin in origins)
    reduces_all = node.target in ("sum", "mean", torch.sum, torch.mean) and len(node.args) + len(node.kwargs) == 1
    return not reduces_all


def _spells_device_copy(node: fx.Node) -> bool:
    if node.op != "call_method":
        return False
    arguments = (*node.args, *node.kwargs.values())
    names_device = any(isinstance(argument, (str, torch.device)) for argument in arguments)
    return node.target in ("cpu", "cuda") or (node.target == "to" and names_device)
