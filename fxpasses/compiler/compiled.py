"""What torch is handed for one graph, and what the disk cache keeps of it."""

from __future__ import annotations

import pickle
from typing import Any

from fxpasses.errors import NotStorable
from fxpasses.executable.definition import Executable
from fxpasses.executable.serial import from_bytes, to_bytes
from fxpasses.executable.verifier import verify_executable
from fxpasses.partition.plan import Plan
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.options import RunOptions
from fxpasses.runtime.runner import Runner


class CompiledGraph(Runner):
    """It can be called once it has been started. Where ATen runs the partitions, `preview` is what a GPU would run."""

    def __init__(self, executable: Executable, plan: Plan, preview: Executable | None, storable: bool = True) -> None:
        self.executable, self.plan, self.preview, self.storable = executable, plan, preview, storable

    def start(self, kernels: KernelCache, options: RunOptions) -> None:
        super().__init__(self.executable, kernels, options)

    def __reduce__(self) -> tuple[Any, ...]:
        """torch pickles its own entry for a trace. The Executables go beside that in their serial form."""
        try:
            if not self.storable:
                raise NotStorable("its settings are not those that its trace is filed under")
            return _restore, (to_bytes(self.executable), self.plan, self.preview and to_bytes(self.preview))
        except NotStorable as reason:
            raise pickle.PicklingError(str(reason)) from None


def _restore(executable: bytes, plan: Plan, preview: bytes | None) -> CompiledGraph:
    shown = from_bytes(preview, Executable) if preview else None
    return CompiledGraph(verify_executable(from_bytes(executable, Executable)), plan, shown)
