"""The sizes of an exported program's arguments, and what the export assumed of them, as formulas."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxpasses.compat.exported import guards_of
from fxpasses.compat.pytrees import keystr, tree_leaves_with_path
from fxpasses.compat.symbolic_sizes import ends_of, expression_of, python_source, size_hint
from fxpasses.errors import FormatError, InputError
from fxpasses.executable.definition import TensorType
from fxpasses.executable.formulas import Formula, Number
from fxpasses.executable.interface import Dimension
from fxpasses.executable.layouts import Layout, elements_are_apart


def varies(number: Any) -> TypeGuard[torch.SymInt]:
    return isinstance(number, torch.SymInt) and not expression_of(number).is_number


def number_of(expression: Any) -> Number:
    """Takes an int, a SymInt or a sympy expression."""
    expression = expression_of(expression) if isinstance(expression, torch.SymInt) else expression
    is_fixed = isinstance(expression, int) or expression.is_Integer
    return int(expression) if is_fixed else Formula(python_source(expression))


def operand_type(fake: Any) -> TensorType | Number:
    """Strides that vary, or in which elements overlap, give way to dense ones with the dimensions in the same order."""
    if not isinstance(fake, Tensor):
        return number_of(fake)
    sizes, strides = (list(map(size_hint, numbers)) for numbers in (fake.shape, fake.stride()))
    if any(map(varies, (*fake.shape, *fake.stride()))) or not elements_are_apart(sizes, strides):
        order, step = list(range(fake.dim())), 1
        placed = [dim for dim in order if sizes[dim] > 1 and strides[dim]]  # the others' strides say nothing
        for position, dim in zip(placed, sorted(placed, key=lambda dim: -strides[dim])):
            order[position] = dim
        for dim in reversed(order):
            strides[dim], step = step, step * (expression_of(n) if varies(n := fake.shape[dim]) else max(int(n), 1))
    return TensorType(
        fake.device, Layout(fake.dtype, tuple(map(number_of, fake.shape)), tuple(map(number_of, strides)))
    )


def dimensions_of(fakes: Sequence[Any], ranges: Mapping[Any, Any], from_two: bool) -> tuple[Dimension, ...]:
    """An export bounds a size by 2 where the user set no bound, and yet allows less. So do we, unless `from_two`."""
    places = [
        (i, dim, number)
        for i, fake in enumerate(fakes)
        for dim, number in (enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)])
        if varies(number)
    ]
    found: dict[Any, Dimension] = {}
    for i, dim, number in sorted(places, key=lambda place: not expression_of(place[2]).is_Symbol):
        expression = expression_of(number)
        if not (unknown := expression.free_symbols - found.keys()):
            continue
        symbol = min(unknown, key=str)
        scale, shift = expression.coeff(symbol), expression.coeff(symbol, 0)
        if not (scale.is_Integer and shift.is_Integer and scale > 0):
            raise InputError(
                f"No argument has {symbol} as a size, and {expression} does not give it. Name it with a Dim."
            )
        bounds = ranges.get(symbol)
        low, high = ends_of(bounds) if bounds else (0, None)
        low = 0 if low == 2 and not from_two else low
        example = (size_hint(number) - int(shift)) // int(scale)
        found[symbol] = Dimension(symbol.name, i, dim, low, high, example, int(scale), int(shift))
    return tuple(found.values())


def conditions_of(program: ExportedProgram, fakes: Sequence[Any], names: Sequence[str]) -> tuple[Formula, ...]:
    """The program's guards, which name each size by the way to it from the arguments. `fakes` are of all the leaves."""
    args, kwargs = program.call_spec.in_spec.unflatten(range(len(fakes)))
    sources = {f"L['flat_args'][{i}]": fake for i, fake in enumerate(fakes)}
    for name, argument in zip(names, (*args, *kwargs.values()), strict=True):
        spread = re.fullmatch(r"(\w+)_(\d+)", name)  # one of *args
        for start in (f"L[{name!r}]", *([f"L[{spread[1]!r}][{spread[2]}]"] if spread else [])):
            for path, i in tree_leaves_with_path(argument):
                sources.setdefault(start + keystr(path), fakes[i])

    class Renamer(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            text = ast.unparse(node) if isinstance(node, ast.Subscript | ast.Attribute) else ""
            if not (parts := re.fullmatch(r"(L\[.*?)(?:\.size\(\)\[(\d+)\])?", text)):
                return self.generic_visit(node)
            among_keywords = re.sub(r"^L\['\w+'\]", "L", parts[1])  # one of **kwargs
            fake = sources[parts[1] if parts[1] in sources else among_keywords]
            return ast.parse(str(number_of(fake.shape[int(parts[2])] if parts[2] else fake)), mode="eval").body

    conditions = []
    for guard in guards_of(program):
        if any(part in guard for part in (".stride()", ".storage_offset()", "._base")):
            continue  # every argument is brought into the layout that was traced
        try:
            conditions.append(Formula(ast.unparse(Renamer().visit(ast.parse(guard, mode="eval")))))
        except (KeyError, SyntaxError, FormatError) as error:
            raise InputError(
                f"The program holds only if {guard}, which fxpasses cannot check. Export it with named Dims."
            ) from error
    return tuple(it for it in dict.fromkeys(conditions) if it.symbols)
