"""The programs that tuning times: one choice with what surrounds it, on buffers of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.freezing import freeze
from fxpasses.codegen.ir.index import Axis, Index
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.ir.steps import Kernel, Origin, Product, Store, loop_nest, whole_view
from fxpasses.codegen.ir.values import FALSE, TRUE, Indirect, Load


def with_its_readers(product: Product, neighbours: Sequence[Kernel]) -> Program[LoweredStep]:
    """With a kernel that stores its formula, if it has one, for the library to read."""
    safe = [k for k in neighbours if not k.reads & k.writes and not any(isinstance(n, Indirect) for n in k.nodes)]
    results = [store.buffer for kernel in safe for store in kernel.stores] or [product.out.buffer]
    if (formula := product.formula) is None:
        return _on_its_own([product, *safe], results)
    formula = replace(formula, value=Rewriter(_unchecked)(formula.value))
    view, (batch, side, _) = getattr(product, formula.name), formula.axes
    view = replace(view, buffer=Buffer(view.buffer.name, "scratch", view.dtype, view.buffer.numel, rewritten=True))
    at = [batch.index, side.index, formula.order]
    store = Store(view.buffer, view.address(at if formula.name == "a" else [at[0], at[2], at[1]]), formula.value)
    expansion = loop_nest(store, [axis for axis in formula.axes if axis in store.index.axes], product.ops)
    return _on_its_own([expansion, replace(product, formula=formula, **{formula.name: view}), *safe], results)


def _unchecked(node: Node) -> Node:
    match node:
        case Indirect(value, bound) | Index(0, ((Indirect(value, bound), 1),)):
            return Indirect(value, bound, FALSE).index
    return node


def with_every_block(step: Attention, before: Sequence[LoweredStep]) -> Program[LoweredStep]:
    """Attention comes last but for a copy of each result, after the steps that only the library needs.

    The inputs will be random, so it follows no block mask and checks no index.
    """
    unchecked = Rewriter(_unchecked)
    step = replace(step, listings=(), scatters=()).map(unchecked)
    needed = set(step.library.reads - step.reads if step.library else ())
    steps: list[LoweredStep] = [step]
    for earlier in reversed(before):
        if isinstance(earlier, Kernel | Product) and earlier.writes <= needed and not earlier.reads & earlier.writes:
            needed |= earlier.reads - step.reads
            steps.insert(0, earlier.map(unchecked) if isinstance(earlier, Kernel) else earlier)
    copies = [_copy(each.out.buffer, step.ops) for each in step.sums]
    return _on_its_own([*steps, *copies], [buffer for copy in copies for buffer in copy.writes])


def _copy(buffer: Buffer, ops: tuple[Origin, ...]) -> Kernel:
    x, copy = Axis("x", buffer.numel), Buffer(buffer.name, "output", buffer.dtype, buffer.numel)
    return Kernel((x,), (Store(copy, x.index, Load(buffer, buffer.dtype, x.index, TRUE)),), ops)


def _on_its_own(steps: Sequence[LoweredStep], results: Sequence[Buffer]) -> Program[LoweredStep]:
    outputs = tuple(map(whole_view, dict.fromkeys(results)))
    frozen = freeze(Program((), outputs, tuple(steps)), "")
    program = frozen.thaw(frozen.traced)
    made = {store.buffer for step in program.steps if isinstance(step, Kernel) for store in step.stores}
    made = made.union(*(step.writes for step in program.steps if not isinstance(step, Kernel)))
    libraries = [step.library for step in program.steps if isinstance(step, Attention) and step.library]
    made = made.union(*(library.writes for library in libraries))
    inputs = dict.fromkeys(buffer for step in program.steps for buffer in _buffers_read(step) if buffer not in made)
    for buffer in made:
        buffer.role, buffer.alias_of = "result" if buffer.role == "result" and libraries else "scratch", None
    for buffer in inputs:
        buffer.role, buffer.alias_of, buffer.in_parts = "input", None, False
    for view in program.outputs:
        view.buffer.role = "output"
    return replace(program, inputs=tuple(map(whole_view, inputs)))


def _buffers_read(step: LoweredStep) -> list[Buffer]:
    if isinstance(step, Kernel):
        return [load.buffer for load in step.loads]
    if isinstance(step, Attention):
        return [*(load.buffer for load in step.loads), *(_buffers_read(step.library) if step.library else ())]
    return [view.buffer for view in step.views] if isinstance(step, Product) else [*step.buffers]
