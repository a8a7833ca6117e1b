"""Which sizes a library call must be given as they are, and which it may be given rounded up."""

from __future__ import annotations

from typing import Any

import sympy

from fxpasses.codegen.ir.buffers import span
from fxpasses.codegen.ir.sizes import normal, symbols_under
from fxpasses.codegen.ir.steps import Call, View
from fxpasses.compat.operators import OpOverload
from fxpasses.ops.facts import OpCall
from fxpasses.ops.nests import leaves


def exact_symbols(call: Call) -> frozenset[str]:
    """Any other symbol only counts rows that the op keeps apart, and that lie at the ends of their buffers."""
    items = list(leaves((call.args, call.kwargs, call.results)))
    views = [item for item in items if isinstance(item, View)]
    pads = bool(views) and _has_rows_apart(call, views)
    for view in views:
        strides = [stride for size, stride in zip(view.sizes, view.strides, strict=True) if size != 1]
        items += [view.offset, *strides, *view.sizes[pads and _can_grow(view) :]]
    return symbols_under(items)


def _has_rows_apart(call: Call, views: list[View]) -> bool:
    """All must count their rows by one formula. Two that only a guard makes equal would be rounded up differently."""
    if not isinstance(call.target, OpOverload) or call.random:
        return False
    operands = OpCall(call.target, call.args, call.kwargs).row_operands(len(views[0].sizes))
    matrices = (view for view in operands or () if isinstance(view, View) and len(view.sizes) > 1)
    counts = {view.sizes[0] for view in matrices if view.sizes[0] != 1}
    counts |= {view.sizes[0] for view in views if view.sizes and type(view.sizes[0]) is not int}
    return operands is not None and len(counts) == 1


def _can_grow(view: View) -> bool:
    """Whether larger symbols give the view more rows, and its buffer just the room for them."""
    if not view.sizes or type(view.sizes[0]) is int:
        return False
    spare = normal(view.buffer.nbytes - span(view.sizes, view.strides) * view.dtype.itemsize)
    return type(spare) is int and all(map(_never_falls, sympy.Add.make_args(view.sizes[0])))


def _never_falls(term: Any) -> bool:
    return bool(term.is_number or (term.is_positive and term.is_polynomial()))
