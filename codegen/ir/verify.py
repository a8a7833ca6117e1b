"""The rules that every kernel obeys, whichever stage made it."""

from __future__ import annotations

from fxpasses.codegen.ir.loops import Loop
from fxpasses.codegen.ir.program import Program, StepT
from fxpasses.codegen.ir.steps import Kernel, Tiled
from fxpasses.codegen.ir.values import NARROW_FLOATS, Apply, Reduce
from fxpasses.errors import CompileError


def verify(program: Program[StepT], stage: str) -> Program[StepT]:
    for step in program.steps:
        if isinstance(step, Kernel | Tiled):
            kernel = step if isinstance(step, Kernel) else step.kernel
            if fault := (_loop_fault(kernel) if kernel is step else None) or _type_fault(kernel):
                raise CompileError(f"after {stage}, the kernel for {', '.join(kernel.op_names)} {fault}")
    return program


def _loop_fault(kernel: Kernel) -> str | None:
    bound = {*kernel.axes, kernel.row}
    for store in kernel.stores:
        for root in store.roots:
            if not root.axes <= bound:
                return f"uses the unbound axes {set(root.axes - bound)}"
    if kernel.dots and kernel.row:
        return "has both a product and a reduction of its results"
    for node in kernel.nodes:
        if isinstance(node, Reduce) and kernel.row not in (None, node.axis):
            return "reduces over two different axes"
    return None


def _type_fault(kernel: Kernel) -> str | None:
    for node in kernel.nodes:
        if isinstance(node, Loop) and any(a.dtype != b.dtype for a, b in zip(node.starts, node.updates, strict=True)):
            return "changes the type of a running value"
        if isinstance(node, Apply) and node.op not in ("cast", "after"):
            dtypes = {arg.dtype for arg in (node.args[1:] if node.op == "where" else node.args)}
            if len(dtypes) > 1 or (node.op != "where" and dtypes & set(NARROW_FLOATS)):
                return f"applies {node.op} to {dtypes}"
    return None
