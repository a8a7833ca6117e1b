"""A program as text for people, after any stage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.loops import Loop
from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.program import Access, Program
from fxpasses.codegen.ir.sizes import show
from fxpasses.codegen.ir.steps import Call, Kernel, Product, Siblings, Tiled, View
from fxpasses.codegen.ir.values import TRUE
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves


def program_text(program: Program[Access]) -> str:
    """An axis is written as its name and its extent, as d0:4."""
    steps = (line for step in program.steps for line in _lines(step))
    return "\n".join([f"inputs {_views(program.inputs)}", *steps, f"outputs {_views(program.outputs)}"])


def _views(nest: Any) -> str:
    views = (view for view in leaves(nest) if isinstance(view, View))
    return ", ".join(f"{view.buffer.name}[{', '.join(map(show, view.sizes))}]" for view in views)


def _lines(step: Access) -> Iterator[str]:
    match step:
        case Product():
            yield f"{_views(step.out)} = product({_views(step.views)})"
        case Attention():
            results = ", ".join(result.buffer.name for result in step.results)
            yield f"{results} = {step.op} for {', '.join(map(str, (*step.batch, step.rows)))}"
            for each in step.sums:
                weight = f"softmax({each.weight})" if step.softmax else each.weight
                condition = "" if step.shown is TRUE else f" if {step.shown}"
                yield f"  dot({weight}, {each.operand} for {step.columns}{condition})"
        case Call():
            results = _views(step.results)
            yield f"{results and results + ' = '}{op_name(step.target)}({_views((step.args, step.kwargs))})"
        case Siblings():
            yield "launch"
            yield from (f"  {line}" for member in step.members for line in _lines(member))
        case Tiled():
            blocks = ", ".join(f"{dim.axis} by {dim.block}" for dim in step.dims)
            yield f"for {blocks or 'once'}" + (f", with the template {step.tiling.template}" if step.tiling else "")
            yield from _stores(step.kernel)
        case Kernel():
            yield f"for {', '.join(map(str, step.axes)) or 'once'}"
            yield from _stores(step)


def _stores(kernel: Kernel) -> Iterator[str]:
    for loop in sorted(find(Loop, kernel.nodes), key=lambda loop: loop.depth):
        yield f"  fold {loop.axis} from {loop.first} to {loop.stop} by {loop.stride}"
        for name, start, update in zip(loop.carried, loop.starts, loop.updates, strict=True):
            yield f"    {name} = {start}, then {update}"
    for store in kernel.stores:
        condition = "" if store.mask is TRUE else f" if {store.mask}"
        yield f"  {store.buffer.name}[{store.index}] {'+=' if store.accumulate else '='} {store.value}{condition}"
