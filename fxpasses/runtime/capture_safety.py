"""Finds, from the uncaptured calls that come first anyway, custom ops that a graph would not do justice to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.notices import warn
from fxpasses.executable.plans import LaunchPlan, LibraryCall
from fxpasses.ops.nests import leaves
from fxpasses.runtime.launching import SizedCall
from fxpasses.runtime.references import holders


class CaptureSafety:
    """An op that misbehaves once may only have been setting itself up, so it takes two calls in a row."""

    def __init__(self, backend: DeviceBackend, lines: Mapping[str, str]) -> None:
        self.backend, self.lines = backend, lines
        self.cleared: set[LibraryCall] = set()
        self.suspects: set[LibraryCall] = set()
        self.forbidden: set[str] = set()

    def forbids(self, plan: LaunchPlan) -> bool:
        return any(call.name in self.forbidden or call in self.suspects for call in plan.calls)

    def forbid(self, name: str, why: str) -> None:
        if name not in self.forbidden:
            self.forbidden.add(name)
            packet = name.removesuffix(".default")
            message = (
                f'{packet} {why}, so its partition runs uncaptured. Add "{packet}" to split_ops to capture the rest.'
            )
            warn(message, self.lines.get(name))

    def invoke(self, call: SizedCall, arguments: Any) -> list[Tensor]:
        step = call.step
        # A user's Triton kernel has no namespace. It may wait for the device while it tunes itself, but never again.
        if not step.opaque or "::" not in step.name or step in self.cleared or step.name in self.forbidden:
            return call(*arguments)
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        before = sum(map(holders, tensors))
        with self.backend.watching_host_reads() as reads:
            results = call(*arguments)
        fault = (
            "waits for the device" if reads else "keeps an argument" if sum(map(holders, tensors)) > before else None
        )
        if fault is None:
            self.cleared.add(step)
            self.suspects.discard(step)
        elif step in self.suspects:
            self.forbid(step.name, fault)
        else:
            self.suspects.add(step)
        return results
