"""The index simplifier and its bounds, against Python's integers at every point of small ranges."""

import itertools
import math
import operator
import random

import pytest
import sympy

from fxpasses.codegen.ir.index import (
    Axis,
    Div,
    Index,
    Mod,
    constant,
    coordinates,
    dense_order,
    dense_strides,
    solve,
    unflatten,
    weighted_sum,
)
from fxpasses.codegen.ir.node import Rewriter, walk
from fxpasses.codegen.ir.sizes import evaluate, known_le, normal, quotient

S, T = (sympy.Symbol(name, integer=True, positive=True) for name in ("s0_at_4", "s1_at_3"))
SYMBOL_VALUES = [{S.name: s, T.name: t} for s, t in [(1, 1), (1, 3), (2, 2), (4, 3), (5, 2), (3, 1)]]


def value(node, point, symbols):
    if isinstance(node, Axis):
        return point[node]
    if isinstance(node, Index):
        terms = (evaluate(weight, symbols) * value(atom, point, symbols) for atom, weight in node.terms)
        return evaluate(node.constant, symbols) + sum(terms)
    divide = {Div: operator.floordiv, Mod: operator.mod}[type(node)]
    return divide(value(node.of, point, symbols), evaluate(node.by, symbols))


def points(axes, symbols):
    for values in itertools.product(*(range(evaluate(axis.extent, symbols)) for axis in axes)):
        yield dict(zip(axes, values))


def expression(rng, axes, sizes, depth):
    """A tree of (operator, left, right), whose leaves are axes and sizes."""
    if depth == 0:
        return rng.choice(axes)
    left, size = expression(rng, axes, sizes, depth - 1), rng.choice(sizes)
    right = expression(rng, axes, sizes, rng.randrange(depth))
    add, sub, mul, floordiv, mod = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod
    other = rng.choice(sizes)
    return rng.choice(
        [
            (rng.choice([add, add, sub]), left, right),
            (rng.choice([add, sub]), left, size),
            (mul, left, rng.choice([size, size, -1])),
            (add, (mul, left, size), right),
            (floordiv, left, size),
            (mod, left, size),
            (mod, (floordiv, left, size), other),
            (add, (mod, left, size), (mul, (floordiv, left, size), rng.choice([size, size, other]))),
            (add, (mod, left, size), (mul, (mod, (floordiv, left, size), other), size)),
        ]
    )


def fold(tree, leaf):
    return tree[0](fold(tree[1], leaf), fold(tree[2], leaf)) if isinstance(tree, tuple) else leaf(tree)


def simplified(tree):
    return fold(tree, lambda leaf: leaf.index if isinstance(leaf, Axis) else leaf)


def plain(tree, point, symbols):
    return fold(tree, lambda leaf: point[leaf] if isinstance(leaf, Axis) else evaluate(leaf, symbols))


def check(tree, axes, symbol_values):
    index = simplified(tree)
    nodes = list(walk([index]))
    for symbols in symbol_values:
        for point in points(axes, symbols):
            assert value(index, point, symbols) == plain(tree, point, symbols), (tree, index, point, symbols)
            for node in nodes:
                found = value(node, point, symbols)
                assert node.low is None or evaluate(node.low, symbols) <= found, (node, point, symbols)
                assert node.high is None or found <= evaluate(node.high, symbols), (node, point, symbols)


@pytest.mark.parametrize("seed", range(10))
def test_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        axes = [Axis(name, rng.choice([2, 3, 4, 6, 8, 12])) for name in "ij"]
        check(expression(rng, axes, [1, 2, 3, 4, 5, 6, 8, 12, 24], rng.randint(1, 4)), axes, [{}])


@pytest.mark.parametrize("seed", range(10))
def test_values_and_bounds_with_symbolic_sizes(seed):
    rng, sizes = random.Random(seed), [2, 3, 4, S, S, T, 2 * S, S * T, S + 1]
    for _ in range(30):
        axes = [Axis(name, rng.choice(sizes)) for name in "ij"]
        check(expression(rng, axes, sizes, rng.randint(1, 3)), axes, SYMBOL_VALUES)


@pytest.mark.parametrize("seed", range(4))
def test_substituting_an_axis(seed):
    rng, sizes = random.Random(seed), [2, 3, 4, 6]
    for _ in range(50):
        outer, axes = Axis("n", 12), [Axis("i", rng.choice(sizes)), Axis("j", rng.choice(sizes))]
        tree, inner = expression(rng, [outer], sizes, 3), (operator.mod, expression(rng, axes, sizes, 2), 12)
        index = Rewriter(known={outer: simplified(inner)})(simplified(tree))
        for point in points(axes, {}):
            assert value(index, point, {}) == plain(tree, {outer: plain(inner, point, {})}, {}), (tree, inner)


SHAPES = [(2, 3, 4), (6, 1, 5), (197, 12, 64), (S, 4), (2, S, T), (S + 1, T, 8)]


@pytest.mark.parametrize("sizes", SHAPES, ids=str)
def test_flattening_and_unflattening_leave_no_division(sizes):
    """A division that stays in an address turns a vector load into scalar ones."""
    at, flat = coordinates(sizes), Axis("x", normal(math.prod(sizes))).index
    assert unflatten(weighted_sum(at, dense_strides(sizes)), sizes) == at
    assert weighted_sum(unflatten(flat, sizes), dense_strides(sizes)) is flat


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_solving_a_dense_store(order):
    axes, address = [Axis("i", 2), Axis("j", S), Axis("k", 3)], Axis("x", 6 * S)
    nest = [axes[i] for i in order]
    written = weighted_sum(nest, dense_strides([axis.extent for axis in nest]))
    assert dense_order(written) == nest
    solution = solve(written, address.index)
    for symbols in SYMBOL_VALUES:
        for point in points([address], symbols):
            found = {axis: value(index, point, symbols) for axis, index in solution.items()}
            assert value(written, found, symbols) == point[address]


def test_an_address_with_gaps_or_repeats_is_not_dense():
    i, j = Axis("i", 2).index, Axis("j", 3).index
    for address in (i * 4 + j, i * 2 + j, i * 3 + j + 1, j * 2, j % 2, constant(1)):
        assert dense_order(address) is None


def test_what_is_claimed_of_symbolic_sizes_holds_for_all_their_values():
    sizes = [normal(size) for size in (1, 2, 6, S, T, 2 * S, S - 1, S + T, S * T, S * S, (S + 1) * T, S + 1, 3 * S - 2)]
    for a, b in itertools.product(sizes, repeat=2):
        ratio = quotient(a, b)
        for symbols in SYMBOL_VALUES:
            x, y = evaluate(a, symbols), evaluate(b, symbols)
            assert not known_le(a, b) or x <= y
            assert ratio is None or evaluate(ratio, symbols) * y == x
    assert known_le(S, S * T) and quotient(normal((S + 1) * T), S + 1) == T
