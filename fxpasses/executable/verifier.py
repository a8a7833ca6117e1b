"""The rules that every Executable obeys, whether it was just compiled or read back."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

from fxpasses.errors import CompileError
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import symbols_used, value_at
from fxpasses.executable.joining import joined
from fxpasses.executable.plans import KernelLaunch, LaunchPlan, TensorRef
from fxpasses.executable.stages import CallOp, CheckLayout, MakeView, RunPlan
from fxpasses.ops.spans import extent


def verify_executable(executable: Executable) -> Executable:
    if fault := next(_faults(executable), None):
        raise CompileError(f"The compiled {executable.kind} graph is not valid: {fault}. Please report it.")
    return executable


def _faults(executable: Executable) -> Iterator[str]:
    yield from _symbol_faults(executable)
    yield from _stage_faults(executable)
    yield from _pool_faults(executable)
    needed = {symbol.name for symbol in executable.needed_symbols}
    for number, plan in enumerate(executable.plans):
        yield from (f"in plan {number}, {fault}" for fault in _plan_faults(plan, needed))
    inputs = range(len(executable.inputs))
    if any(
        it.alias_of is not None and it.alias_of not in inputs
        for ends in (executable.inputs, executable.outputs)
        for it in ends
    ):
        yield "an input or an output shares memory with an input that does not exist"
    if executable.references.keys() - {stage.name for stage in executable.stages if stage.kind == "captured"}:
        yield "it has an ATen form of a stage that is not captured"
    names = {source.name for source in executable.sources}
    yield from (f"no kernel belongs to the binary {name}" for name, _ in executable.binaries if name not in names)
    if executable.plans and executable.target is None:
        yield "it has launch plans, but no target"
    if executable.whole:
        yield from (f"in its whole form, {fault}" for fault in _faults(joined(executable.whole)))
    for other in filter(None, (executable.fallback, *executable.references.values())):
        yield from ["its ATen form has launch plans"] if other.runs else _faults(other)


def _unknown(data: Any, known: Set[str]) -> Iterator[str]:
    return (f"nothing gives the value of {name}" for name in sorted(symbols_used(data) - known))


def _symbol_faults(executable: Executable) -> Iterator[str]:
    for symbol in executable.symbols:
        ends = [end for end in (symbol.low, symbol.traced, symbol.high) if end is not None]
        if ends != sorted(ends):
            yield f"{symbol.name} was traced outside its range"
        if not 0 <= symbol.input < len(executable.inputs):
            yield f"{symbol.name} is read from x{symbol.input}, which is no input"
    types = [it.type.layout for ends in (executable.inputs, executable.outputs) for it in ends if it.type]
    yield from _unknown(types, {symbol.name for symbol in executable.symbols})
    evaluated = [
        executable.constants,
        [(it.layout, it.nbytes) for it in executable.buffers.values()],
        [step.layout for step in (*executable.checks, *executable.steps) if isinstance(step, CheckLayout | MakeView)],
        [run.places for run in executable.runs],
    ]
    yield from _unknown(evaluated, {symbol.name for symbol in executable.needed_symbols})


def _stage_faults(executable: Executable) -> Iterator[str]:
    defined = {*range(len(executable.inputs)), *executable.constants}
    yield from (f"x{it.value} is checked as an input" for it in executable.checks if it.value >= len(executable.inputs))
    for stage in executable.stages:
        runs = [i for i, step in enumerate(stage.steps) if isinstance(step, RunPlan)]
        if runs != [len(stage.steps) - 1] * (stage.kind == "captured"):
            yield f"{stage.name} must end in a launch plan exactly if it is captured, and have no other"
        for step in stage.steps:
            made = [step.result] if isinstance(step, CallOp) else [step.value] if isinstance(step, MakeView) else []
            if isinstance(step, RunPlan):
                outer = {i for i, buffer in enumerate(step.plan.buffers) if buffer.role in ("input", "output")}
                if step.places.keys() != outer:
                    yield f"{stage.name} does not place exactly its plan's inputs and outputs"
                made = step.made
                yield from (f"x{root} has no buffer" for root in made if root not in executable.buffers)
            yield from (f"{stage.name} defines x{value} again" for value in made if value in defined)
            defined.update(made)
            yield from (
                f"{stage.name} reads x{value} before it exists" for value in step.values if value not in defined
            )
    yield from (f"the output x{it.value} does not exist" for it in executable.outputs if it.value not in defined)
    specs = {
        root: run.plan.buffers[b]
        for run in executable.runs
        for b, (root, _) in run.places.items()
        if run.plan.buffers[b].role == "output"
    }
    for root, it in executable.buffers.items():
        if root not in specs or (it.layout, it.nbytes) != (specs[root].layout, specs[root].nbytes):
            yield f"the buffer x{root} is not as a launch plan writes it"


def _pool_faults(executable: Executable) -> Iterator[str]:
    """Memory that is used again must not be anyone else's to see."""
    roots, end = executable.roots, len(executable.steps)
    given = {roots.get(v, v) for step in executable.steps if isinstance(step, CallOp) for v in step.values}
    returned = {roots.get(output.value, output.value) for output in executable.outputs}
    busy_until: dict[int, int] = {}
    for root, it in sorted(executable.buffers.items(), key=lambda item: executable.lives[item[0]]):
        first, last = executable.lives[root]
        if (it.pool is None) != (it.home in ("private", "escaping")):
            yield f"x{root} is {it.home}, and has the pool {it.pool}"
        if (it.home == "private" and root in given) or (it.home in ("private", "shared") and root in returned):
            yield f"x{root} is {it.home}, but is seen elsewhere"
        if it.pool is not None:
            if busy_until.get(it.pool, -1) >= first:
                yield f"x{root} takes pool {it.pool} while that is in use"
            busy_until[it.pool] = last if it.home == "shared" else end


def _plan_faults(plan: LaunchPlan, symbols: Set[str]) -> Iterator[str]:
    tensors = [it for it in (*plan.inputs, *plan.outputs) if isinstance(it, TensorRef)]
    tensors += [tensor for call in plan.calls for tensor in call.tensors]
    for buffer in {*plan.users, *(tensor.buffer for tensor in tensors)}:
        if not 0 <= buffer < len(plan.buffers):
            yield f"there is no buffer {buffer}"
    numbers = [
        [(buffer.layout, buffer.nbytes) for buffer in plan.buffers],
        [tensor.layout for tensor in tensors],
        [(launch.programs, launch.args, launch.reach) for launch in plan.launches],
        [(call.args, call.kwargs) for call in plan.calls],
        [plan.inputs, plan.outputs],
    ]
    yield from _unknown(numbers, symbols & plan.hints.keys())
    for spec in plan.buffers:
        layout = spec.layout.at(plan.hints)
        span = extent(layout.sizes, layout.strides)
        if 0 not in layout.sizes and span * layout.dtype.itemsize > value_at(spec.nbytes, plan.hints):
            yield f"{spec.name} has fewer bytes than its tensor needs"
    allocated: set[int] = set()
    for i, step in enumerate(plan.steps):
        if not all(0 <= earlier < i for earlier in step.after):
            yield f"step {i} waits for one that does not come before it"
        if isinstance(step, KernelLaunch):
            kinds = step.source.signature
            if len(kinds) != len(step.args) or any(kinds[i] not in ("*i64", "*fp64") for i in step.cells):
                yield f"the arguments of step {i} do not fit {step.name}"
            if not {buffer for pair in step.overwrites for buffer in pair} <= set(step.buffers):
                yield f"step {i} may overwrite a buffer that it is not given"
        else:
            allocated.update(result.buffer for result in step.results if result)
        for buffer in step.buffers:
            if plan.buffers[buffer].role == "result" and buffer not in allocated:
                yield f"step {i} uses {plan.buffers[buffer].name} before a library call has made it"
