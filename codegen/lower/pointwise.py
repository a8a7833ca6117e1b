"""Elementwise ops, one row each.

A row's function gets its operands in the type that eager computes in, and its result is rounded to eager's result
type. So fusing never changes where a value is rounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch

from fxpasses.codegen.ir.index import Index
from fxpasses.codegen.ir.steps import View
from fxpasses.codegen.ir.values import HALVES, Const, Value, apply, cast, const, where, wide
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.rules import aten, broadcast, number, rule
from fxpasses.compat.eager_rules import common_dtype

INF = float("inf")

exp, tanh, erf, floor, absolute = (partial(apply, op) for op in ("exp", "tanh", "erf", "floor", "abs"))
eq, ne, maximum, minimum = (partial(apply, op) for op in ("eq", "ne", "max", "min"))


def _is_float(x: Value) -> bool:
    return x.dtype.is_floating_point


def _scaled(x: Value, alpha: Value | None) -> Value:
    return x if alpha is None or (isinstance(alpha, Const) and alpha.value == 1) else x * alpha


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: apply(op, x) if _is_float(x) else x


def _round_to(x: Value, decimals: Const) -> Value:
    scale = 10.0 ** abs(decimals.value)
    return apply("rint", x / scale) * scale if decimals.value < 0 else apply("rint", x * scale) / scale


def _fmod(a: Value, b: Value) -> Value:
    return apply("fmod" if _is_float(a) else "rem", a, b)


def _signs_differ(rest: Value, b: Value) -> Value:
    return ne(rest, 0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    whole = (a - rest) / b if _is_float(a) else apply("quot", a, b)
    whole = where(_signs_differ(rest, b), whole - 1, whole)
    if not _is_float(a):
        return whole
    nearest = where(whole - floor(whole) > 0.5, floor(whole) + 1, floor(whole))
    return where(eq(b, 0), a / b, where(eq(whole, 0), apply("copysign", 0, a / b), nearest))


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode == "trunc":
        return apply("trunc", a / b) if _is_float(a) else apply("quot", a, b)
    return a / b


def _power(base: Value, exponent: Value) -> Value:
    known = exponent.value if isinstance(exponent, Const) else None
    if known in (0.5, -0.5):
        return apply("sqrt" if known == 0.5 else "rsqrt", base)
    if known in (-1, -2) and _is_float(base):
        return 1 / _power(base, const(-known, base.dtype))
    if known in (0, 1, 2, 3) or (known is not None and known > 0 and not _is_float(base)):
        if known < 2:
            return base if known else const(1, base.dtype)
        half = _power(base, const(known // 2, base.dtype))
        return half * half * base if known % 2 else half * half
    return apply("pow", base, exponent)


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _clamp_max(x: Value, max: Value) -> Value:
    return minimum(x, max)


def _hardtanh(x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    return _clamp(x, min_val, max_val)


def _sigmoid(x: Value) -> Value:
    return apply("quick_div", 1, 1 + exp(-x))


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def _gelu_of_half(x: Value, approximate: str = "none") -> Value:
    """erf takes longer than loading and storing 16 bits does."""
    return x * apply("normal_cdf", x) if approximate == "none" else _gelu(x, approximate)


def _elu(x: Value, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Value:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * alpha * scale)


def _shift(op: str) -> Callable[[Value, Value], Value]:
    def shift(x: Value, by: Value) -> Value:
        bits = torch.iinfo(x.dtype).bits
        beyond = where(x < 0, const(-1, x.dtype), 0) if op == "shr" else 0
        return where((by >= 0) & (by < bits), apply(op, x, by), beyond)

    return shift


def _is_infinite(x: Value) -> Value:
    return eq(absolute(x), INF) if _is_float(x) else const(False, torch.bool)


_LIBRARY_MATH = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
erf erfc erfinv lgamma sqrt rsqrt hypot copysign""".split()

# Operands are converted to the result's type.
ARITHMETIC: dict[Any, Callable[..., Value]] = {
    **{getattr(aten, name): partial(apply, name) for name in _LIBRARY_MATH},
    aten.add: lambda a, b, alpha=None: a + _scaled(b, alpha),
    aten.sub: lambda a, b, alpha=None: a - _scaled(b, alpha),
    aten.rsub: lambda a, b, alpha=None: b - _scaled(a, alpha),
    aten.mul: lambda a, b: a * b,
    aten.div: _divide,
    aten.true_divide: _divide,
    aten.floor_divide: _floor_divide,
    aten.remainder: _remainder,
    aten.fmod: _fmod,
    aten.pow: _power,
    aten.neg: lambda x: -x,
    aten.abs: lambda x: x if x.dtype in (torch.bool, torch.uint8) else absolute(x),
    aten.reciprocal: lambda x: 1 / x,
    aten.sign: lambda x: x if x.dtype == torch.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    aten.floor: _rounding("floor"),
    aten.ceil: _rounding("ceil"),
    aten.trunc: _rounding("trunc"),
    aten.round.default: _rounding("rint"),
    aten.round.decimals: _round_to,
    aten.maximum: maximum,
    aten.minimum: minimum,
    aten.fmax: lambda a, b: where(ne(b, b) | (a > b), a, b),
    aten.fmin: lambda a, b: where(ne(b, b) | (a < b), a, b),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: _clamp_max,
    aten.hardtanh: _hardtanh,
    aten.relu: lambda x: maximum(x, 0),
    aten.leaky_relu: lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    aten.elu: _elu,
    aten.sigmoid: _sigmoid,
    aten.silu: lambda x: apply("quick_div", x, 1 + exp(-x)),
    aten.gelu: _gelu,
    aten.bitwise_and: lambda a, b: a & b,
    aten.bitwise_or: lambda a, b: a | b,
    aten.bitwise_xor: lambda a, b: a ^ b,
    aten.bitwise_not: lambda x: ~x,
    aten.logical_and: lambda a, b: a & b,
    aten.logical_or: lambda a, b: a | b,
    aten.logical_xor: lambda a, b: a ^ b,
    aten.logical_not: lambda x: ~x,
    aten.bitwise_left_shift: _shift("shl"),
    aten.bitwise_right_shift: _shift("shr"),
    aten.__lshift__: _shift("shl"),
    aten.__rshift__: _shift("shr"),
}

# Operands are converted to the type that they have in common.
PREDICATES: dict[Any, Callable[..., Value]] = {
    aten.eq: eq,
    aten.ne: ne,
    aten.lt: lambda a, b: a < b,
    aten.le: lambda a, b: a <= b,
    aten.gt: lambda a, b: a > b,
    aten.ge: lambda a, b: a >= b,
    aten.isnan: lambda x: ne(x, x),
    aten.isinf: _is_infinite,
    aten.signbit: lambda x: apply("signbit", x) if _is_float(x) else x < 0,
}


def _operand(builder: Builder, value: Any, at: list[Index], dtype: torch.dtype, exact: bool) -> Any:
    """With `exact`, scalars too are rounded to `dtype`; arithmetic keeps their extra bits, as eager does."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, View):
        return cast(number(value, dtype if exact else wide(dtype)), wide(dtype))
    element = builder.read(value, broadcast(value, at))
    return cast(cast(element, dtype) if exact or value.sizes else element, wide(dtype))


def _may_overflow(bound: Any, dtype: torch.dtype) -> bool:
    """Whether a clamp's bound may lie outside `dtype`. Eager then wraps it, ignores it or raises, by its version."""
    if dtype.is_floating_point or dtype in (torch.bool, torch.int64):
        return False
    limits = torch.iinfo(dtype)
    return isinstance(bound, sympy.Basic) or (isinstance(bound, int | float) and not limits.min <= bound <= limits.max)


def _arithmetic(function: Callable[..., Value], builder: Builder, out: View, *args: Any, **kwargs: Any) -> Any:
    if function is _power and not out.dtype.is_floating_point and not (type(args[1]) is int and args[1] >= 0):
        return NotImplemented
    if function in (_clamp, _clamp_max, _hardtanh):
        bounds = [*args[1:], *kwargs.values()] or [-1] * (function is _hardtanh)
        if any(_may_overflow(bound, out.dtype) for bound in bounds):
            return NotImplemented
    if function is _power and isinstance(args[1], View):
        function = partial(apply, "pow")  # eager's shortcuts, which differ at -inf, are for a Python number alone
    if function is _gelu and out.dtype in HALVES:
        function = _gelu_of_half
    if function is _divide and builder.target.scalar_reciprocal and not kwargs.get("rounding_mode"):
        if not isinstance(args[1], View):
            function = _times_reciprocal
    exact = function in (_remainder, _fmod)

    def formula(at: list[Index]) -> Value:
        convert = partial(_operand, builder, at=at, dtype=out.dtype, exact=exact)
        return function(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})

    return builder.define(out, formula)


def _times_reciprocal(a: Value, b: Value, rounding_mode: None = None) -> Value:
    return a * (1 / b.value if isinstance(b, Const) and b.value else 1 / b)


def _predicate(function: Callable[..., Value], builder: Builder, out: View, *args: Any) -> View:
    dtype = common_dtype(*map(_stand_in, args))
    return builder.define(out, lambda at: function(*(_operand(builder, arg, at, dtype, exact=True) for arg in args)))


def _stand_in(value: Any) -> Any:
    """Something that takes part in type promotion as the value does."""
    if isinstance(value, View):
        return torch.empty((1,) * bool(value.sizes), dtype=value.dtype, device="meta")
    if isinstance(value, sympy.Basic):
        return 0 if getattr(value, "is_integer", True) else 0.0
    return value


for _op, _function in ARITHMETIC.items():
    rule(_op)(partial(_arithmetic, _function))
for _op, _function in PREDICATES.items():
    rule(_op)(partial(_predicate, _function))


@rule(aten.where.self)
def _where(builder: Builder, out: View, condition: View, then: View, otherwise: View) -> None:
    def formula(at: list[Index]) -> Value:
        test, *branches = (builder.read(view, broadcast(view, at)) for view in (condition, then, otherwise))
        return where(cast(test, torch.bool), *(cast(branch, out.dtype) for branch in branches))

    builder.define(out, formula)
