"""Tunes a compiled graph's plans for each range of sizes, when the runtime first meets it."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from fxpasses.compat.probing import private_apis_for
from fxpasses.compiler.context import CompileContext
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Symbols
from fxpasses.executable.plans import LaunchPlan
from fxpasses.executable.text import plan_text

if TYPE_CHECKING:
    from fxpasses.codegen.ir.freezing import FrozenProgram
    from fxpasses.compiler.generation import PlanBuilder


class Retuner:
    """The runtime's PlanSource for one Executable. It holds each stage's lowered program, and needs no FX graph."""

    def __init__(self, executable: Executable, programs: Mapping[str, FrozenProgram], context: CompileContext) -> None:
        own = {stage.name: stage.steps[-1].plan for stage in executable.stages if stage.kind == "captured"}  # type: ignore[union-attr]
        self.programs = {name: program for name, program in programs.items() if name in own and program.sizes}
        self.sizes = frozenset().union(*(program.sizes for program in self.programs.values()))
        self.own, self.context, self.lock = own, context, threading.Lock()
        _ = context.code_key  # it reads torch's settings, which may have changed by the time that a range is met
        self.distinct: dict[tuple[str, str], LaunchPlan] = {}  # by the program and the plan's text

    @cached_property
    def builder(self) -> PlanBuilder:
        from fxpasses.compiler.generation import PlanBuilder  # a start from the cache may never need it

        return PlanBuilder(self.context)

    @private_apis_for("compiling a graph")
    def plans_at(self, tops: Symbols) -> dict[str, LaunchPlan]:
        with self.lock:
            hints = {program: program.hints_for(tops) for program in set(self.programs.values())}
            wanted = {n: it for n, it in self.programs.items() if not self.own[n].hints.items() <= hints[it].items()}
            plans = {name: self.own[name] for name in self.programs}
            if wanted:
                plans |= self.builder.build_at(wanted, tops)
            first = {plan: name for name, plan in plans.items()}
            alike = {p: self.distinct.setdefault((self.programs[n].key, plan_text(p)), p) for p, n in first.items()}
            return {name: alike[plan] for name, plan in plans.items()}
