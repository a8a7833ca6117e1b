"""The algebra of masks: what a value that is made from positions alone holds, whatever the symbolic sizes are.

Arithmetic on positions becomes an Index, and a comparison of them a Below, whose bounds may settle it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, Div, Index, Mod, constant, dense_order, solve
from fxpasses.codegen.ir.node import Node, Rewriter, find, walk
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.ir.sizes import Size, hint, known_le
from fxpasses.codegen.ir.steps import Kernel, Store, View
from fxpasses.codegen.ir.values import (
    FALSE,
    TRUE,
    Apply,
    Below,
    Const,
    Fold,
    Load,
    Position,
    Scalar,
    Scan,
    Substitution,
    Value,
    below,
    const,
    position,
    where,
)

_LARGEST = 1 << 30  # an int64 made of larger numbers could wrap, which an Index does not
_MAX_TESTS = 4
_IN_TORCH = {"max": "maximum", "min": "minimum", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_IN_TORCH |= {name: name for name in "add sub mul div abs lt le eq ne log exp expm1 tanh sqrt".split()}


def element(program: Program[LoweredStep], view: View, at: list[Index], largest: Mapping[Size, int]) -> Value:
    """One element of a program's tensor, simplified, with what the program stored in the place of its loads.

    `largest` has the upper bound of each symbol that has one.
    """
    stores: dict[Buffer, Store] = {}

    def simplify(node: Node) -> Node:
        if isinstance(node, Load) and (store := stores.get(node.buffer)) and store.value.dtype == node.dtype:
            stored = rewrite(Substitution(solve(store.index, node.index))(store.value))
            return where(node.mask, stored, const(0, node.dtype))
        if isinstance(node, Index):  # a slice of a constant size, up to a symbol, leaves these behind
            return node.rebuild(*(_without_division(atom, largest) for atom in node.children))
        return node.args[0] if isinstance(node, Apply) and node.op == "after" else simplified(node)

    rewrite = Rewriter(simplify)
    writes = Counter(buffer for step in program.steps for buffer in step.writes)
    for step in program.steps:
        for store in step.stores if isinstance(step, Kernel) else ():
            defines_it = writes[store.buffer] == 1 and store.buffer.role != "input" and store.mask is TRUE
            if defines_it and not store.accumulate and dense_order(store.index) is not None:
                simple = store.map(rewrite)
                if not any(isinstance(node, Fold | Scan) for node in walk([simple.value])):
                    stores[store.buffer] = simple
    return rewrite(view.load(at))


def outcomes(value: Value, known: Mapping[Value, Value]) -> list[Const] | None:
    """The numbers that a value may be, given the results of some tests, or None if it depends on more than tests."""
    tests = [test for test in find(Below, [value]) if test not in known]
    if len(tests) > _MAX_TESTS:
        return None
    cases = (dict(zip(tests, results, strict=True)) for results in itertools.product((TRUE, FALSE), repeat=len(tests)))
    found = [Rewriter(simplified, {**known, **case})(value) for case in cases]
    return found if all(isinstance(each, Const) for each in found) else None


def assuming_at_most(low: Index, high: Index, holds: bool) -> dict[Value, Value]:
    """The results of the two ways to test low <= high."""
    tests = {below(low - high, 1): holds, below(high - low, 0): not holds}
    return {test: TRUE if result else FALSE for test, result in tests.items() if isinstance(test, Below)}


def simplified(node: Any) -> Any:
    """A node whose children are simple already, with arithmetic on positions as an Index."""
    if isinstance(node, Scan) and node.op == "sum" and node.body is const(0, node.dtype):
        return node.body
    if not isinstance(node, Apply):
        return node
    if node.op == "where":
        return node.args[2] if _continues(*node.args) else node
    if all(isinstance(arg, Const) for arg in node.args):
        return _folded(node)
    indices = [index for arg in node.args if (index := _as_index(arg)) is not None]
    return _of_indices(node, *indices) if len(indices) == len(node.args) == 2 else node


def _without_division(atom: Any, largest: Mapping[Size, int]) -> Any:
    if not isinstance(atom, Div | Mod) or not atom.of.never_negative or not isinstance(atom.of.high, sympy.Expr):
        return atom
    lowered = {symbol: most - sympy.Dummy(integer=True, nonnegative=True) for symbol, most in largest.items()}
    if not known_le(atom.of.high.xreplace(lowered) + 1, atom.by):
        return atom
    return constant(0) if isinstance(atom, Div) else atom.of


def _continues(test: Value, first: Value, rest: Value) -> bool:
    """Whether only the first element is set apart, and is what the rest would give there, as in `diff(prepend=...)`."""
    if not (isinstance(test, Below) and test.bound == 1 and len(test.axes) == 1):
        return False
    axis: Axis = next(iter(test.axes))
    at_zero = Substitution({axis: constant(0)})
    return test.index is axis.index and at_zero(first) is at_zero(rest)


def _folded(node: Apply) -> Value:
    """torch computes it, so that it rounds as in eager."""
    if node.op != "cast" and node.op not in _IN_TORCH:
        return node
    operands = [torch.tensor(arg.value, dtype=arg.dtype, device="cpu") for arg in node.args if isinstance(arg, Const)]
    result = operands[0].to(node.dtype) if node.op == "cast" else getattr(torch, _IN_TORCH[node.op])(*operands)
    return const(result.item(), node.dtype) if result.dtype == node.dtype else node


def _as_index(value: Value) -> Index | None:
    index = value.index if isinstance(value, Position) else None
    if isinstance(value, Const) and value.dtype == torch.int64:
        index = constant(value.bits)
    elif isinstance(value, Scalar) and value.dtype == torch.int64 and isinstance(value.expression, sympy.Expr):
        index = constant(value.expression)
    numbers = [] if index is None else [index.constant, *(coefficient for _, coefficient in index.terms)]
    return index if all(abs(hint(number)) < _LARGEST for number in numbers) else None


def _of_indices(node: Apply, left: Index, right: Index) -> Value:
    match node.op:
        case "add" | "sub":
            return position(left + right if node.op == "add" else left - right)
        case "mul" if not right.terms and right.constant in (1, -1):
            return position(left * right.constant)
        case "mul" if not left.terms and left.constant in (1, -1):
            return position(right * left.constant)
        case "quot" | "rem" if left.never_negative and not right.terms and known_le(1, right.constant):
            return position(left // right.constant if node.op == "quot" else left % right.constant)
        case "lt" | "le":
            return below(left - right, int(node.op == "le"))
        case "eq" | "ne":
            equal = below(left - right, 1) & below(right - left, 1)
            return equal if node.op == "eq" else ~equal
    return node
