"""The private parts of torch that the code generator uses."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from fxpasses.versions import private_apis_for

with private_apis_for("generating code"):
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._prims_common import (
        ELEMENTWISE_TYPE_PROMOTION_KIND,
        compute_elementwise_output_logical_to_physical_perm,
        elementwise_dtypes,
        is_contiguous_or_false,
        suggest_memory_format,
    )
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._sympy.functions import FloorDiv
    from torch.utils._sympy.printers import PythonPrinter

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "is_contiguous_or_false", "suggest_memory_format"]

PRINTER_GLOBALS = {"math": math, "torch": torch}


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def expression_and_hints(value: Any) -> tuple[Any, dict[Any, Any]]:
    """A symbolic number's sympy expression, and the traced value of each symbol in it."""
    expression, shapes = value.node.expr, value.node.shape_env
    return expression, {symbol: shapes.backed_var_to_val.get(symbol, 0) for symbol in expression.free_symbols}


def python_source(expression: Any) -> str:
    return PythonPrinter().doprint(expression)


def floor_div(size: Any, divisor: int) -> Any:
    return FloorDiv(size, divisor)


def common_dtype(*operands: Any) -> torch.dtype:
    """The type to which eager converts the operands of an elementwise op."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def elementwise_order(operands: list[torch.Tensor]) -> list[int]:
    """The dimensions of an elementwise op's result, from outermost in memory to innermost."""
    return compute_elementwise_output_logical_to_physical_perm(*operands)[0]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def op_name(target: Any) -> str:
    """As "aten::mm.default"."""
    if isinstance(target, OpOverload):
        return f"{target._schema.name}.{target._overloadname}"
    return getattr(target, "__name__", str(target))


def overloads(op: Any) -> list[OpOverload]:
    """The overloads that an overload, a packet or a `custom_op` stands for."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def find_op(name: str) -> OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


real_tensors = _disable_current_modes


def torch_decompositions(extra: Iterable[Any]) -> dict[Any, Any]:
    """The public table also lists composite ops, which tracing inlines anyway and which are slow to enumerate."""
    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(list(extra))}
