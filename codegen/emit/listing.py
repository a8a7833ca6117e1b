"""A program's launches and library calls as text for people."""

from __future__ import annotations

from collections import Counter
from typing import Any

import sympy

from fxpasses.codegen.ir.launch import Launch, Pointer
from fxpasses.codegen.ir.program import Buffer, Program, View
from fxpasses.codegen.ir.sizes import show
from fxpasses.ops.nests import map_leaves


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def listing(program: Program) -> str:
    names: dict[Buffer, str] = {}
    taken: Counter[str] = Counter()

    def name(buffer: Buffer) -> str:
        if buffer not in names:
            names[buffer] = buffer.name + "'" * taken[buffer.name]
            taken[buffer.name] += 1
        return names[buffer]

    def item(value: Any) -> Any:
        if isinstance(value, Pointer):
            return _Text(name(value.buffer) + (f" + {value.offset}" if value.offset else ""))
        if isinstance(value, View):
            return _Text(f"{name(value.buffer)}[{', '.join(map(show, value.sizes))}]")
        return _Text(show(value)) if isinstance(value, sympy.Basic) else value

    def items(values: Any) -> list[str]:
        return [repr(value) for value in map_leaves(item, values)]

    lines = [f"inputs {', '.join(items([view for view in program.inputs if view]))}"]
    for step in program.steps:
        if isinstance(step, Launch):
            lines.append(f"{step.name}[{show(step.programs)}]({', '.join(items(step.args))})")
        else:
            keywords = [f"{key}={value!r}" for key, value in map_leaves(item, step.kwargs).items()]
            results = ", ".join(items([view for view in step.results if view]))
            lines.append(f"{results and results + ' = '}{step.name}({', '.join(items(step.args) + keywords)})")
    return "\n".join([*lines, f"outputs {', '.join(items(program.outputs))}"])
