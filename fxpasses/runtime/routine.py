"""Writes a script as one straight-line Python function, so that a call pays for nothing but its own steps.

The function is compiled once. Its globals hold what depends on the sizes (see `sizing`) and on the lane (see `lane`).
Slot n is the variable xn. None of the user's text enters the source: every constant is a global.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from itertools import groupby
from types import CodeType, FunctionType
from typing import Any

import torch

from fxpasses.compat.operators import unwrapped
from fxpasses.compat.quick_calls import allocator, below_autograd
from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.ops.nests import leaves
from fxpasses.runtime import references
from fxpasses.runtime.replay import launch_failed, watched_roots
from fxpasses.runtime.script import Op, Piece, Receive, Script, Show, Slot


@dataclass(frozen=True)
class Routine:
    code: CodeType
    constants: Mapping[str, Any]

    def function(self, names: dict[str, Any]) -> Callable[[list[Any]], list[Any]]:
        """The function, with `names` as its globals. It takes the list of arguments, and overwrites it."""
        names.update(self.constants)
        return FunctionType(self.code, names)


def write_routine(script: Script, backend: DeviceBackend, static: Set[int] | None, labelled: bool) -> Routine:
    """With `static` (the inputs whose addresses the caller has checked) it replays; with None it runs uncaptured.

    `labelled` names each partition for torch.profiler.
    """
    writer = _Writer(script, backend, static)
    body = []
    for partition, stages in groupby(enumerate(script.stages), key=lambda entry: entry[1].partition):
        lines = [line for i, _ in stages for line in writer.stage(i)]
        body += [f"with label({partition!r}):", *_indented(lines)] if labelled and lines else lines
    if writer.replays:
        body = ["missed = 0", *body, f"counters.replays += {writer.replays} - missed"]
    lines = [
        # Taken out of the list, so that a saved activation is let go of after its last use.
        *(f"x{slot}, args[{slot}] = args[{slot}], None" for slot in range(script.inputs) if slot not in writer.ready),
        "with below_autograd():",
        *_indented([*body, f"return [{', '.join(map(writer.name, script.results))}]"]),
    ]
    source = "\n".join(["def run(args):", *_indented(lines)])
    namespace: dict[str, Any] = {}
    exec(compile(source, "<fxpasses routine>", "exec"), namespace)
    return Routine(namespace["run"].__code__, writer.constants)


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


class _Writer:
    def __init__(self, script: Script, backend: DeviceBackend, static: Set[int] | None) -> None:
        self.script, self.backend, self.static = script, backend, static
        self.replays = 0
        self.seated: set[int] = set()
        self.constants: dict[str, Any] = {
            "__builtins__": builtins,  # an op written in C++ imports modules through those of its caller
            "allocate": allocator(script.device),
            "below_autograd": below_autograd,
            "counters": COUNTERS,
            "label": torch.profiler.record_function,
            "launch_failed": launch_failed,
            **references.NAMES,
        }
        # These slots are no local variables: their tensors are ready before the call.
        self.ready = {slot: f"x{slot}" for slot in (*script.constants, *script.sizes)}
        if static is not None:
            self.ready |= {slot: f"args[{slot}]" for slot in static}  # a replay seldom looks at them
            self.ready |= {root: f"x{root}" for root, owned in script.owned.items() if owned.home == "arena"}
            self.ready |= {
                slot: f"views{lender}[{view}]"
                for slot, (lender, view) in script.lending.views.items()
                if slot not in script.owned or script.owned[slot].home != "gradient"
            }

    def name(self, slot: int) -> str:
        return self.ready.get(slot, f"x{slot}")

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def stage(self, i: int) -> list[str]:
        stage = self.script.stages[i]
        dead = [f"x{slot}" for slot in self.script.dead[i] if slot not in self.ready]
        match stage:
            case Op() if f"x{stage.result}" in dead:
                dead.remove(f"x{stage.result}")
                lines = [self.call(stage)]
            case Op():
                lines = [f"x{stage.result} = {self.call(stage)}"]
            case Receive(slot=slot, layout=None):
                lines = [f"if {references.held_test(f'x{slot}')}: x{slot} = x{slot}.clone()"]
            case Receive(slot=slot):
                lines = [f"if not check{slot}.passes(x{slot}): x{slot} = check{slot}.conform(x{slot})"]
            case Show(slot=slot, root=root):
                lines = [] if slot in self.ready else [f"x{slot} = layout{slot}.on({self.name(root)})"]
            case Piece():
                lines = [line for root in stage.made for line in self.provide(root)] + self.piece(i, stage)
        return lines + [f"del {', '.join(dead)}"] * bool(dead)

    def call(self, op: Op) -> str:
        function = self.constant(self.backend.adapt(op.target) or unwrapped(op.target))
        keywords = [f"**{self.argument(op.kwargs)}"] * bool(op.kwargs)
        return f"{function}({', '.join([*map(self.argument, op.args), *keywords])})"

    def argument(self, value: Any) -> str:
        if isinstance(value, Slot):
            return self.name(value.index)
        if not any(isinstance(leaf, Slot) for leaf in leaves(value)):
            return self.constant(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.constant(key)}: {self.argument(item)}" for key, item in value.items()) + "}"
        items = "".join(f"{self.argument(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def provide(self, root: int) -> list[str]:
        home, lending = self.script.owned[root].home, self.script.lending
        if self.static is None or home == "fresh":
            return [f"x{root} = allocate(*shape{root})"]
        if home == "arena":
            return []
        n, view = lending.views[root]
        fingerprint = references.fingerprint_source(f"loan{n}", f"views{n}", len(lending.layouts[n]))
        shown_elsewhere = "" if n in self.seated else f"loan{n}.shown is not views{n} or "  # by another routine
        self.seated.add(n)
        check = f"if {shown_elsewhere}{fingerprint} != loan{n}.own: seat{n}.renew(globals())"
        return [check, f"x{root} = views{n}[{view}].detach()"] if home == "gradient" else [check]

    def piece(self, i: int, piece: Piece) -> list[str]:
        roots = f"[{', '.join(map(self.name, piece.slots))}]"
        if self.static is None:
            return [f"piece{i}({roots})"]
        if not piece.program.steps:
            return []
        self.replays += 1
        watched = [self.name(root) for root in watched_roots(self.script, piece, self.static)]
        addresses = "".join(f"{name}.data_ptr(), " for name in watched)
        return [
            f"if (at := ({addresses})) != piece{i}.watched and not piece{i}.follow({', '.join(['at', *watched])}):",
            f"    missed += piece{i}.renew({roots})",
            f"elif status := piece{i}.launch():",
            "    launch_failed(status)",
        ]
