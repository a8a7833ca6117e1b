"""The ops on lists of tensors, as the op on each tensor. Fusion then sees an optimizer's step for one weight whole.

A Python float that changes, such as a scheduler's learning rate, only ever reaches a plain `mul`, `add`, `sub` or
`div` here. torch passes it to those as a tensor, and would compile again for each value of any other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpasses.codegen.ir.values import wide
from fxpasses.codegen.lower.rules import aten
from fxpasses.compat.eager_rules import common_dtype
from fxpasses.compat.operators import OpOverload, has_out_argument
from fxpasses.ops.names import every_overload

_AS_NAMED = """abs acos asin atan ceil clamp_max clamp_min clone copy cos cosh erf erfc exp expm1 floor frac lgamma
log log10 log1p log2 max neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero""".split()


def _varies(number: Any) -> bool:
    return isinstance(number, torch.SymFloat | Tensor)


def _widened(formula: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The formula with one rounding, as in the op that it stands for."""
    dtype = common_dtype(*tensors)
    return formula(*(tensor.to(wide(dtype)) for tensor in tensors)).to(dtype)


def _add_if_it_varies(op: Any, x: Tensor, other: Any, alpha: Any = 1) -> Any:
    if _varies(alpha) and isinstance(other, Tensor):
        return _widened(lambda x, other: op(x, other * alpha), x, other)
    return NotImplemented


def _add(op: Any, x: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    if (total := _add_if_it_varies(op, x, other, alpha)) is not NotImplemented:
        return total
    return op(x, other) if alpha == 1 else op(x, other, alpha=alpha)


def _add_term(whole: Any, term: Any, x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return _widened(lambda x, a, b: x + term(a, b) * value, x, a, b) if _varies(value) else whole(x, a, b, value=value)


def _lerp(whole: Callable[..., Any], x: Tensor, end: Tensor, weight: Any) -> Tensor:
    if isinstance(weight, torch.SymFloat):
        return _widened(lambda x, end: torch.lerp(x, end, x.new_ones(()) * weight), x, end)
    return whole(x, end, weight)


def _sum_of_powers(x: Tensor, ord: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    sizes = x.to(dtype or x.dtype).abs()
    return _widened(lambda sizes: sizes.pow(ord).sum(), sizes)


_ON_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(aten, name) for name in _AS_NAMED},
    **{name: getattr(torch, name) for name in ("div", "mul", "pow")},
    "add": partial(_add, torch.add),
    "sub": partial(_add, torch.sub),
    "addcmul": partial(_add_term, torch.addcmul, torch.mul),
    "addcdiv": partial(_add_term, torch.addcdiv, torch.div),
    "lerp": torch.lerp,
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": _sum_of_powers,
}


def _on_each(name: str, *args: Any, **kwargs: Any) -> list[Tensor]:
    if name.startswith("addc") and isinstance(args[-1], Tensor):
        args = *args[:-1], args[-1].unbind()  # it holds a number for each tensor
    count = len(next(arg for arg in args if isinstance(arg, Sequence)))
    columns = [arg if isinstance(arg, Sequence) else [arg] * count for arg in args]
    return [_ON_ONE_TENSOR[name](*row, **kwargs) for row in zip(*columns, strict=True)]


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> tuple[list[Tensor], Tensor]:
    scale = inverse_scale.reshape(())
    unscaled = [_widened(lambda gradient: gradient * scale, gradient) for gradient in gradients]
    are_finite = torch.stack([(gradient.abs() < torch.inf).all() for gradient in gradients])
    return unscaled, torch.where(are_finite.all(), found_inf, 1)


def rewrites(others: Mapping[OpOverload, Callable[..., Any]]) -> dict[OpOverload, Callable[..., Any]]:
    table: dict[OpOverload, Callable[..., Any]] = {
        aten._amp_foreach_non_finite_check_and_unscale.default: _unscale,
        aten.add.Tensor: partial(_add_if_it_varies, torch.add),
        aten.sub.Tensor: partial(_add_if_it_varies, torch.sub),
        aten.lerp.Scalar: partial(_lerp, others[aten.lerp.Scalar]),
    }
    for name in _ON_ONE_TENSOR:
        for op in every_overload(getattr(aten, f"_foreach_{name}", None)):
            table |= {} if has_out_argument(op) else {op: partial(_on_each, name)}
    return table
