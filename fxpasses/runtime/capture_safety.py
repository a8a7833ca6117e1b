"""Finds, from the uncaptured calls that come first anyway, custom ops that a graph would not do justice to."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.notices import warn
from fxpasses.executable.plans import LibraryCall
from fxpasses.executable.stages import RunPlan
from fxpasses.ops.nests import leaves
from fxpasses.ops.tables import COLLECTIVE_NAMESPACES
from fxpasses.runtime.launching import SizedCall
from fxpasses.runtime.references import holders


class CaptureSafety:
    """An op that misbehaves once may only have been setting itself up, so it takes two calls in a row."""

    def __init__(self, backend: DeviceBackend, lines: Mapping[str, str], pieces: CaptureSafety | None = None) -> None:
        """A whole form is given that of the `pieces`, which it falls back on. What either finds harmless, both do."""
        self.backend, self.lines, self.is_whole = backend, lines, pieces is not None
        self.cleared: set[tuple[str, str]] = pieces.cleared if pieces else set()
        self.suspects: set[tuple[str, str]] = set()
        self.forbidden: set[str] = set()
        self.set_up: set[tuple[int, str]] = pieces.set_up if pieces else set()  # the ops that each thread has run

    def obstacle(self, run: RunPlan) -> str | None:
        """Why this thread may not record the plan now. Its padded calls will be rehearsed first."""
        plan = run.plan
        if any(call.name in self.forbidden or _place(call) in self.suspects for call in plan.calls):
            return "unsafe_op"
        if not all(_place(call) in self.cleared for call in plan.calls if _needs_watching(call)):
            return "first_call"
        # Libraries set up a thread's handles on first use, which a capture does not allow.
        thread, calls = threading.get_ident(), (call for call in plan.calls if call not in run.padded)
        return None if all((thread, call.name) in self.set_up for call in calls) else "new_thread"

    def forbid(self, name: str, why: str) -> None:
        if name not in self.forbidden:
            self.forbidden.add(name)
            packet = name.removesuffix(".default")
            outcome = (
                "this graph's cuts stay cuts, whatever capture_if says. Name it in split_ops with no capture_if"
                if self.is_whole
                else f'its partition runs uncaptured. Add "{packet}" to split_ops'
            )
            warn(f"{packet} {why}, so {outcome} to capture the rest.", self.lines.get(name))

    def invoke(self, call: SizedCall, arguments: Any) -> list[Tensor]:
        step, place = call.step, _place(call.step)
        self.set_up.add((threading.get_ident(), step.name))
        if not _needs_watching(step) or place in self.cleared or step.name in self.forbidden:
            return call(*arguments)
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        before = sum(map(holders, tensors))
        with self.backend.watching_host_reads() as reads:
            results = call(*arguments)
        fault = (
            "waits for the device" if reads else "keeps an argument" if sum(map(holders, tensors)) > before else None
        )
        if fault is None:
            self.cleared.add(place)
            self.suspects.discard(place)
        elif place in self.suspects:
            self.forbid(step.name, fault)
        else:
            self.suspects.add(place)
        return results


def _place(call: LibraryCall) -> tuple[str, str]:
    return call.name, call.site


def _needs_watching(call: LibraryCall) -> bool:
    """A user's Triton kernel has no namespace. It may wait for the device while it tunes itself, but never again.

    A collective's library holds its arguments for a while, but does not read them once the stream has waited.
    """
    namespace, _, name = call.name.partition("::")
    return call.opaque and bool(name) and namespace not in COLLECTIVE_NAMESPACES
