"""The Executable: all that the compiler decided for one graph, and all that the runtime is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from fxpasses.executable.formulas import Number, symbols_used
from fxpasses.executable.kernels import Binary, Source, Variant
from fxpasses.executable.layouts import Layout
from fxpasses.executable.plans import LaunchPlan
from fxpasses.executable.stages import CallOp, CheckLayout, HostStep, MakeView, RunPlan, Stage
from fxpasses.executable.target import Target

GraphKind = Literal["inference", "forward", "backward"]


@dataclass(frozen=True)
class Symbol:
    """A size, a stride or an int that may change from call to call, and the input that it is read from."""

    name: str
    input: int
    read: Literal["value", "size", "stride"]
    dim: int
    low: int | None  # None is no bound
    high: int | None
    traced: int | None  # None if the forward read it from data
    needed: bool  # launches or checks depend on it, so it is read on every call


@dataclass(frozen=True)
class TensorType:
    device: torch.device
    layout: Layout


@dataclass(frozen=True)
class Input:
    """Input i is value i."""

    name: str
    type: TensorType | None = None  # None for a number, an object, or a tensor that the symbols do not describe
    # A weight seldom moves. What the forward saved has addresses that come round again.
    role: Literal["argument", "weight", "saved"] = "argument"
    written: bool = False
    alias_of: int | None = None  # an earlier input with the same storage
    expendable: bool = False  # the forward made it for the backward alone, which may reuse it if nobody else holds it


@dataclass(frozen=True)
class Output:
    value: int
    type: TensorType | None = None
    alias_of: int | None = None  # an input with the same storage


# Who sees a root that we allocate decides where it lives while recordings are replayed:
# "private"   only our own stages;       a range of one arena
# "shared"    cut ops as well;           a buffer from a pool that other roots use at other times
# "saved"     the backward;              a buffer from a pool of its own
# "gradient"  autograd, which keeps it;  the same, handed out as a new tensor object
# "escaping"  the caller;                a new allocation on every call
Home = Literal["private", "shared", "saved", "gradient", "escaping"]


@dataclass(frozen=True)
class Allocation:
    layout: Layout  # of the root tensor, which spans the whole buffer
    nbytes: Number
    home: Home
    pool: int | None = None


@dataclass(frozen=True, eq=False)
class Executable:
    kind: GraphKind
    device: torch.device
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    symbols: tuple[Symbol, ...]
    constants: Mapping[int, Any]  # literals, by value
    buffers: Mapping[int, Allocation]  # by root
    stages: tuple[Stage, ...]
    # A backward's. Nothing guards its arguments, so they are checked before anything runs.
    checks: tuple[CheckLayout, ...] = ()
    # The same work in ATen: a backward's whole graph, for arguments that kernels cannot read; with verify=True, each
    # captured stage's by its name.
    fallback: Executable | None = None
    references: Mapping[str, Executable] = field(default_factory=dict)
    whole: Executable | None = None  # the same work, with launch plans in the place of the cuts that may be captured
    conditions: tuple[str, ...] = ()  # of a whole form: the rules whose `capture_if` must all say yes
    lines: Mapping[str, str] = field(default_factory=dict)  # the user's first line for each op, in the graph's order
    target: Target | None = None  # None if there are no kernels
    binaries: Mapping[tuple[str, Variant], Binary] = field(default_factory=dict)  # by the kernel's name
    toolchain: str = ""  # a hash of all that built the binaries. Under another, they are built again.

    def with_plans(self, plans: Mapping[str, LaunchPlan]) -> Executable:
        """The variant in which the stages of these names run other plans of the same programs."""

        def changed(stage: Stage) -> Stage:
            *others, run = stage.steps
            if not isinstance(run, RunPlan) or stage.name not in plans:
                return stage
            return replace(stage, steps=(*others, RunPlan(plans[stage.name], run.places)))

        return replace(self, stages=tuple(map(changed, self.stages)), binaries={})

    @cached_property
    def steps(self) -> tuple[HostStep, ...]:
        return tuple(step for stage in self.stages for step in stage.steps)

    @cached_property
    def runs(self) -> tuple[RunPlan, ...]:
        return tuple(step for step in self.steps if isinstance(step, RunPlan))

    @cached_property
    def plans(self) -> tuple[LaunchPlan, ...]:
        return tuple(dict.fromkeys(run.plan for run in self.runs))

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for plan in self.plans for source in plan.sources))

    @cached_property
    def needed_symbols(self) -> tuple[Symbol, ...]:
        return tuple(symbol for symbol in self.symbols if symbol.needed)

    @cached_property
    def roots(self) -> dict[int, int]:
        """The root of each value that is a view of one."""
        return {step.value: step.root for step in self.steps if isinstance(step, MakeView)}

    @cached_property
    def pool_layouts(self) -> dict[int, list[Layout]]:
        """For each pool, the distinct tensors that its buffers are seen as."""
        layouts: dict[int, dict[Layout, None]] = {}
        for pool, layout in self.pooled.values():
            layouts.setdefault(pool, {})[layout] = None
        return {pool: list(distinct) for pool, distinct in layouts.items()}

    @cached_property
    def pooled(self) -> dict[int, tuple[int, Layout]]:
        """The pool and the layout of each value that is ready-made on a pool's buffer."""
        found = {root: (it.pool, it.layout) for root, it in self.buffers.items() if it.pool is not None}
        for step in self.steps:
            if isinstance(step, MakeView) and step.root in found and self.buffers[step.root].home != "gradient":
                if not symbols_used(step.layout.offset):  # a ready-made tensor has one address at all sizes
                    found[step.value] = found[step.root][0], step.layout
        return found

    @cached_property
    def lives(self) -> dict[int, tuple[int, int]]:
        """The first and the last step that use each root, through any of its views."""
        lives: dict[int, tuple[int, int]] = {}
        for time, step in enumerate(self.steps):
            for root in (self.roots.get(value, value) for value in step.values):
                lives[root] = lives.get(root, (time,))[0], time
        return lives

    @cached_property
    def dead(self) -> dict[HostStep, list[int]]:
        """After each step, the values that nothing reads again."""
        seen, dead = {*(output.value for output in self.outputs), *self.constants}, {}
        for step in reversed(self.steps):
            dead[step] = [value for value in dict.fromkeys(step.values) if value not in seen]
            seen.update(step.values)
        return dead

    @cached_property
    def hosts(self) -> dict[RunPlan, dict[int, int]]:
        """The buffers of each run in which its scratch may lie while they are vacant, each with its root."""
        aliased = {i for own, it in enumerate(self.inputs) if it.alias_of is not None for i in (own, it.alias_of)}
        returned = {self.roots.get(it.value, it.value) for it in self.outputs} | {it.alias_of for it in self.outputs}
        spent = {i for i, it in enumerate(self.inputs) if it.expendable and not it.written} - aliased - returned
        kept = {root for root, it in self.buffers.items() if it.home in ("saved", "gradient")}
        hosts = {}
        for time, step in enumerate(self.steps):
            if isinstance(step, RunPlan):
                vacant = {root for root in spent.intersection(step.values) if self.lives[root][1] == time}
                vacant |= kept.intersection(step.made)
                counts = Counter(step.values)
                whole = {b: root for b, (root, start) in step.places.items() if start == 0 and counts[root] == 1}
                hosts[step] = {b: root for b, root in whole.items() if root in vacant and b in step.plan.users}
        return hosts

    @cached_property
    def exposed(self) -> dict[RunPlan, set[int]]:
        """The roots of each run that an earlier op was given, and so may have freed and restored."""
        given: set[int] = set()
        exposed = {}
        for step in self.steps:
            if isinstance(step, CallOp):
                given.update(self.roots.get(value, value) for value in step.values)
            elif isinstance(step, RunPlan):
                exposed[step] = given.intersection(step.used_roots)
        return exposed
