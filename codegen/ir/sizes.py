"""Sizes: Python integers where they are known, and sympy expressions only where they are not.

Nothing here adds a guard. A question about symbolic sizes is answered for all their values, or with "not known".
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

from fxpasses.compat.symbolic_sizes import expression_and_hints, floor_div, is_symbolic, python_source
from fxpasses.executable.formulas import Formula, value_at

Size: TypeAlias = int | sympy.Expr

_HINT_MARK = "_at_"
_WITH_HINT = re.compile(rf"(\w+){_HINT_MARK}(minus)?\d+")


def size_of(value: Any) -> Size:
    """Converts a number or one of torch's symbolic numbers.

    A symbol's name ends in its hint, at first the value that it had when traced, so
    that heuristics need no table of hints.
    """
    if not is_symbolic(value):
        return value
    expression, hints = expression_and_hints(value)
    renamed = {symbol: hinted(symbol.name, traced, symbol.assumptions0) for symbol, traced in hints.items()}
    return normal(expression.xreplace(renamed))


def hinted(name: str, value: int, assumptions: Mapping[str, Any]) -> sympy.Symbol:
    return sympy.Symbol(f"{name}{_HINT_MARK}{value}".replace("-", "minus"), **assumptions)


def distance_of(value: Any, sizes: Sequence[Size]) -> Size:
    """A stride or an offset in a tensor of these sizes.

    torch builds them from max(1, size), which hides how they divide, and differs from size only if the tensor is empty.
    """
    distance = size_of(value)
    if isinstance(distance, int):
        return distance
    maxima = [node for node in sympy.preorder_traversal(distance) if type(node).__name__ == "Max"]
    plain = {node: size for node in maxima for size in sizes if set(map(normal, node.args)) == {1, size}}
    return normal(distance.xreplace(plain))


def normal(size: Size) -> Size:
    """The one spelling of a size, so that equal polynomials compare equal."""
    return size if type(size) is int else _expanded(size)


@lru_cache(maxsize=1 << 14, typed=True)
def _expanded(size: Any) -> Size:
    size = sympy.expand(size, deep=False) if isinstance(size, sympy.Mul) else size
    if isinstance(size, sympy.Add):
        size = sympy.Add(*(_expanded(term) for term in size.args))
    return int(size) if isinstance(size, sympy.Integer) else size


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def hint(size: Size) -> int:
    """The value that the size had when it was traced or, after lowering, the one that code is being tuned for."""
    return size if type(size) is int else int(evaluate(size, TRACED))


class _Traced(dict[str, int]):
    def __missing__(self, name: str) -> int:
        if _HINT_MARK not in name:
            raise KeyError(name)
        return int(name.rpartition(_HINT_MARK)[2].replace("minus", "-"))


TRACED: Mapping[str, int] = _Traced()  # every symbol's hint


def evaluate(size: Any, symbols: Mapping[str, int]) -> Any:
    """The value of a size, or of any other symbolic number, given its symbols' values by name."""
    return value_at(_formula(size), symbols) if isinstance(size, sympy.Basic) else size


@lru_cache(maxsize=1 << 14)
def _formula(size: sympy.Basic) -> Formula:
    return Formula(python_source(size))


def as_number(size: Any) -> Any:
    """A symbolic number as an Executable holds it. Anything else is returned as it is."""
    return _short_formula(size) if isinstance(size, sympy.Basic) else size


@lru_cache(maxsize=1 << 14)
def _short_formula(size: sympy.Basic) -> Formula:
    return Formula(re.sub(rf"{_HINT_MARK}\w+", "", _formula(size).text))


@lru_cache(maxsize=1 << 14)
def traced_values(size: Any) -> Mapping[str, int]:
    """The symbols of `as_number(size)`, each with its hint. A jagged size has none."""
    names = sorted(str(symbol) for symbol in size.free_symbols) if isinstance(size, sympy.Basic) else ()
    return {found[1]: TRACED[name] for name in names if (found := _WITH_HINT.fullmatch(name))}


def symbols_under(sizes: Iterable[Any]) -> frozenset[str]:
    return frozenset(name for size in sizes if isinstance(size, sympy.Basic) for name in traced_values(size))


def show(size: Size) -> str:
    return str(size) if isinstance(size, int) else str(size.xreplace(_short_names(size)))


def _short_names(size: Any) -> dict[sympy.Symbol, sympy.Symbol]:
    return {s: sympy.Symbol(s.name.rpartition(_HINT_MARK)[0], **s.assumptions0) for s in size.free_symbols}


def known_le(low: Size, high: Size) -> bool:
    """Whether low <= high whatever the symbols are."""
    gap = high - low
    return gap >= 0 if type(gap) is int else _never_negative(gap)


@lru_cache(maxsize=1 << 14)
def _never_negative(gap: sympy.Expr) -> bool:
    if remainders := [term for term in sympy.Add.make_args(gap) if _is_remainder(-term)]:
        gap += sum(-term - (-term).args[1] + 1 for term in remainders)  # padding to a multiple leaves these
    # With each positive symbol written as 1 + t, a polynomial whose coefficients are all positive settles it.
    shifted = {s: 1 + sympy.Dummy(integer=True, nonnegative=True) for s in gap.free_symbols if s.is_positive}
    return bool(sympy.expand(gap.xreplace(shifted)).is_nonnegative)


def _is_remainder(size: Any) -> bool:
    return type(size).__name__ in ("Mod", "PythonMod") and size.args[1].is_Integer and size.args[1] > 0


def quotient(size: Size, divisor: Size) -> Size | None:
    """size / divisor if that is a whole number whatever the symbols are, else None."""
    if type(size) is int and type(divisor) is int:
        return size // divisor if divisor and size % divisor == 0 else None
    return _symbolic_quotient(size, divisor)


@lru_cache(maxsize=1 << 14)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    ratio = sympy.sympify(size) / divisor
    if isinstance(divisor, sympy.Add):
        ratio = sympy.cancel(ratio)
    ratio = normal(ratio)
    whole = all(sympy.fraction(term)[1] == 1 for term in sympy.Add.make_args(sympy.sympify(ratio)))
    return ratio if whole else None


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Some (q, rest) with size = q * divisor + rest. For integers this is divmod."""
    if type(size) is int and type(divisor) is int:
        return divmod(size, divisor)
    whole = sum(quotient(normal(term), divisor) or 0 for term in sympy.Add.make_args(sympy.sympify(size)))
    whole = normal(quotient(size, divisor) or whole)
    return whole, normal(size - whole * divisor)


def ceil_div(size: Size, divisor: Size) -> Size:
    exact = quotient(size, divisor)
    if exact is not None:
        return exact
    return -(-size // divisor) if type(size) is type(divisor) is int else floor_div(size + divisor - 1, divisor)


def factor(size: sympy.Expr) -> tuple[int, sympy.Expr]:
    """Splits off the largest integer that is known to divide a symbolic size."""
    content, rest = size.as_content_primitive()
    return (int(content), rest) if content.is_Integer else (1, size)


def power_of_two(at_least: int, low: int = 1, high: int | None = None) -> int:
    """The power of two at or above a number, kept between `low` and `high`."""
    power = 1 << max(at_least - 1, 0).bit_length()
    return max(low, power if high is None else min(power, high))
