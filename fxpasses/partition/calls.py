"""Which operators a node calls, read from its target alone, and what their schemas promise."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.compat.operators import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    find_packet,
    has_out_argument,
    overloads,
    packet_name,
    schema,
    unwrap_custom_op,
)
from fxpasses.ops.facts import OpCall, op_facts
from fxpasses.ops.tables import FUNCTIONALIZING_WRAPPERS, HOST_STATE_NAMESPACES

_HOST_STATE_MODULES = (
    "torch.amp",
    "torch.autograd",
    "torch.cuda",
    "torch.random",
    "torch.nn.attention",
    "torch._functorch.predispatch",
    "torch._C._functorch",
    "torch._C._autograd",
)
_HOST_STATE_NAMES = ("_set_", "set_autocast", "set_grad", "autocast_", "clear_autocast", "_enter_", "_exit_")

# Python spellings whose ATen op has another name.
_RENAMED = {
    **dict.fromkeys("float double half bfloat16 long int short char byte bool type cpu cuda".split(), "to"),
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{"truediv": "div", "itruediv": "div_", "floordiv": "floor_divide", "ifloordiv": "floor_divide_"},
    **{"mod": "remainder", "imod": "remainder_", "invert": "bitwise_not", "setitem": "index_put_"},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "tolist": "item", "numpy": "item"},
    **{"iand": "bitwise_and_", "ior": "bitwise_or_", "ixor": "bitwise_xor_", "unique": "_unique2"},
}


def hop_name(node: fx.Node) -> str | None:
    """The name of the higher-order op that a node calls, if it calls one."""
    return node.target.name() if isinstance(node.target, HigherOrderOperator) else None


def declared_calls(node: fx.Node) -> tuple[OpCall, ...]:
    """The call that a node spells, seen through wrappers. Where its overload is open, one for each candidate."""
    if node.op not in ("call_function", "call_method"):
        return ()
    target, args = node.target, node.args
    if isinstance(target, OpOverload):
        return (OpCall(target, args, node.kwargs),)
    wrapper = hop_name(node)
    if wrapper in FUNCTIONALIZING_WRAPPERS or wrapper in ("run_and_save_rng_state", "graphsafe_run_with_rng_state"):
        return calls_of(args[0], args[1:], node.kwargs)
    if wrapper in ("with_effects", "run_with_rng_state"):
        return calls_of(args[1], args[2:], node.kwargs)
    return calls_of(target, args, node.kwargs)


def calls_of(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[OpCall, ...]:
    target = unwrap_custom_op(target)
    if isinstance(target, OpOverload):
        return (OpCall(target, args, kwargs),)
    packet = packet_of(target)
    if packet is None:
        return ()
    candidates = overloads(packet)
    if isinstance(target, OpOverloadPacket):
        fitting = [op for op in candidates if _fits(op, args, kwargs)]
    else:  # a Python function's arguments need not follow the schema
        fitting = [op for op in candidates if has_out_argument(op) == (kwargs.get("out") is not None)]
    return tuple(OpCall(op, args, kwargs) for op in fitting or candidates)


def packet_of(target: Any) -> OpOverloadPacket | None:
    """The packet behind an op, a torch function, a Python operator or a Tensor method's name."""
    target = unwrap_custom_op(target)
    if isinstance(target, OpOverload):
        return target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        return target
    if isinstance(target, str):
        return _aten_packet(target)
    if isinstance(target, HigherOrderOperator) or not (is_torch_function(target) or is_python_operator(target)):
        return None
    return None if target is operator.getitem else _aten_packet(getattr(target, "__name__", ""))


def is_torch_function(target: Any) -> bool:
    module = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    return module.partition(".")[0] == "torch"


def is_python_operator(target: Any) -> bool:
    return getattr(target, "__module__", None) in ("_operator", "math") or any(
        target is builtin for builtin in (getattr, len, int, float, bool, min, max, abs, round)
    )


@functools.cache
def _aten_packet(name: str) -> OpOverloadPacket | None:
    return find_packet("aten", _RENAMED.get(name, name)) if name.isidentifier() else None


def _fits(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the arguments could be this overload's. A node could be anything."""
    parameters = schema(op).arguments
    positional = [p.name for p in parameters if not p.kwarg_only]
    given = {**dict(zip(positional, args, strict=False)), **kwargs}
    if len(args) > len(positional) or not given.keys() <= {p.name for p in parameters}:
        return False
    for parameter in parameters:
        if parameter.name not in given:
            if not parameter.has_default_value():
                return False
        elif isinstance(parameter.type, torch.TensorType) and op.namespace != "aten":  # ATen wraps numbers
            if not isinstance(given[parameter.name], (fx.Node, torch.Tensor)):
                return False
    return True


def changes_host_state(node: fx.Node) -> bool:
    """Whether a node switches a mode, such as autocast, gradients or the stream, for the nodes after it."""
    target = node.target
    if isinstance(target, OpOverload):
        return op_facts(target).namespace in HOST_STATE_NAMESPACES
    if isinstance(target, OpOverloadPacket):
        return packet_name(target).partition("::")[0] in HOST_STATE_NAMESPACES
    module = getattr(target, "__module__", None) or ""
    if node.op != "call_function" or module.partition(".")[0] != "torch":
        return False
    return module.startswith(_HOST_STATE_MODULES) or getattr(target, "__name__", "").startswith(_HOST_STATE_NAMES)
