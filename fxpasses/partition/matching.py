"""Find the calls of named ops: direct, wrapped, inside a module, or inlined before we saw the graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import fx

from fxpasses.errors import OpNameError
from fxpasses.partition import compat
from fxpasses.partition.calls import Call, aten, hop_name, packet_of
from fxpasses.partition.facts import UNKNOWN, Facts
from fxpasses.partition.names import CutSet, Entry, op_name
from fxpasses.partition.plan import Reason
from fxpasses.partition.sources import label, source_line

_ATTENTION = "aten::scaled_dot_product_attention"
_ATTENTION_KERNELS = aten(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable"
)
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


def _candidates(node: fx.Node, facts: Facts) -> tuple[Call, ...]:
    declared, observation = facts.declared(node), facts.observed.get(node)
    if observation is None:
        return declared
    # Running the node settled which overload it calls, unless that one is composite and so left no trace.
    seen = {call.traits.name for call in observation.calls}
    unseen = tuple(call for call in (*declared, *observation.entered) if call.traits.name not in seen)
    return (*unseen, *observation.calls)


def _inlined_entries(node: fx.Node, calls: tuple[Call, ...], cuts: CutSet) -> Iterator[Entry]:
    """Tracing records on each node the function that it was made for."""
    own = {call.traits.name for call in calls}
    if _ATTENTION in cuts.inlinable and own & _ATTENTION_KERNELS:
        yield from cuts.inlinable[_ATTENTION]
    if not isinstance(node.target, (compat.OpOverload, compat.HigherOrderOperator)):
        return
    decomposed = node.meta.get("original_aten")
    if isinstance(decomposed, compat.OpOverload) and decomposed.namespace == "aten":
        if compat.packet_name(decomposed) not in own and any(call.traits.launches for call in calls):
            yield from cuts.by_overload.get(decomposed, ())
    for name, entries in cuts.inlinable.items():
        if name not in own and _was_traced_from(node, name):
            yield from entries


def _was_traced_from(node: fx.Node, name: str) -> bool:
    if stack := node.meta.get("source_fn_stack"):
        packet = packet_of(stack[-1][1])
        if packet is not None:
            return compat.packet_name(packet) == name
    if recorded := node.meta.get("torch_fn"):  # as "builtin_function_or_method.linear" or "OpOverload.op.default"
        kind, function, *_ = (*recorded[1].split("."), "")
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


def _holds(entry: Entry, call: Call, node: fx.Node, facts: Facts) -> bool:
    assert entry.when is not None
    complete = all(facts.value(argument) is not UNKNOWN for argument in node.all_input_nodes)

    def lookup(argument: fx.Node) -> Any:
        value = facts.value(argument)
        return _Missing() if value is UNKNOWN else value

    args: Any = fx.node.map_arg(tuple(call.args), lookup)
    given: Any = fx.node.map_arg(dict(call.kwargs), lookup)
    try:
        if hop_name(node) == "auto_functionalized_v2":
            given = compat.functionalized_arguments(call.op, given)
        positional, keywords = list(args), {}
        for parameter in compat.schema(call.op).arguments[len(args) :]:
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
            f"called as {compat.schema(call.op)}, on fake tensors, which have sizes and dtypes but no values."
        ) from error
