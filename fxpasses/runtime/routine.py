"""The host routine: an Executable's stages as one straight-line function, so that a call pays only for its own steps.

It is compiled once. Its globals hold what depends on the sizes (see `sizing`) and on the stream (see `streams`).
Value n is the variable xn. Every constant is a global, so of the user's text only ops' names enter the source, and
those as identifiers.
"""

from __future__ import annotations

import builtins
import itertools
import linecache
import re
import weakref
from collections.abc import Callable, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from fxpasses.compat.operators import unwrapped
from fxpasses.compat.quick_calls import allocator, below_autograd
from fxpasses.devices.base import DeviceBackend
from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.executable.definition import Executable
from fxpasses.executable.literals import name_of, resolve, unwrap
from fxpasses.executable.stages import (
    CallOp,
    CheckLayout,
    CheckShape,
    CopyIfHeld,
    HostStep,
    MakeView,
    RunPlan,
    ValueRef,
)
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.runtime import references
from fxpasses.runtime.replay import expendable_roots, launch_failed, watched_roots
from fxpasses.runtime.tensors import require_shape, view_of

Label = Callable[[str], AbstractContextManager[Any]]

_NUMBERS = itertools.count()


@dataclass(frozen=True)
class HostRoutine:
    source: str
    constants: Mapping[str, Any]

    @cached_property
    def code(self) -> CodeType:
        """Tracebacks and debuggers show its lines, for as long as it lives."""
        filename = f"<fxpasses host routine {next(_NUMBERS)}>"
        namespace: dict[str, Any] = {}
        exec(compile(self.source, filename, "exec"), namespace)
        code = namespace.pop("run").__code__
        linecache.cache[filename] = len(self.source), None, self.source.splitlines(keepends=True), filename
        weakref.finalize(code, linecache.cache.pop, filename, None).atexit = False
        return code

    def function(self, names: dict[str, Any]) -> Callable[[list[Any]], list[Any]]:
        """The function, with `names` as its globals. It takes the list of arguments, and overwrites it."""
        names.update(self.constants)
        return FunctionType(self.code, names)


def write_routine(
    executable: Executable, backend: DeviceBackend, weights: Set[int] | None, labelled: bool
) -> HostRoutine:
    """With `weights` (the inputs whose addresses the caller has checked) it replays; with None it runs uncaptured.

    `labelled` runs each stage in the context that the global `label` gives for its name.
    """
    writer = _RoutineWriter(executable, backend, weights)
    body = []
    for i, stage in enumerate(executable.stages):
        if lines := [line for step in stage.steps for line in writer.step(step, f"stage{i}")]:
            body.append(f"# {stage.kind} {_identifier(stage.name)}")
            body += [f"with label({stage.name!r}):", *_indented(lines)] if labelled else lines
    if writer.replays:
        body = ["missed = 0", *body, f"counters.replays += {writer.replays} - missed"]
    results = ", ".join(writer.name(output.value) for output in executable.outputs)
    lines = [
        # Taken out of the list, so that a saved activation is let go of after its last use.
        *(f"x{i}, args[{i}] = args[{i}], None" for i in range(len(executable.inputs)) if i not in writer.ready),
        "with below_autograd():",
        *_indented([*body, f"return [{results}]"]),
    ]
    return HostRoutine("\n".join(["def run(args):", *_indented(lines), ""]), writer.constants)


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII)


class _RoutineWriter:
    def __init__(self, executable: Executable, backend: DeviceBackend, weights: Set[int] | None) -> None:
        self.executable, self.backend, self.weights = executable, backend, weights
        self.replays = 0
        self.claimed: set[int] = set()
        self.constants: dict[str, Any] = {
            "__builtins__": builtins,  # an op written in C++ imports modules through those of its caller
            "allocate": allocator(executable.device),
            "below_autograd": below_autograd,
            "counters": COUNTERS,
            "launch_failed": launch_failed,
            "require_shape": require_shape,
            "view_of": view_of,
            **references.NAMES,
        }
        # These values are no local variables: their tensors are ready before the call.
        self.ready = {value: f"x{value}" for value in executable.constants}
        if weights is not None:
            homes = {root: buffer.home for root, buffer in executable.buffers.items()}
            self.ready |= {value: f"args[{value}]" for value in weights}  # a replay seldom looks at them
            self.ready |= {root: f"x{root}" for root, home in homes.items() if home == "private"}
            self.ready |= {value: self.pooled(value) for value in executable.pooled if homes.get(value) != "gradient"}

    def name(self, value: int) -> str:
        return self.ready.get(value, f"x{value}")

    def pooled(self, value: int) -> str:
        pool, layout = self.executable.pooled[value]
        return f"views{pool}[{self.executable.pool_layouts[pool].index(layout)}]"

    def constant(self, value: Any, suffix: str = "") -> str:
        name = f"c{len(self.constants)}{suffix}"
        self.constants[name] = value
        return name

    def step(self, step: HostStep, stage: str) -> list[str]:
        dead = [f"x{value}" for value in self.executable.dead[step] if value not in self.ready]
        match step:
            case CallOp() if f"x{step.result}" in dead:
                dead.remove(f"x{step.result}")
                lines = [self.call(step)]
            case CallOp():
                lines = [f"x{step.result} = {self.call(step)}"]
            case CopyIfHeld(n):
                lines = [f"if {references.held_test(f'x{n}')}: x{n} = x{n}.clone()"]
            case CheckLayout(n):
                lines = [f"if not check{n}.passes(x{n}): x{n} = check{n}.conform(x{n})"]
            case CheckShape(n, origin, sizes):
                lines = [f"require_shape(x{n}, {self.constant(sizes)}, {self.constant(origin)})"]
            case MakeView(n, root):
                lines = [] if n in self.ready else [f"x{n} = view_of({self.name(root)}, 0, layout{n})"]
            case RunPlan():
                lines = [line for root in step.made for line in self.provide(root)] + self.run(step, stage)
        return lines + [f"del {', '.join(dead)}"] * bool(dead)

    def call(self, step: CallOp) -> str:
        op = resolve(step.op)
        function = self.constant(self.backend.adapt(op) or unwrapped(op), f"_{_identifier(name_of(step.op))}")
        keywords = [f"**{self.argument(step.kwargs)}"] if step.kwargs else []
        return f"{function}({', '.join([*map(self.argument, step.args), *keywords])})"

    def argument(self, value: Any) -> str:
        if isinstance(value, ValueRef):
            return self.name(value.index)
        if value is None or type(value) in (int, bool):
            return repr(value)
        if not any(isinstance(leaf, ValueRef) for leaf in leaves(value)):
            return self.constant(map_leaves(unwrap, value))
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.constant(key)}: {self.argument(item)}" for key, item in value.items()) + "}"
        items = "".join(f"{self.argument(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def provide(self, root: int) -> list[str]:
        buffer = self.executable.buffers[root]
        if self.weights is None or buffer.home == "escaping":
            return [f"x{root} = allocate(*shape{root})"]
        if (n := buffer.pool) is None:
            return []
        fingerprint = references.fingerprint_source(f"buffer{n}", f"views{n}", len(self.executable.pool_layouts[n]))
        shown_elsewhere = "" if n in self.claimed else f"buffer{n}.shown is not views{n} or "  # by another routine
        self.claimed.add(n)
        check = f"if {shown_elsewhere}{fingerprint} != buffer{n}.own: claim{n}.renew(globals())"
        return [check, f"x{root} = {self.pooled(root)}.detach()"] if buffer.home == "gradient" else [check]

    def run(self, step: RunPlan, stage: str) -> list[str]:
        roots = f"[{', '.join(map(self.name, step.values))}]"
        if self.weights is None:
            return [f"{stage}({roots})"]
        if not step.plan.steps:
            return []
        self.replays += 1
        watched = [self.name(root) for root in watched_roots(self.executable, step, self.weights)]
        addresses = "".join(f"{name}.data_ptr(), " for name in watched)
        saved = "".join(f"{self.name(root)}, " for root in expendable_roots(self.executable, step).values())
        return [
            *[f"{stage}.offer(({saved}))"] * bool(saved),
            f"if (at := ({addresses})) != {stage}.watched and not {stage}.follow({', '.join(['at', *watched])}):",
            f"    missed += {stage}.renew({roots})",
            f"elif status := {stage}.launch():",
            "    launch_failed(status)",
        ]
