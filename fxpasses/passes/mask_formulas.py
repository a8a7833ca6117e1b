"""Prove what a mask holds for every value of its symbolic sizes.

A tensor is followed as a function from an index to its element. An element is either an int64 formula in the index
and the sizes, or a `Choice` between two numbers. Any op or case that this cannot express ends the proof.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.compat.operators import schema
from fxpasses.graphs.nodes import aten, equal

Formula = Callable[[Sequence[Any]], Any]
_ZERO = sympy.S.Zero


class Unprovable(Exception):
    """The mask may depend on something that is not known while compiling."""


@dataclass(frozen=True)
class Choice:
    """`yes` where `test >= 0`, else `no`. They are real 1-element tensors, so ops round and promote as in eager."""

    test: Any
    yes: Tensor
    no: Tensor


def shown_and_hidden(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Where a boolean or additive mask leaves a score alone, and where it takes the score's weight to zero."""
    if mask.dtype == torch.bool:
        return mask, ~mask
    if not mask.is_floating_point():
        raise Unprovable
    return mask == 0, mask <= torch.finfo(mask.dtype).min


def classify(formula: Formula, shape: Sequence[Any], lengths: Sequence[Any]) -> str | None:
    index = [sympy.Dummy(integer=True, nonnegative=True) for _ in shape]
    with real_tensors():
        element = formula(_broadcast(index, shape))
        if not isinstance(element, Choice):
            return None
        (yes_shown, yes_hidden), (no_shown, no_hidden) = map(shown_and_hidden, (element.yes, element.no))
        if yes_shown and no_shown:
            return "open"
        if not equal(shape[-2:], lengths):
            return None
        lead = index[-2] - index[-1]
        causal = (element.test == lead and yes_shown and no_hidden) or (
            element.test == -lead - 1 and yes_hidden and no_shown
        )
        return "causal" if causal else None


def apply(op: Any, args: Any, kwargs: Any, result: Any, formula_of: Callable[[Tensor], Formula]) -> Formula:
    """The formula of an op's result."""
    name = op.overloadpacket.__name__
    if not isinstance(result, Tensor) or schema(op).is_mutable:
        raise Unprovable
    given = {formal.name: formal.default_value for formal in schema(op).arguments}
    given |= dict(zip(given, args)) | kwargs

    if name in _FILLS:
        number = given.get("fill_value", given.get("s", int("ones" in name)))
        if not isinstance(number, (int, float)):
            raise Unprovable
        constant = _constant(torch.full((), number, dtype=result.dtype, device="cpu"))
        return lambda index: constant
    if name == "arange" and result.dtype == torch.int64:
        start, step = _integer(given.get("start", 0)), _integer(given.get("step", 1))
        return lambda index: start + step * index[0]
    if name in ("cat", "index"):
        return (_cat if name == "cat" else _index)(given, result, formula_of)
    if name in ("alias", "clone", "detach", "expand") or (name == "_to_copy" and args[0].dtype == result.dtype):
        source = formula_of(args[0])
        return lambda index: source(_broadcast(index, args[0].shape))
    if torch.Tag.pointwise in op.tags or name in ("_to_copy", "masked_fill"):
        options = {"dtype": result.dtype} if name == "_to_copy" else kwargs

        def element(operand: Any, index: Sequence[Any]) -> Any:
            return formula_of(operand)(_broadcast(index, operand.shape)) if isinstance(operand, Tensor) else operand

        return lambda index: _pointwise(op, [element(operand, index) for operand in args], options, result.dtype)
    if not args or not isinstance(args[0], Tensor):
        raise Unprovable
    return _rearranged(name, given, formula_of(args[0]), args[0].shape, result)


_FILLS = {"scalar_tensor", "full", "ones", "zeros", "full_like", "ones_like", "zeros_like"}
_FILLS |= {"new_full", "new_ones", "new_zeros"}
_COMPARISONS = {"ge": lambda d: d, "gt": lambda d: d - 1, "le": lambda d: -d, "lt": lambda d: -d - 1}


def _rearranged(name: str, given: dict[str, Any], source: Formula, shape: Sequence[Any], result: Tensor) -> Formula:
    if name in ("view", "_unsafe_view", "unsqueeze", "squeeze") and given["self"].dtype == result.dtype:
        old, new = ([d for d, size in enumerate(sizes) if not equal([size], [1])] for sizes in (shape, result.shape))
        if equal([shape[d] for d in old], [result.shape[d] for d in new]):
            return lambda index: source([index[new[old.index(d)]] if d in old else _ZERO for d in range(len(shape))])
    if name == "slice":
        dim, start = given["dim"] % len(shape), _integer(given["start"] or 0)
        if start.is_nonnegative:  # the end only shortens the result
            step = _integer(given["step"])
            return lambda index: source([*index[:dim], start + step * index[dim], *index[dim + 1 :]])
    if name in ("tril", "triu"):
        diagonal, sign = _integer(given["diagonal"]), 1 if name == "tril" else -1
        zero = _constant(torch.zeros((), dtype=result.dtype, device="cpu"))

        def triangle(index: Sequence[Any]) -> Any:
            kept = _is_nonnegative(sign * (index[-2] - index[-1] + diagonal))
            return _pointwise(aten.where.self, [kept, source(index), zero], {}, result.dtype)

        return triangle
    if name == "cumsum":
        anywhere = source([sympy.Dummy(integer=True, nonnegative=True) for _ in shape])
        if isinstance(anywhere, Choice) and not anywhere.yes and not anywhere.no:
            return lambda index: _constant(torch.zeros((), dtype=result.dtype, device="cpu"))
    raise Unprovable


def _cat(given: dict[str, Any], result: Tensor, formula_of: Callable[[Tensor], Formula]) -> Formula:
    """One element put before a tensor whose formula it continues, as `diff(prepend=...)` does to positions."""
    parts, dim = given["tensors"], given["dim"] % result.dim()
    if len(parts) != 2 or any(x.dtype != torch.int64 or x.dim() != result.dim() for x in parts):
        raise Unprovable
    head, tail = map(formula_of, parts)

    def shifted(index: Sequence[Any]) -> Any:
        return tail([*index[:dim], index[dim] - 1, *index[dim + 1 :]])

    first = [_ZERO if d == dim else sympy.Dummy(integer=True, nonnegative=True) for d in range(result.dim())]
    if not equal([parts[0].shape[dim]], [1]) or sympy.expand(_integer(head(first)) - _integer(shifted(first))) != 0:
        raise Unprovable
    return shifted


def _index(given: dict[str, Any], result: Tensor, formula_of: Callable[[Tensor], Formula]) -> Formula:
    """A tensor indexed in every dimension, by positions that never count from the end."""
    source, indices = formula_of(given["self"]), given["indices"]
    if len(indices) != given["self"].dim() or any(x is None for x in indices):
        raise Unprovable

    def gathered(index: Sequence[Any]) -> Any:
        place = [sympy.expand(_integer(formula_of(x)(_broadcast(index, x.shape)))) for x in indices]
        if not all(position.is_nonnegative for position in place):
            raise Unprovable
        return source(place)

    return gathered


def _pointwise(op: Any, operands: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    name = op.overloadpacket.__name__
    if not any(isinstance(x, (sympy.Expr, torch.SymInt, torch.SymFloat)) for x in (*operands, *kwargs.values())):
        tests = {x.test for x in operands if isinstance(x, Choice)} - {_ZERO}
        if len(tests) > 1:
            raise Unprovable
        yes = op(*(x.yes if isinstance(x, Choice) else x for x in operands), **kwargs)
        no = op(*(x.no if isinstance(x, Choice) else x for x in operands), **kwargs)
        if yes.dtype != dtype:
            raise Unprovable
        return Choice(tests.pop(), yes, no) if tests and repr(yes.item()) != repr(no.item()) else _constant(yes)
    if len(operands) != 2 or kwargs:
        raise Unprovable
    left, right = map(_integer, operands)
    if name in ("add", "sub"):
        return left + right if name == "add" else left - right
    difference = sympy.expand(left - right)
    if name in _COMPARISONS:
        return _is_nonnegative(_COMPARISONS[name](difference))
    if name in ("eq", "ne") and difference.is_number:
        return _constant(torch.tensor((difference == 0) == (name == "eq"), device="cpu"))
    raise Unprovable


def _is_nonnegative(test: Any) -> Choice:
    true, false = torch.tensor([True, False], device="cpu")
    test = sympy.expand(test)
    if test.is_nonnegative is not None:
        return _constant(true if test.is_nonnegative else false)
    # A test and its opposite get one spelling, so that they can meet in one op.
    return Choice(-test - 1, false, true) if test.as_coeff_Add()[0] < 0 else Choice(test, true, false)


def _constant(number: Tensor) -> Choice:
    return Choice(_ZERO, number, number)


def _integer(element: Any) -> Any:
    if isinstance(element, Choice) and element.test == 0 and element.yes.dtype == torch.int64:
        element = int(element.yes)
    if isinstance(element, torch.SymInt):
        return element.node.expr
    # A large constant could overflow int64, which a formula would not.
    if isinstance(element, sympy.Expr) or (isinstance(element, int) and abs(element) < 1 << 32):
        return sympy.sympify(int(element) if isinstance(element, int) else element)
    raise Unprovable


def _broadcast(index: Sequence[Any], shape: Sequence[Any]) -> list[Any]:
    """The index into an operand of this shape. A symbolic size is never 1, or it is not broadcast."""
    return [_ZERO if equal([size], [1]) else i for i, size in zip(index[len(index) - len(shape) :], shape)]
