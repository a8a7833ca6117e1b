"""Writes a scheduled program as the plain data of a LaunchPlan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

import sympy

from fxpasses.codegen.emit.body import can_load_early
from fxpasses.codegen.emit.expressions import Pointer
from fxpasses.codegen.emit.footprints import footprint
from fxpasses.codegen.emit.launches import programs_of, reach_of, write_launch
from fxpasses.codegen.emit.overwrites import overwrites
from fxpasses.codegen.ir.buffers import Buffer, span
from fxpasses.codegen.ir.padding import exact_symbols
from fxpasses.codegen.ir.program import Program, ScheduledStep, predecessors
from fxpasses.codegen.ir.sizes import as_number, normal, traced_values
from fxpasses.codegen.ir.steps import Call, Tiled, View, whole_view
from fxpasses.executable.layouts import Layout
from fxpasses.executable.literals import callee_of, literal
from fxpasses.executable.plans import Address, BufferSpec, Decision, KernelLaunch, LaunchPlan, LibraryCall, TensorRef
from fxpasses.executable.target import Target
from fxpasses.ops.nests import map_leaves


def emit(program: Program[ScheduledStep], target: Target, decisions: tuple[Decision, ...] = ()) -> LaunchPlan:
    written = frozenset().union(*(step.writes for step in program.steps))
    unchanging = {view.buffer.storage for view in program.inputs if isinstance(view, View)} - written
    writer = _PlanWriter()
    inputs, outputs = writer.plain((program.inputs, program.outputs))  # first, so that every range numbers them alike
    steps = [
        writer.call(step, tuple(sorted(after)))
        if isinstance(step, Call)
        else writer.launch(step.members, unchanging if i else frozenset(), target, tuple(sorted(after)))
        for i, (step, after) in enumerate(zip(program.steps, predecessors(program.steps), strict=True))
    ]
    buffers, footprints = writer.specs(program.outputs, written), tuple(map(footprint, program.steps))
    return LaunchPlan(buffers, inputs, outputs, tuple(steps), writer.hints, decisions, footprints)


class _PlanWriter:
    def __init__(self) -> None:
        self.positions: dict[Buffer, int] = {}
        self.hints: dict[str, int] = {}

    def plain(self, nest: Any) -> Any:
        return map_leaves(self._item, nest)

    def _item(self, value: Any) -> Any:
        if type(value) is int:
            return value
        if isinstance(value, View):
            return TensorRef(self._position(value.buffer), self._layout(value))
        if isinstance(value, sympy.Basic):
            self.hints |= traced_values(value)
        return literal(as_number(value))

    def _position(self, buffer: Buffer) -> int:
        return self.positions.setdefault(buffer, len(self.positions))

    def _layout(self, view: View) -> Layout:
        numbers = self.plain((view.sizes, view.strides, normal(view.offset * view.dtype.itemsize)))
        return Layout(view.dtype, numbers[0], numbers[1], numbers[2], view.conjugated, view.negated)

    def launch(
        self, group: Sequence[Tiled], unchanging: Set[Buffer], target: Target, after: tuple[int, ...]
    ) -> KernelLaunch:
        source, arguments = write_launch(group, unchanging, target)
        args = tuple(
            Address(self._position(arg.buffer), arg.offset) if isinstance(arg, Pointer) else self._item(arg)
            for arg in arguments
        )
        programs, reach = self.plain((programs_of(group), reach_of(group)))
        early = bool(unchanging) and any(map(can_load_early, group))
        pairs = tuple((self._position(read), self._position(written)) for read, written in overwrites(group))
        return KernelLaunch(source, programs, args, reach, target.dependent_launch, early, after, pairs)

    def call(self, call: Call, after: tuple[int, ...]) -> LibraryCall:
        args, kwargs, results = self.plain((call.args, call.kwargs, call.results))
        facts = bool(call.mutates), call.opaque, call.random, exact_symbols(call)
        return LibraryCall(callee_of(call.target), args, kwargs, results, *facts, call.site, after)

    def specs(self, outputs: Sequence[Any], written: Set[Buffer]) -> tuple[BufferSpec, ...]:
        first_views = {view.buffer: view for view in reversed(outputs) if isinstance(view, View)}
        taken: Counter[str] = Counter()
        specs = []
        for buffer in self.positions:
            whole = whole_view(buffer)
            if buffer.role == "output" and _spans_its_buffer(view := first_views.get(buffer, whole)):
                whole = view
            name = buffer.name + "'" * taken[buffer.name]
            taken[buffer.name] += 1
            specs.append(
                BufferSpec(name, buffer.role, self._layout(whole), self._item(buffer.nbytes), buffer.storage in written)
            )
        return tuple(specs)


def _spans_its_buffer(view: View) -> bool:
    is_plain = view == View(view.buffer, view.buffer.dtype, view.sizes, view.strides)
    return is_plain and span(view.sizes, view.strides) == view.buffer.numel
