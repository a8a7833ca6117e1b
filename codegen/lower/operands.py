"""Gives a product the formula of an operand that would otherwise be expanded, converted or gathered in memory first.

No format is known here. An index that is divided has digits, and a digit that no address needs counts within a word.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fxpasses.codegen.ir.bits import MOST_IN_A_WORD
from fxpasses.codegen.ir.buffers import WIDEST_ACCESS, Buffer
from fxpasses.codegen.ir.index import Axis, constant, digits_of, finer_axes, flat_index, index_of, with_split
from fxpasses.codegen.ir.masks import simplified
from fxpasses.codegen.ir.node import Node, Rewriter, find, walk
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.ir.sizes import hint, product, quotient
from fxpasses.codegen.ir.steps import Kernel, Operand, Product
from fxpasses.codegen.ir.values import Apply, Below, Load, Substitution, Value, below, where
from fxpasses.codegen.lower.stored import Definitions

_MOST_KERNELS, _MOST_NODES, _MOST_DEPTH = 48, 400, 64
_MOST_PARTS = 8  # each costs a whole tile's instructions in every turn, even where it is masked off


def find_operands(program: Program[LoweredStep]) -> Program[LoweredStep]:
    definitions = Definitions(program.steps)

    def with_formula(now: int, step: LoweredStep) -> LoweredStep:
        if not isinstance(step, Product) or not step.a.dtype.is_floating_point:
            return step
        larger_first = "ab" if hint(step.a.numel) > hint(step.b.numel) else "ba"
        found = (_operand(definitions, now, step, name, name == larger_first[0]) for name in larger_first)
        return replace(step, formula=next(filter(None, found), None))

    return program.with_steps(itertools.starmap(with_formula, enumerate(program.steps)))


def _operand(definitions: Definitions, now: int, step: Product, name: str, is_larger: bool) -> Operand | None:
    view = step.a if name == "a" else step.b
    sizes = view.sizes if name == "a" else (view.sizes[0], view.sizes[2], view.sizes[1])
    axes = b, s, k = Axis("batch", sizes[0]), Axis("side", sizes[1]), Axis("k", sizes[2])
    at = [index_of(axis) for axis in ((b, s, k) if name == "a" else (b, k, s))]
    stored = view.load(at)
    taken: dict[Kernel, None] = {}

    def is_wanted(kernel: Kernel) -> bool:
        taken[kernel] = None
        return kernel.row is None and len(taken) <= _MOST_KERNELS and kernel.stores[0].value.depth <= _MOST_DEPTH

    if (kernel := definitions.kernel(stored, now)) is None or kernel.row or not {s, k} <= stored.axes:
        return None
    if not _could_pay(definitions, kernel, now):
        return None
    value = definitions.inlined(stored, now, is_wanted)
    if _is_too_large(value):
        return None
    value, digits = _in_digits(Rewriter(simplified)(value), axes)
    value = _Unpacking([*digits[s], *digits[k]])(value)
    loads = find(Load, [value])

    def size(load: Load) -> int:
        return min(hint(product(axis.extent for axis in load.axes)), hint(load.buffer.numel)) * load.dtype.itemsize

    whole = [load for load in loads if all(not load.axes.isdisjoint(digits[axis]) for axis in (s, k))]
    read = Counter[Buffer]()  # the parts of a concatenation are each small, but together as large as it is
    for load in whole:
        read[load.buffer] = min(read[load.buffer] + size(load), hint(load.buffer.nbytes))
    if not 0 < len(read) <= _MOST_PARTS or _is_too_large(value):
        return None
    main, nbytes = max(whole, key=size), hint(product(axis.extent for axis in stored.axes)) * view.dtype.itemsize
    unit = next((atom for atom, stride in main.index.terms if stride == 1), None)
    is_narrow = read.total() < nbytes and sum(map(size, loads)) < 2 * nbytes
    is_only_for_products = view.buffer.role == "scratch" and all(
        isinstance(definitions.steps[i], Product) for i in definitions.readers[view.buffer]
    )
    is_given = unit is not None and all(load.buffer.role == "input" for load in whole)
    if not (is_narrow or (is_larger and is_given and is_only_for_products)):
        return None

    packed = [d for d in digits[k] if d not in main.axes and type(d.extent) is int and d.extent <= MOST_IN_A_WORD]
    words = [digit for digit in digits[k] if digit not in packed]
    in_memory = sorted(words, key=lambda digit: -hint(main.index.stride(digit)) if digit in main.axes else -math.inf)
    is_shuffled = unit in words[:-1]
    steps = [*(in_memory if is_shuffled else words), *packed]
    is_along_k = unit in steps and steps.index(unit) == len(steps) - len(packed) - 1
    in_a_row = WIDEST_ACCESS // main.dtype.itemsize
    if isinstance(unit, Axis) and is_along_k and steps != digits[k] and (count := quotient(unit.extent, in_a_row)):
        # A word's numbers lie far apart. Taking one from each of 16 bytes in turn keeps the other operand's loads wide.
        outer, inner = Axis(unit.name + "o", count), Axis(unit.name + "i", in_a_row)
        value = Substitution({unit: outer.index * in_a_row + inner.index})(value)
        digits[k] = with_split(digits[k], unit, outer, inner)
        steps = [*steps[: steps.index(unit)], outer, *packed, inner]
    places = {digit: index for axis in (b, s) for digit, index in digits_of(axis, digits[axis]).items()}
    back = Substitution(places | digits_of(k, steps))
    order = back(flat_index(digits[k]))
    bits = 8 * sum(size(load) for load in whole if 8 * size(load) > size(main)) * view.dtype.itemsize / nbytes
    is_in_words = main.dtype.itemsize >= 4 and bool(packed) and unit in digits[s]
    run = in_a_row * math.prod(digit.extent for digit in packed) if is_along_k or is_in_words else 0
    ops = tuple(op for kernel in reversed(taken) if kernel.row is None for op in kernel.ops)
    return Operand(name, axes, back(value), order, bits, run, not is_along_k, is_shuffled, ops)


def _could_pay(definitions: Definitions, kernel: Kernel, now: int) -> bool:
    """A quick refusal of the usual operand: activations, computed from others of their size by a product or a norm."""
    nbytes = hint(kernel.stores[0].buffer.nbytes)
    for buffer in kernel.reads:
        source = definitions.writer(buffer, now)
        is_formula = isinstance(source, Kernel) and source.row is None
        if definitions.writers[buffer] and buffer.role != "input" and not is_formula and hint(buffer.nbytes) >= nbytes:
            return False
    return True


def _is_too_large(value: Value) -> bool:
    return value.depth > _MOST_DEPTH or next(itertools.islice(walk([value]), _MOST_NODES, None), None) is not None


def _in_digits(value: Value, axes: Sequence[Axis]) -> tuple[Value, dict[Axis, list[Axis]]]:
    """Splits the axes wherever an index divides them, or a concatenation of equal parts does."""
    digits = {axis: [axis] for axis in axes}
    while True:
        every, nodes = [digit for some in digits.values() for digit in some], list(walk([value]))
        found = finer_axes(every, nodes) or next(filter(None, (_at_seams(digit, nodes) for digit in every)), None)
        if found is None:
            return value, digits
        old, outer, inner = found
        value = Rewriter(simplified)(Substitution({old: outer.index * inner.extent + inner.index})(value))
        digits = {axis: with_split(some, *found) for axis, some in digits.items()}


def _at_seams(axis: Axis, nodes: Sequence[Node]) -> tuple[Axis, Axis, Axis] | None:
    seams = [axis.extent, *(node.bound for node in nodes if isinstance(node, Below) and node.index is axis.index)]
    step = math.gcd(*seams) if all(type(seam) is int for seam in seams) else 1
    if step == 1 or not 1 < axis.extent // step <= MOST_IN_A_WORD:
        return None
    return axis, Axis(axis.name + "o", axis.extent // step), Axis(axis.name + "i", step)


class _Unpacking(Rewriter):
    """Takes a selection by one digit case by case, so that the cases' masked loads of one word become one load."""

    def __init__(self, digits: Sequence[Axis]) -> None:
        super().__init__()
        self.digits = [d for d in digits if type(d.extent) is int and d.extent <= MOST_IN_A_WORD]

    def visit(self, node: Node) -> Node:
        tests = find(Below, node.args[:1]) if isinstance(node, Apply) and node.op == "where" else []
        for digit in (digit for digit in self.digits if any(test.axes == {digit} for test in tests)):
            cases = [Rewriter(simplified)(Substitution({digit: constant(i)})(node)) for i in range(digit.extent)]
            if len(find(Load, cases)) < sum(len(find(Load, [case])) for case in cases):
                return _selected(digit, list(map(self, cases)), 0)
        return super().visit(node)


def _selected(digit: Axis, cases: Sequence[Value], first: int) -> Value:
    if len(cases) == 1:
        return cases[0]
    half = len(cases) // 2
    lower, upper = _selected(digit, cases[:half], first), _selected(digit, cases[half:], first + half)
    return where(below(digit.index, first + half), lower, upper)
