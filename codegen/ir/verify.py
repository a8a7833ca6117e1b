"""The rules that every kernel obeys, whichever stage made it."""

from __future__ import annotations

from fxpasses.codegen.ir.program import Kernel, Program, StepT
from fxpasses.codegen.ir.values import HALVES, Apply, Reduce
from fxpasses.errors import CompileError


def verify(program: Program[StepT], stage: str) -> Program[StepT]:
    for step in program.steps:
        if isinstance(step, Kernel) and (fault := _fault(step)):
            raise CompileError(f"after {stage}, the kernel for {', '.join(step.ops)} {fault}")
    return program


def _fault(kernel: Kernel) -> str | None:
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
        if isinstance(node, Apply) and node.op not in ("cast", "after"):
            dtypes = {arg.dtype for arg in (node.args[1:] if node.op == "where" else node.args)}
            if len(dtypes) > 1 or (node.op != "where" and dtypes & set(HALVES)):
                return f"applies {node.op} to {dtypes}"
    return None
