"""How an Executable holds the ops that it calls and their constant arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeAlias

import torch

import fxpasses.ops.scalar_to_device  # noqa: F401  (an Executable may name it)
from fxpasses.compat.operators import OpOverload
from fxpasses.executable.formulas import FUNCTIONS, Formula
from fxpasses.ops.names import find_op, op_name

TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_PLAIN = {NoneType, bool, int, float, complex, str, torch.device, Formula, *TORCH_CONSTANTS}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"operator.getitem": operator.getitem, **FUNCTIONS}
_FUNCTION_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}


@dataclass(frozen=True, eq=False)
class Opaque:
    """Something of this process alone, such as a subgraph or a process group. Its Executable has no serial form."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return f"<{self.name}>"


Callee: TypeAlias = str | Opaque  # as "aten::mm.default" or "operator.getitem"


def literal(value: Any) -> Any:
    """The value if it is plain data, and else an Opaque that holds it."""
    if type(value) is torch.Tensor:
        is_plain = value.layout is torch.strided and not (value.is_quantized or value.is_nested or value.requires_grad)
        is_plain = is_plain and not (value.is_conj() or value.is_neg())
    else:
        is_plain = type(value) in _PLAIN
    kind = "subgraph" if isinstance(value, torch.nn.Module) else type(value).__name__
    return value if is_plain else Opaque(kind, value)


def unwrap(value: Any) -> Any:
    return value.value if type(value) is Opaque else value


def callee_of(target: Any) -> Callee:
    if isinstance(target, OpOverload):
        return op_name(target)
    return _FUNCTION_NAMES.get(id(target)) or Opaque(getattr(target, "__name__", str(target)), target)


def name_of(callee: Callee) -> str:
    return callee if isinstance(callee, str) else callee.name


def resolve(callee: Callee) -> Callable[..., Any]:
    if isinstance(callee, Opaque):
        return callee.value
    return _FUNCTIONS.get(callee) or find_op(callee)
