"""Wraps kernel bodies into whole Triton modules, one for each launch."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections.abc import Sequence, Set
from typing import Any

import torch

from fxpasses.codegen.emit.body import Body, write_body
from fxpasses.codegen.emit.expressions import INDENT
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, Index
from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.sizes import Size, normal
from fxpasses.codegen.ir.steps import Tiled, op_word
from fxpasses.codegen.ir.values import Below, Load
from fxpasses.executable.kernels import Source
from fxpasses.executable.target import Target

_IMPORTS = {
    "libdevice.": "from triton.language.extra import libdevice",
    "gdc_": "from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait",
    "prelude.": "from fxpasses.devices import prelude",
}
_NAMELESS_OPS = {"to_copy", "convert_element_type", "clone", "copy"}


def write_launch(group: Sequence[Tiled], unchanging: Set[Buffer], target: Target) -> tuple[Source, tuple[Any, ...]]:
    """The source, and its arguments: Pointers and symbolic numbers. It may load from `unchanging` before it waits."""
    bodies = [write_body(tiled, unchanging, target) for tiled in group]
    helpers, entry = ([], bodies[0]) if len(group) == 1 else _dispatch(bodies, [tiled.programs for tiled in group])
    ops = tuple(dict.fromkeys(op for tiled in group for op in tiled.kernel.op_names))
    tiling = group[0].tiling
    template, stages = (tiling.template, tiling.stages) if tiling else (None, 1)
    entry = _reading_sizes(entry, programs_of(group), target)
    code = "\n\n".join([*helpers, _function("@NAME@", entry)])
    name = _name(template, ops, f"{code}{group[0].warps}{stages}{entry.parameters}")
    header = [*textwrap.wrap(", ".join(ops), 110, initial_indent="# ", subsequent_indent="# ")]
    header += [
        "import triton",
        "import triton.language as tl",
        *(line for key, line in _IMPORTS.items() if key in code),
    ]
    source = Source(
        name,
        "\n".join(header) + "\n\n\n" + code.replace("@NAME@", name),
        tuple(kind for _, kind in entry.parameters),
        group[0].warps,
        stages,
        template,
        ops,
    )
    return source, entry.arguments


def programs_of(group: Sequence[Tiled]) -> Size:
    return normal(sum(tiled.programs for tiled in group))


def _reading_sizes(body: Body, programs: Size, target: Target) -> Body:
    """The entry loads each symbolic number from a cell in memory, and may be launched with programs to spare."""
    lines, parameters, arguments = ["pid = tl.program_id(0).to(INDEX)"], [], body.arguments
    declared = body.parameters
    if type(programs) is not int:
        declared, arguments = (*declared, ("programs", "index")), (*arguments, programs)
    for name, kind in declared:
        if kind[0] != "*":
            lines.append(f"{name} = tl.load({name}_cell){'.to(INDEX)' * (kind == 'index')}")
            name, kind = f"{name}_cell", "*fp64" if kind == "fp64" else "*i64"
        parameters.append((name, kind))
    if type(programs) is not int:
        # If no program waited for the kernel before, then neither would the kernel after.
        waiting = [f"{INDENT}if pid == 0:", f"{INDENT * 2}gdc_wait()"] * target.dependent_launch
        lines += ["if pid >= programs:", *waiting, f"{INDENT}return"]
    return Body((*lines, *body.lines), tuple(parameters), arguments)


def _function(name: str, body: Body, first_parameters: Sequence[str] = ()) -> str:
    parameters = ", ".join([*first_parameters, *(name for name, _ in body.parameters), "INDEX: tl.constexpr"])
    return f"@triton.jit\ndef {name}({parameters}):\n" + "".join(f"{INDENT}{line}\n" for line in body.lines)


def _dispatch(bodies: Sequence[Body], programs: Sequence[Size]) -> tuple[list[str], Body]:
    """Each distinct body as a function, and an entry that sends each range of programs to its own."""
    alike: dict[Any, list[Body]] = {}
    for body, count in zip(bodies, programs, strict=True):
        alike.setdefault((body.lines, body.parameters, count), []).append(body)
    parameters: dict[Any, tuple[str, str]] = {}

    def parameter(argument: Any, kind: str) -> str:
        if type(argument) is int:
            return str(argument)
        return parameters.setdefault((argument, kind), (f"a{len(parameters)}", kind))[0]

    helpers: list[str] = []
    lines: list[str] = []
    start: Size = 0
    for part, ((_, declared, count), members) in enumerate(alike.items()):
        helpers.append(_function(f"part{part}", members[0], first_parameters=["pid"]))
        end = normal(start + count * len(members))
        local = "pid" if start == 0 else f"(pid - {parameter(start, 'index')})"
        branch, arguments = [], []
        if len(members) > 1:
            branch.append(f"member{part} = {local} // {parameter(count, 'index')}")
            local = f"{local} % {parameter(count, 'index')}"
        for i, (name, kind) in enumerate(declared):
            first, *others = (parameter(member.arguments[i], kind) for member in members)
            for which, other in enumerate(others, 1):
                if other != parameter(members[0].arguments[i], kind):
                    branch.append(f"{name}_{part} = tl.where(member{part} == {which}, {other}, {first})")
                    first = f"{name}_{part}"
            arguments.append(first)
        branch.append(f"part{part}({', '.join([local, *arguments])}, INDEX)")
        if len(alike) == 1:
            lines = branch
        else:
            # Triton adds up the shared memory of an `if` and its `else`, but one `if` reuses that of the one before.
            tests = [f"(pid >= {parameter(start, 'index')})"] if part else []
            tests += [f"(pid < {parameter(end, 'index')})"] if part < len(alike) - 1 else []
            lines += [f"if {' & '.join(tests)}:", *(INDENT + line for line in branch)]
        start = end
    return helpers, Body(tuple(lines), tuple(parameters.values()), tuple(argument for argument, _ in parameters))


def _name(template: str | None, ops: Sequence[str], identity: str) -> str:
    words = dict.fromkeys(re.sub(r"\W", "_", op_word(op)).strip("_") for op in ops)
    telling = [word for word in words if word not in _NAMELESS_OPS] or list(words)
    digest = hashlib.sha256(f"{identity}{ops}".encode()).hexdigest()[:8]
    return "_".join([template or "fused", *telling[:4], digest])


def reach_of(group: Sequence[Tiled]) -> tuple[Size, ...]:
    """Bounds on the indices of these kernels."""
    bounds: list[Size] = []
    for kernel in (tiled.kernel for tiled in group):
        bounds += [axis.extent for axis in kernel.axes]
        # Packed words may be read by the byte.
        bounds += [load.buffer.nbytes for load in find(Load, kernel.dots) if load.dtype == torch.int32]
        for node in kernel.nodes:
            if isinstance(node, Axis):
                bounds.append(node.extent)
            elif isinstance(node, Below):
                bounds.append(node.bound)
            elif isinstance(node, Index):
                ends = [end for end in (node.low, node.high) if end is not None]
                bounds += ends if len(ends) == 2 else [buffer.nbytes for buffer in kernel.reads | kernel.writes]
    largest = max((abs(bound) for bound in bounds if type(bound) is int), default=0)
    return (largest, *dict.fromkeys(bound for bound in bounds if type(bound) is not int))
