"""An Executable at known sizes: the globals of its host routine, and the memory that replaying it takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.literals import unwrap
from fxpasses.executable.stages import CheckLayout, MakeView, RunPlan
from fxpasses.runtime.arena import Life, Packing, pack
from fxpasses.runtime.capture_safety import CaptureSafety
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.launching import Memory, SizedPlan
from fxpasses.runtime.tensors import LayoutChecker, require_memory


class SizedRun:
    """Its methods take the tensors of `step.values`."""

    def __init__(self, executable: Executable, step: RunPlan, sized: SizedPlan, safety: CaptureSafety | None) -> None:
        self.executable, self.step, self.sized, self.safety = executable, step, sized, safety
        self.starts = {buffer: value_at(start, sized.symbols) for buffer, (_, start) in step.places.items()}
        self.read = [b for b in step.places if step.plan.buffers[b].role == "input" and b in step.plan.users]

    def memory(self, roots: Sequence[Tensor]) -> Memory:
        memory = {buffer: (root, start) for (buffer, start), root in zip(self.starts.items(), roots, strict=True)}
        for buffer in self.read:
            require_memory(memory[buffer][0])
        return memory

    def run(self, roots: Sequence[Tensor]) -> None:
        self.sized.run(self.memory(roots), self.safety.invoke if self.safety else None)


class SizedExecutable:
    def __init__(
        self, executable: Executable, symbols: Symbols, kernels: KernelCache, safety: CaptureSafety | None
    ) -> None:
        self.executable, self.symbols = executable, symbols
        self.sized = cache(lambda layout: layout.at(symbols))  # repeated layers repeat their layouts
        self.plans = {plan: SizedPlan(plan, symbols, kernels) for plan in executable.plans}
        self.runs: dict[int, SizedRun] = {}  # by the stage's position

        self.names: dict[str, Any] = {f"x{i}": unwrap(value_at(it, symbols)) for i, it in executable.constants.items()}
        for root, buffer in executable.buffers.items():
            layout = self.sized(buffer.layout)
            self.names[f"shape{root}"] = layout.sizes, layout.strides, layout.dtype
        for i, step in ((i, step) for i, stage in enumerate(executable.stages) for step in stage.steps):
            if isinstance(step, RunPlan):
                self.runs[i] = SizedRun(executable, step, self.plans[step.plan], safety)
            elif isinstance(step, MakeView):
                self.names[f"layout{step.value}"] = self.sized(step.layout)
            elif isinstance(step, CheckLayout):
                self.names[f"check{step.value}"] = LayoutChecker(
                    self.sized(step.layout), executable.device, step.origin
                )

    def nbytes(self, root: int) -> int:
        return value_at(self.executable.buffers[root].nbytes, self.symbols)

    @cached_property
    def crossing(self) -> Packing:
        """The arena begins with the roots that pass between our own stages. Their scratch follows."""
        roots = [root for root, buffer in self.executable.buffers.items() if buffer.home == "private"]
        return pack(Life(root, self.nbytes(root), *self.executable.lives[root]) for root in roots)

    @cached_property
    def needs(self) -> dict[Hashable, int]:
        """Bytes for the arena, for library calls' results, and for each pool's buffers by the pool's number."""
        needs: dict[Hashable, int] = {
            "arena": self.crossing.nbytes + max(plan.scratch.nbytes for plan in self.plans.values()),
            "library": max(plan.library_bytes for plan in self.plans.values()),
        }
        for root, buffer in self.executable.buffers.items():
            if buffer.pool is not None:
                needs[buffer.pool] = max(needs.get(buffer.pool, 0), self.nbytes(root))
        return needs
