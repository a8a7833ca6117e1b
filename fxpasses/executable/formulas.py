"""Numbers that depend on sizes, as text that people can read and that is never run as Python."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from fxpasses.compat.operators import SYMBOLIC_MATH
from fxpasses.errors import FormatError
from fxpasses.ops.nests import leaves

Symbols = Mapping[str, int]
_Evaluator = Callable[[Symbols], Any]

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_MATH = "floor ceil trunc sqrt exp log log2 pow cos cosh acos sin sinh asin tan tanh atan".split()
_SYMBOLIC = "sym_float sym_int sym_max sym_min sym_not sym_sum sym_ite sym_sqrt".split()

# The plain functions of numbers, by the names that formulas and graphs call them.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{function.__name__}": function for function in (*_OPERATORS.values(), operator.abs)},
    **SYMBOLIC_MATH,
    **{f"math.{name}": getattr(math, name) for name in _MATH},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC},
    **{function.__name__: function for function in (abs, max, min, round, float, int)},
}
_CONSTANTS = {"math.inf": math.inf, "math.nan": math.nan, "math.pi": math.pi, "math.e": math.e}


@dataclass(frozen=True)
class Formula:
    """Python's arithmetic on symbols, as "2*s0 + 1"."""

    text: str

    def __post_init__(self) -> None:
        _parsed(self.text)

    def __repr__(self) -> str:
        return self.text

    @property
    def symbols(self) -> frozenset[str]:
        return _parsed(self.text)[1]


Number: TypeAlias = int | Formula


def value_at(number: Any, symbols: Symbols) -> Any:
    """A formula's value. Anything else is returned as it is."""
    return _parsed(number.text)[0](symbols) if type(number) is Formula else number


def symbols_used(data: Any) -> frozenset[str]:
    """By the formulas anywhere in a nest."""
    return frozenset(name for leaf in leaves(data) if type(leaf) is Formula for name in leaf.symbols)


def plus(first: Number, second: Number) -> Number:
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    return first if second == 0 else second if first == 0 else Formula(f"({first}) + ({second})")


@lru_cache(maxsize=1 << 14)
def _parsed(text: str) -> tuple[_Evaluator, frozenset[str]]:
    symbols: set[str] = set()

    def applied(function: Callable[..., Any], *operands: ast.expr) -> _Evaluator:
        parts = [build(operand) for operand in operands]
        if len(parts) == 2:
            left, right = parts
            return lambda values: function(left(values), right(values))
        return lambda values: function(*[part(values) for part in parts])

    def build(node: ast.expr) -> _Evaluator:
        match node:
            case ast.Constant(int() | float() as number):
                return lambda values: number
            case ast.Attribute() if (name := ast.unparse(node)) in _CONSTANTS:
                return lambda values: _CONSTANTS[name]
            case ast.Name(name):
                symbols.add(name)
                return operator.itemgetter(name)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return applied(_OPERATORS[type(op)], operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return applied(_OPERATORS[type(op)], left, right)
            case ast.BoolOp(op, operands):
                combine = all if isinstance(op, ast.And) else any
                parts = [build(operand) for operand in operands]
                return lambda values: combine(part(values) for part in parts)
            case ast.IfExp(test, body, orelse):
                holds, then, otherwise = build(test), build(body), build(orelse)
                return lambda values: then(values) if holds(values) else otherwise(values)
            case ast.Call(function, operands, []) if ast.unparse(function) in FUNCTIONS:
                return applied(FUNCTIONS[ast.unparse(function)], *operands)
        raise FormatError(f"The formula {text!r} holds {ast.unparse(node)!r}, which is no arithmetic on sizes.")

    try:
        return build(ast.parse(text, mode="eval").body), frozenset(symbols)
    except SyntaxError as error:
        raise FormatError(f"{text!r} is no formula: {error.msg}.") from error
