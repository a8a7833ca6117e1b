"""Index arithmetic: a constant plus a sum of coefficient x atom, simplified with the help of bounds.

Division and remainder round down, as in Python. These are addresses, which never wrap; a user's integers are Values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fxpasses.codegen.ir.node import Node
from fxpasses.codegen.ir.sizes import Size, divide, hint, known_le, normal, product, quotient, show


class Atom(Node):
    """A term of an index that is not itself a sum. It lies in [low, high]; a `high` of None is unknown."""

    @property
    def low(self) -> Size | None:
        return 0

    @property
    def high(self) -> Size | None:
        raise NotImplementedError

    @cached_property
    def order(self) -> tuple[str, int]:
        """Sorts terms the same way in every process, so that equal kernels have equal text."""
        return repr(self), 0

    @property
    def index(self) -> Index:
        return Index(0, ((self, 1),))


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Atom):
    """A loop variable, from 0 to extent - 1."""

    name: str
    extent: Size

    @property
    def high(self) -> Size:
        return normal(self.extent - 1)

    def free_axes(self) -> frozenset[Axis]:
        return frozenset((self,))

    def __repr__(self) -> str:
        return f"{self.name}:{show(self.extent)}"


@dataclass(frozen=True, eq=False, repr=False)
class _Division(Atom):
    of: Index
    by: Size

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.of,)


class Div(_Division):
    def rebuild(self, *children: Any) -> Index:
        return children[0] // self.by

    @property
    def low(self) -> Size | None:
        if type(self.of.low) is int and type(self.by) is int:
            return self.of.low // self.by
        return 0 if self.of.never_negative else None

    @property
    def high(self) -> Size | None:
        if self.of.high is None:
            return None
        if type(self.of.high) is int and type(self.by) is int:
            return self.of.high // self.by
        count = quotient(normal(self.of.high + 1), self.by)
        if count is not None:
            return normal(count - 1)
        return self.of.high if self.of.never_negative else None

    def __repr__(self) -> str:
        return f"({self.of}) // ({show(self.by)})"


class Mod(_Division):
    def rebuild(self, *children: Any) -> Index:
        return children[0] % self.by

    @property
    def high(self) -> Size:
        return normal(self.by - 1)

    def __repr__(self) -> str:
        return f"({self.of}) % ({show(self.by)})"


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    constant: Size
    terms: tuple[tuple[Atom, Size], ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple([atom for atom, _ in self.terms])

    def rebuild(self, *children: Any) -> Index:
        return weighted_sum(children, [coefficient for _, coefficient in self.terms], self.constant)

    @cached_property
    def low(self) -> Size | None:
        return self._extreme(upper=False)

    @cached_property
    def high(self) -> Size | None:
        return self._extreme(upper=True)

    def _extreme(self, upper: bool) -> Size | None:
        total = self.constant
        for atom, coefficient in self.terms:
            # A symbolic coefficient is a stride or a negated one, so its sign never changes.
            end = atom.high if (hint(coefficient) >= 0) == upper else atom.low
            if end is None:
                return None
            total += coefficient * end
        return normal(total)

    @property
    def never_negative(self) -> bool:
        return self.low is not None and known_le(0, self.low)

    def always_below(self, bound: Size) -> bool:
        return self.high is not None and known_le(self.high + 1, bound)

    def within(self, bound: Size) -> bool:
        return self.never_negative and self.always_below(bound)

    def stride(self, axis: Axis) -> Size:
        return dict(self.terms).get(axis, 0)

    def coarsened(self, bound: Size) -> tuple[Index, Size]:
        """An index and a bound that compare as these do, without the terms that are too fine to matter."""
        for step, coarse, _ in _factorings(self, bound) if bound != 0 else ():
            return coarse - coarse.constant, normal(_exactly(bound, step) - coarse.constant)
        return self, bound

    def __add__(self, other: Index | Size) -> Index:
        if isinstance(other, Index):
            return weighted_sum((self, other), (1, 1))
        return Index(normal(self.constant + other), self.terms)

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, scale: Size) -> Index:
        return weighted_sum((self,), (scale,))

    def __floordiv__(self, by: Size) -> Index:
        whole, rest = _divide(self, by)
        if rest.within(by):
            return whole
        for step, coarse, _ in _factorings(rest, by):
            return whole + coarse // _exactly(by, step)
        atom = _lone_atom(rest)
        if isinstance(atom, Div):
            return whole + atom.of // normal(atom.by * by)
        if isinstance(atom, Mod) and (count := quotient(atom.by, by)) is not None:
            return whole + atom.of // by % count
        return whole + Div(rest, by).index

    def __mod__(self, by: Size) -> Index:
        _, rest = _divide(self, by)
        if rest.within(by):
            return rest
        for atom, coefficient in rest.terms:
            if isinstance(atom, Mod) and quotient(normal(atom.by * coefficient), by) is not None:
                others = Index(rest.constant, tuple(term for term in rest.terms if term[0] is not atom))
                return (others + atom.of * coefficient) % by
        for step, coarse, fine in _factorings(rest, by):
            return coarse % _exactly(by, step) * step + fine
        return Mod(rest, by).index

    def __repr__(self) -> str:
        terms = [f"{atom}" if c == 1 else f"({show(c)}) * {atom}" for atom, c in self.terms]
        return " + ".join(terms + [show(self.constant)] * (self.constant != 0 or not terms))


def constant(value: Size) -> Index:
    return Index(normal(value), ())


def weighted_sum(indices: Iterable[Index | Atom], weights: Iterable[Size], offset: Size = 0) -> Index:
    terms: dict[Atom, Size] = {}
    for index, weight in zip(indices, weights, strict=True):
        if isinstance(index, Atom):
            index = index.index
        offset += index.constant * weight
        for atom, coefficient in index.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * weight
    terms = {atom: c for atom, raw in terms.items() if (c := normal(raw)) != 0}
    if len(terms) == 1:
        return Index(normal(offset), tuple(terms.items()))
    return _rejoin(terms, offset) or Index(normal(offset), tuple(sorted(terms.items(), key=lambda t: t[0].order)))


def _rejoin(terms: dict[Atom, Size], offset: Size) -> Index | None:
    """Turns x % d + d * (x // d) back into x, which is what keeps a reshaped access contiguous."""
    for low, coefficient in terms.items():
        if not isinstance(low, Mod):
            continue
        above = low.of // low.by
        for high, high_coefficient in terms.items():
            if high_coefficient != normal(coefficient * low.by):
                continue
            if high.index is above:
                joined = low.of
            elif isinstance(high, Mod) and high.of is above:
                joined = low.of % normal(low.by * high.by)
            else:
                continue
            rest = {atom: c for atom, c in terms.items() if atom is not low and atom is not high}
            return weighted_sum([joined, *rest], [coefficient, *rest.values()], offset)
    return None


def _divide(index: Index, by: Size) -> tuple[Index, Index]:
    """(whole, rest) with index = whole * by + rest, and the least value of rest in [0, by) if it is known."""
    quotients = [(atom, c, quotient(c, by)) for atom, c in index.terms]
    rest = Index(index.constant, tuple((atom, c) for atom, c, q in quotients if q is None))
    carried, _ = divide(index.constant if rest.low is None else rest.low, by)
    whole = Index(carried, tuple((atom, q) for atom, _, q in quotients if q is not None))
    return whole, rest - carried * by


def _factorings(index: Index, by: Size) -> Iterator[tuple[Size, Index, Index]]:
    """Ways to write the index as step * coarse + fine, where step divides `by` and 0 <= fine < step."""
    steps = [math.gcd(c, by) if type(c) is int and type(by) is int else c for _, c in index.terms]
    for step in sorted(steps, key=hint, reverse=True):
        if step != 1 and hint(step) > 0 and quotient(by, step) is not None:
            coarse, fine = _divide(index, step)
            if fine.within(step):
                yield step, coarse, fine


def _lone_atom(index: Index) -> Atom | None:
    return index.terms[0][0] if index.constant == 0 and len(index.terms) == 1 and index.terms[0][1] == 1 else None


def _exactly(size: Size, divisor: Size) -> Size:
    result = quotient(size, divisor)
    assert result is not None
    return result


def index_of(axis: Axis) -> Index:
    """The axis as an index, or 0 if it has only that value."""
    return constant(0) if axis.extent == 1 else axis.index


def coordinates(sizes: Sequence[Size]) -> list[Index]:
    """One fresh axis a dimension, and 0 for a dimension of size 1."""
    return [index_of(Axis(f"d{i}", size)) for i, size in enumerate(sizes)]


def dense_strides(sizes: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(sizes[i + 1 :]) for i in range(len(sizes)))


def unflatten(flat: Index, sizes: Sequence[Size]) -> list[Index]:
    """The row-major coordinates of a position that is known to be in range."""
    strides = dense_strides(sizes)
    return [flat // strides[i] % size if i else flat // strides[i] for i, size in enumerate(sizes)]


def flat_index(digits: Sequence[Axis]) -> Index:
    """The row-major position that the axes stand for."""
    return weighted_sum(digits, dense_strides([digit.extent for digit in digits]))


def digits_of(flat: Axis, digits: Sequence[Axis]) -> dict[Axis, Index]:
    """The axes as digits of one that runs over them all."""
    return dict(zip(digits, unflatten(flat.index, [digit.extent for digit in digits]), strict=True))


def dense_order(address: Index) -> list[Axis] | None:
    """The axes from outermost to innermost, if the address visits each of 0, 1, ... exactly once."""
    remaining, order = dict(address.terms), []
    stride: Size = 1
    while remaining:
        axis = next((atom for atom, c in remaining.items() if c == stride), None)
        if not isinstance(axis, Axis):
            return None
        del remaining[axis]
        order.append(axis)
        stride = normal(stride * axis.extent)
    return order[::-1] if address.constant == 0 else None


def finer_axes(axes: Sequence[Axis], nodes: Iterable[Node]) -> tuple[Axis, Axis, Axis] | None:
    """One of the axes, with an outer and an inner one in whose terms a division among the nodes comes out even."""
    for node in nodes:
        if not isinstance(node, Div | Mod):
            continue
        for axis, coefficient in node.of.terms:
            if not isinstance(axis, Axis) or axis not in axes or hint(coefficient) <= 0:
                continue
            step = quotient(node.by, coefficient)
            count = None if step is None or step == 1 else quotient(axis.extent, step)
            if count is not None and count != 1:
                return axis, Axis(axis.name + "o", count), Axis(axis.name + "i", step)
    return None


def with_split(axes: Sequence[Axis], old: Axis, *parts: Axis) -> list[Axis]:
    return [new for axis in axes for new in (parts if axis is old else (axis,))]


def solve(written: Index, address: Index) -> dict[Axis, Index]:
    """The values of a dense store's axes at which it writes `address`."""
    order = dense_order(written)
    assert order is not None
    return dict(zip(order, unflatten(address, [axis.extent for axis in order]), strict=True))
