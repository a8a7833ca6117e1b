"""Find the calls of named ops: direct, wrapped, inside a module, or inlined before we saw the graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import fx

from fxpasses.compat.higher_order_ops import functionalized_arguments
from fxpasses.compat.operators import (
    HigherOrderOperator,
    OpOverload,
    has_out_argument,
    is_composite,
    packet_name,
    schema,
)
from fxpasses.errors import OpNameError
from fxpasses.graphs.sources import source_line
from fxpasses.ops.cuts import CutSet, NamedCut
from fxpasses.ops.facts import OpCall, op_facts
from fxpasses.ops.names import op_name
from fxpasses.ops.tables import FUSED_ATTENTION, in_aten
from fxpasses.partition.calls import hop_name, packet_of
from fxpasses.partition.facts import UNKNOWN, Facts, label
from fxpasses.partition.plan import Reason

_ATTENTION = "aten::scaled_dot_product_attention"
_ATTENTION_KERNELS = FUSED_ATTENTION | in_aten("_scaled_dot_product_fused_attention_overrideable")
# Other composite ops mostly become one whose name ends in theirs, as layer_norm becomes native_layer_norm.
_BECOMES = {
    ("linear", "matmul", "einsum", "tensordot"): ("mm", "::mv", "::dot"),
    ("conv",): ("convolution",),
    ("scaled_dot_product",): ("softmax",),
}
_PROVENANCE = {"source_fn_stack", "fwd_source_fn_stack", "torch_fn", "original_aten"}
_HINT = "Remove it from the ops to split at, if it is safe to capture."


def named_reason(node: fx.Node, cuts: CutSet, facts: Facts) -> Reason | None:
    """The reason to cut this node, if the user asked for it."""
    found = None
    calls = _candidates(node, facts)
    for call in calls:
        for entry in cuts.by_overload.get(call.op, ()):
            facts.matched.add(entry.name)
            if found is None and (entry.when is None or _holds(entry, call, node, facts)):
                why = f": {entry.reason}" if entry.reason else f" is named as a cut{' by a rule' if entry.when else ''}"
                why += ", and is captured when its capture_if says yes" * bool(entry.capture_if)
                found = Reason("named", op_name(call.op) + why, source_line(node), _HINT)
    if found or not cuts.entries:
        return found
    for entry in _inlined_entries(node, calls, cuts):
        facts.matched.add(entry.name)
        if entry.when is not None:
            raise OpNameError(
                f"The rule for {entry.name} cannot see the op's arguments, because torch replaced the op with others "
                f"while tracing. Write the rule for {label(node)} instead, drop its predicate, or wrap the call in a "
                "torch.library.custom_op and name that."
            )
        detail = f"{label(node)} is part of {entry.name}, which is named as a cut"
        found = found or Reason(
            "inlined", detail + (f": {entry.reason}" if entry.reason else ""), source_line(node), _HINT
        )
    return found


def unused_names(graph: fx.Graph, cuts: CutSet, facts: Facts) -> tuple[list[str], list[str]]:
    """The names that no node matched, and notes on them. Raises if one was probably inlined without a trace."""
    unused = {entry.name: entry for entry in cuts.entries if entry.name not in facts.matched}
    notes = []
    for name, entry in unused.items():
        plain = [op for op in entry.overloads if not has_out_argument(op)]
        if not plain or not all(map(is_composite, plain)):
            continue
        remedy = "wrap the call in a torch.library.custom_op and name that"
        if remains := _possible_remains(name.partition(".")[0], graph):
            raise OpNameError(
                f"Cannot cut at {name}: torch replaces it with other ops while tracing, and this graph does not record "
                f"where its nodes came from. Name what it became instead (the graph has {', '.join(remains[:5])}), "
                f"trace with make_fx(..., pre_dispatch=True) or torch.export, or {remedy}."
            )
        notes.append(f"Tracing can inline {name}. No node came from it; if the program does call it, {remedy}.")
    return list(unused), notes


def _possible_remains(name: str, graph: fx.Graph) -> list[str]:
    """In a graph with composite ops taken apart and no record of that, the ops that `name` may have become."""
    nodes = [node for node in graph.nodes if isinstance(node.target, OpOverload)]
    if any(_PROVENANCE & node.meta.keys() or op_facts(node.target).composite for node in nodes):
        return []
    present = dict.fromkeys(op_facts(node.target).name for node in nodes)
    if not name.startswith("aten::"):
        return list(present)
    stem = name.removeprefix("aten::")
    parts = next((parts for start, parts in _BECOMES.items() if stem.startswith(start)), (stem,))
    return [other for other in present if other.endswith(parts)]


def _candidates(node: fx.Node, facts: Facts) -> tuple[OpCall, ...]:
    declared, observation = facts.declared(node), facts.observed.get(node)
    if observation is None:
        return declared
    # Running the node settled which overload it calls, unless that one is composite and so left no trace.
    seen = {call.facts.name for call in observation.calls}
    unseen = tuple(call for call in (*declared, *observation.entered) if call.facts.name not in seen)
    return (*unseen, *observation.calls)


def _inlined_entries(node: fx.Node, calls: tuple[OpCall, ...], cuts: CutSet) -> Iterator[NamedCut]:
    """Tracing records on each node the function that it was made for."""
    own = {call.facts.name for call in calls}
    if _ATTENTION in cuts.inlinable and own & _ATTENTION_KERNELS:
        yield from cuts.inlinable[_ATTENTION]
    if not isinstance(node.target, (OpOverload, HigherOrderOperator)) or _PROVENANCE.isdisjoint(node.meta):
        return
    decomposed = node.meta.get("original_aten")
    if decomposed is not node.target and (entries := cuts.by_overload.get(decomposed)):  # type: ignore[arg-type]
        launches = any(call.facts.launches for call in calls)
        if launches and packet_name(entries[0].overloads[0]) not in own:
            if entries[0].name.startswith("aten::") and not _was_kept_whole(entries, node.graph):
                yield from entries
    for name, entries in cuts.inlinable.items():
        if name not in own and _was_traced_from(node, name) and not _was_kept_whole(entries, node.graph):
            yield from entries


def _was_kept_whole(entries: list[NamedCut], graph: fx.Graph) -> bool:
    """Then other nodes from the same call, such as autocast's casts, are not parts of the op."""
    overloads = (op for entry in entries for op in entry.overloads)
    return any(graph.find_nodes(op="call_function", target=op, sort=False) for op in overloads)


def _was_traced_from(node: fx.Node, name: str) -> bool:
    if stack := node.meta.get("source_fn_stack"):
        packet = packet_of(stack[-1][1])
        if packet is not None:
            return packet_name(packet) == name
    if recorded := node.meta.get("torch_fn"):  # as "builtin_function_or_method.linear" or "OpOverload.op.default"
        kind, _, rest = str(recorded[1]).partition(".")
        function = rest.partition(".")[0]
        namespace, _, op = name.partition("::")
        return function.removeprefix("__").removesuffix("__") == op and (namespace == "aten" or "OpOverload" in kind)
    return False


class _NeedsMetadata(Exception):
    pass


class _Missing:
    """Stands for a value that is not known, so that a predicate on the other arguments still works."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise _NeedsMetadata

    __getattr__ = __bool__ = __eq__ = __ne__ = __hash__ = _refuse  # type: ignore[assignment]


def _holds(entry: NamedCut, call: OpCall, node: fx.Node, facts: Facts) -> bool:
    assert entry.when is not None
    complete = all(facts.value(argument) is not UNKNOWN for argument in node.all_input_nodes)

    def lookup(argument: fx.Node) -> Any:
        value = facts.value(argument)
        return _Missing() if value is UNKNOWN else value

    args: Any = fx.node.map_arg(tuple(call.args), lookup)
    given: Any = fx.node.map_arg(dict(call.kwargs), lookup)
    try:
        if hop_name(node) == "auto_functionalized_v2":
            given = functionalized_arguments(call.op, given)
        positional, keywords = list(args), {}
        for parameter in schema(call.op).arguments[len(args) :]:
            value = given.get(parameter.name, parameter.default_value)
            if parameter.kwarg_only:
                keywords[parameter.name] = value
            else:
                positional.append(value)
        return bool(entry.when(*positional, **keywords))
    except Exception as error:
        if not complete:
            facts.undecided.add(entry.name)
            return True  # an extra cut is slower, but a missed one is wrong
        raise OpNameError(
            f"The predicate of the rule for {entry.name} raised {error!r} at {source_line(node) or node.name}. It is "
            f"called as {schema(call.op)}, on fake tensors, which have sizes and dtypes but no values."
        ) from error
