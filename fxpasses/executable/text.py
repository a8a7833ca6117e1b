"""An Executable as a short program for people. Value n is xn, here and in the host routine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from fxpasses.diagnostics.wording import plural, visible
from fxpasses.executable.definition import Executable, Input, Symbol, TensorType
from fxpasses.executable.formulas import Number
from fxpasses.executable.helpers import FILL
from fxpasses.executable.layouts import Layout
from fxpasses.executable.literals import name_of
from fxpasses.executable.plans import Address, KernelLaunch, LaunchPlan, TensorRef
from fxpasses.executable.stages import CallOp, CheckLayout, CheckShape, CopyIfHeld, HostStep, MakeView, RunPlan
from fxpasses.ops.nests import map_leaves


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def executable_text(executable: Executable) -> str:
    return "\n".join(map(visible, _lines(executable)))


def plan_text(plan: LaunchPlan) -> str:
    return "\n".join(map(visible, _plan_lines(plan)))


def _lines(executable: Executable) -> Iterator[str]:
    numbers = {plan: i for i, plan in enumerate(executable.plans)}
    yield f"{executable.kind} graph on {executable.device}" + (f", for {executable.target.name}" if numbers else "")  # type: ignore[union-attr]
    yield from _block("symbols", map(_symbol, executable.symbols))
    yield from _block("inputs", (_input(i, each, executable.device) for i, each in enumerate(executable.inputs)))
    yield from _block("constants", (f"x{i} = {_constant(value)}" for i, value in executable.constants.items()))
    buffers = (
        f"x{root}: {_layout(it.layout)}, {it.nbytes} bytes, {it.home}{'' if it.pool is None else f' in pool {it.pool}'}"
        for root, it in executable.buffers.items()
    )
    yield from _block("buffers", buffers)
    yield from _block("before anything runs", (_step(check, numbers) for check in executable.checks))
    for stage in executable.stages:
        title = f"{stage.kind} {stage.name}" + (f"  # {'; '.join(stage.reasons)}" if stage.reasons else "")
        yield from _block(title, (_step(step, numbers) for step in stage.steps))
    outputs = (
        f"x{it.value}{_type(it.type, executable.device)}{'' if it.alias_of is None else f', in x{it.alias_of}'}"
        for it in executable.outputs
    )
    yield from _block("outputs", outputs)
    for plan, number in numbers.items():
        yield from _block(f"plan {number}", _plan_lines(plan))
    yield from _block("kernels", _kernels(executable))
    if executable.whole:
        yield from _block(f"if {', '.join(executable.whole.conditions)} may be captured", _lines(executable.whole))
    if executable.fallback:
        yield from _block("for arguments that kernels cannot read", _lines(executable.fallback))
    for name, reference in executable.references.items():
        yield from _block(f"to verify {name}", _lines(reference))


def _block(title: str, lines: Iterable[str]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return [title, *body] if body else []


def _symbol(symbol: Symbol) -> str:
    source = f"x{symbol.input}" + ("" if symbol.read == "value" else f".{symbol.read}({symbol.dim})")
    bounds = [f"{word} {end}" for word, end in (("from", symbol.low), ("up to", symbol.high)) if end is not None]
    return ", ".join(
        [
            f"{symbol.name} = {source}",
            *bounds,
            *[f"traced at {symbol.traced}"] * (symbol.traced is not None),
            *["read on every call"] * symbol.needed,
        ]
    )


def _input(index: int, it: Input, device: torch.device) -> str:
    notes = [it.role] * (it.role != "argument") + ["written"] * it.written + ["expendable"] * it.expendable
    notes += [f"shares memory with x{it.alias_of}"] * (it.alias_of is not None)
    return ", ".join([f"x{index} {it.name}{_type(it.type, device)}", *notes])


def _type(it: TensorType | None, device: torch.device) -> str:
    return "" if it is None else f": {_layout(it.layout)}{'' if it.device == device else f' on {it.device}'}"


def _layout(layout: Layout) -> str:
    return str(layout.dtype).removeprefix("torch.") + _placement(layout)


def _placement(layout: Layout) -> str:
    """Strides are left out where the elements are known to lie in row-major order."""
    parts = [str(list(layout.sizes))]
    parts += [f"strides {list(layout.strides)}"] * (not _is_row_major(layout))
    parts += [f"at byte {layout.offset}"] * (layout.offset != 0)
    return " ".join(parts + ["conjugated"] * layout.conjugated + ["negated"] * layout.negated)


def _is_row_major(layout: Layout) -> bool:
    expected: Number | None = 1
    for size, stride in zip(reversed(layout.sizes), reversed(layout.strides), strict=True):
        if size != 1:
            if stride != expected:
                return False
            expected = size if stride == 1 else size * stride if type(size) is type(stride) is int else None  # type: ignore[operator]
    return True


def _constant(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{_layout(Layout(value.dtype, tuple(value.shape), value.stride()))} on {value.device}"
    return repr(value)


def _call(name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    return f"{name}({', '.join([*map(repr, args), *(f'{key}={value!r}' for key, value in kwargs.items())])})"


def _step(step: HostStep, numbers: Mapping[LaunchPlan, int]) -> str:
    match step:
        case CallOp():
            return f"x{step.result} = {_call(name_of(step.op), step.args, step.kwargs)}"
        case CheckLayout():
            return f"check x{step.value} is {_layout(step.layout)}"
        case CheckShape():
            return f"check x{step.value} has sizes [{', '.join('?' if n is None else str(n) for n in step.sizes)}]"
        case CopyIfHeld():
            return f"copy x{step.value} if its op still holds it"
        case MakeView():
            return f"x{step.value} = view of x{step.root} as {_layout(step.layout)}"
        case RunPlan():
            places = {step.plan.buffers[b].name: _offset(f"x{root}", at) for b, (root, at) in step.places.items()}
            return _call(f"run plan {numbers[step.plan]}", (), places)


def _offset(name: str, offset: Number) -> _Code:
    return _Code(f"{name} + {offset}" if offset else name)


def _plan_lines(plan: LaunchPlan) -> Iterator[str]:
    def item(value: Any) -> Any:
        if isinstance(value, Address):
            return _offset(plan.buffers[value.buffer].name, value.offset)
        if isinstance(value, TensorRef):
            return _Code(f"{plan.buffers[value.buffer].name}{_placement(value.layout)}")
        return value

    def items(values: Iterable[Any]) -> str:
        return ", ".join(repr(item(value)) for value in values)

    yield f"inputs {items(plan.inputs)}"
    if scratch := [f"{it.name}: {_layout(it.layout)}" for it in plan.buffers if it.role == "scratch"]:
        yield f"scratch {', '.join(scratch)}"
    for i, step in enumerate(plan.steps):
        if isinstance(step, KernelLaunch):
            line = f"{step.name}[{step.programs}]({items(step.args)})"
        else:
            results = items(filter(None, step.results))
            line = f"{results and results + ' = '}{_call(step.name, *map_leaves(item, (step.args, step.kwargs)))}"
            line += f", at the exact {', '.join(sorted(step.exact))}" * bool(step.exact)
        yield f"{i}: {line}" + (f"  # after {', '.join(map(str, step.after))}" if step.after else "")
    yield f"outputs {items(plan.outputs)}"


def _kernels(executable: Executable) -> Iterator[str]:
    binaries = {name: binary for (name, _), binary in executable.binaries.items()}
    for source in (source for source in executable.sources if source is not FILL):
        line = f"{source.name}({', '.join(source.signature)}), {plural(source.warps, 'warp')}"
        if binary := binaries.get(source.name):
            line += f", {binary.shared_memory} bytes of shared memory, a binary of {len(binary.code)} bytes"
        yield line
