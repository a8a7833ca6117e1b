"""Ops as text, and back."""

from __future__ import annotations

from typing import Any

import torch

from fxpasses.compat.operators import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    packet_name,
    schema,
    unwrap_custom_op,
)
from fxpasses.errors import OpNameError


def op_name(target: Any) -> str:
    """A node's target as text: "aten::mm.default" for an overload, "aten::mm" for a packet, "operator.getitem"."""
    target = unwrap_custom_op(target)
    if isinstance(target, OpOverload):
        return f"{packet_name(target)}.{schema(target).overload_name or 'default'}"
    if isinstance(target, OpOverloadPacket):
        return packet_name(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order::{target.name()}"
    if isinstance(target, str):
        return target
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    name = getattr(target, "__name__", type(target).__name__)
    return f"{module}.{name}" if module else name


def find_op(name: str) -> OpOverload:
    """The overload that `op_name` gives this name."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        raise OpNameError(f"No op named {name!r} is registered. Import the module that defines it first.") from None


def every_overload(op: Any) -> list[OpOverload]:
    """The overloads that an overload, a packet or a `custom_op` stands for."""
    op = unwrap_custom_op(op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []
