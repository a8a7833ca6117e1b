"""What torch is handed for one graph, and what the disk cache keeps of it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fxpasses.compiler.context import CompileContext
from fxpasses.compiler.retuning import Retuner
from fxpasses.diagnostics.records import PassInfo
from fxpasses.errors import NotStorable
from fxpasses.executable.definition import Executable
from fxpasses.executable.serial import from_bytes, to_bytes
from fxpasses.executable.verifier import verify_executable
from fxpasses.ops.cuts import CutSet
from fxpasses.partition.plan import Plan
from fxpasses.runtime.runner import Runner

if TYPE_CHECKING:
    from fxpasses.codegen.ir.freezing import FrozenProgram
    from fxpasses.frontend.tracing import AtenGraph


@dataclass(frozen=True)
class Rewritten:
    """A graph, once the user's passes have run on it."""

    graph: AtenGraph
    infos: tuple[PassInfo, ...] = ()
    is_functional: bool = True
    check: Callable[..., Any] | None = None  # makes a call, and sees that no pass has changed its results


class CompiledGraph(Runner):
    """It can be called once it has been started. Where ATen runs the partitions, `preview` is what a GPU would run."""

    def __init__(
        self,
        executable: Executable,
        plan: Plan,
        programs: Mapping[str, FrozenProgram],
        preview: Executable | None,
        passes: tuple[PassInfo, ...],
        storable: bool = True,
    ) -> None:
        self.executable, self.plan, self.programs = executable, plan, programs
        self.preview, self.passes, self.storable = preview, passes, storable

    def start(self, context: CompileContext, cuts: CutSet) -> None:
        executable = self.executable
        conditions = cuts.conditions(executable.whole.conditions if executable.whole else ())
        source = Retuner(executable, self.programs, context) if self.programs else None
        self.kernels = context.kernels
        super().__init__(executable, context.kernels, context.options.for_running(conditions), source)

    def __reduce__(self) -> tuple[Any, ...]:
        """torch pickles its own entry for a trace. The Executables go beside that in their serial form."""
        try:
            if not self.storable:
                raise NotStorable("its settings are not those that its trace is filed under")
            preview = self.preview and to_bytes(self.preview)
            return _restore, (to_bytes(self.executable), self.plan, self.programs, preview, self.passes)
        except NotStorable as reason:
            raise pickle.PicklingError(str(reason)) from None


class CheckedGraph(CompiledGraph):
    """Under verify=True, if a pass changed the graph. It holds FX graphs, and so is never stored."""

    def __init__(self, check: Callable[..., Any], graph: CompiledGraph) -> None:
        super().__init__(graph.executable, graph.plan, graph.programs, graph.preview, graph.passes, storable=False)
        self.check = check

    def __call__(self, args: list[Any]) -> list[Any]:
        return self.check(super().__call__, args)


def _restore(
    executable: bytes,
    plan: Plan,
    programs: Mapping[str, FrozenProgram],
    preview: bytes | None,
    passes: tuple[PassInfo, ...],
) -> CompiledGraph:
    shown = from_bytes(preview, Executable) if preview else None
    return CompiledGraph(verify_executable(from_bytes(executable, Executable)), plan, programs, shown, passes)
