"""The table of lowering rules, and what the rules share.

A rule is `rule(builder, out, *args, **kwargs)`. The arguments are the op's, with a View for each tensor. `out` is a
fresh View (or a tuple of them) laid out as eager lays out the result, and the rule defines its elements. An in-place
op's `out` is its first argument. A rule that returns NotImplemented leaves the op to the library.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch

from fxpasses.codegen.ir.index import Index, constant
from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import View
from fxpasses.codegen.ir.values import Scalar, Value, cast, const
from fxpasses.compat.operators import OpOverload, has_out_argument
from fxpasses.errors import FxpassesError
from fxpasses.ops.names import every_overload

aten, prims = torch.ops.aten, torch.ops.prims

RULES: dict[OpOverload, Callable[..., Any]] = {}

HIGHER_ORDER_RULES: dict[str, Callable[..., Any]] = {}  # by the op's name; a function is given as a GraphModule

RuleT = TypeVar("RuleT", bound=Callable[..., Any])


class NotGenerated(FxpassesError):
    """A higher-order op in a form that has to run in eager. The message says what is in the way."""


def rule(*ops: Any) -> Callable[[RuleT], RuleT]:
    """Registers a rule for overloads, and for every overload of a packet but those with an `out` argument."""

    def register(function: RuleT) -> RuleT:
        for op in ops:
            for overload in every_overload(op):
                if not has_out_argument(overload):
                    RULES[overload] = function
        return function

    return register


def number(value: Any, dtype: torch.dtype) -> Value:
    """A Python or symbolic number."""
    if not isinstance(value, sympy.Basic):
        return const(value, dtype)
    whole = not isinstance(value, sympy.Expr) or value.is_integer
    return cast(Scalar(value, torch.int64 if whole else torch.float64), dtype)


def broadcast(view: View, at: Sequence[Index]) -> list[Index]:
    """Where a smaller tensor is read for the element `at` of the result."""
    trailing = at[len(at) - len(view.sizes) :]
    return [
        constant(0) if hint(size) == 1 and i.high != size - 1 else i
        for i, size in zip(trailing, view.sizes, strict=True)
    ]


def along(at: Sequence[Index], dim: int, index: Index) -> list[Index]:
    """The coordinates with one of them replaced. A 0-d tensor has none to replace."""
    return [index if i == dim % len(at) else old for i, old in enumerate(at)]
