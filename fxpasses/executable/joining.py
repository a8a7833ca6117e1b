"""Joins captured stages that follow each other, so that a step whose cuts may be captured is one graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Number, plus, symbols_used
from fxpasses.executable.plans import Address, BufferSpec, KernelLaunch, LaunchPlan, LibraryCall, TensorRef
from fxpasses.executable.stages import CallOp, RunPlan, Stage
from fxpasses.ops.nests import map_leaves


def joined(executable: Executable) -> Executable:
    """Roots that only one joined stage sees become its scratch."""
    stages, inner, end = [], set(), 0
    for group in _groups(executable.stages):
        end += sum(len(stage.steps) for stage in group)
        if len(group) == 1:
            stages += group
            continue
        steps = [step for stage in group for step in stage.steps]
        runs = [step for step in steps if isinstance(step, RunPlan)]
        made = (root for run in runs for root in run.made if executable.buffers[root].home == "private")
        scratch = {root for root in made if executable.lives[root][1] < end}
        inner |= scratch
        before = (step for step in steps if not isinstance(step, RunPlan))
        run = _Joiner(executable, runs, scratch).run()
        stages.append(Stage(f"{group[0].name} to {group[-1].name}", "captured", (*before, run)))
    buffers = {root: buffer for root, buffer in executable.buffers.items() if root not in inner}
    return replace(executable, stages=tuple(stages), buffers=buffers)


def joined_lives(executable: Executable) -> dict[int, tuple[int, int]]:
    """The roots' lives, as long as joining will make them: a joined stage holds all of its roots from start to end."""
    spans: list[tuple[int, int]] = []
    for group in _groups(executable.stages):
        times = range(len(spans), len(spans) + sum(len(stage.steps) for stage in group))
        spans += [(times[0], times[-1]) if len(group) > 1 else (time, time) for time in times]
    return {root: (spans[first][0], spans[last][1]) for root, (first, last) in executable.lives.items()}


def _groups(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """A stage joins those before it if what the host does for it could as well be done before them."""
    group: list[Stage] = []
    made: set[int] = set()
    for stage in stages:
        *others, last = stage.steps
        can_be_early = not any(isinstance(step, CallOp) or made.intersection(step.values) for step in others)
        if group and not (stage.kind == group[0].kind == "captured" and can_be_early):
            yield group
            group, made = [], set()
        group.append(stage)
        made.update(last.made if isinstance(last, RunPlan) else ())
    yield from [group] if group else ()


class _Joiner:
    def __init__(self, executable: Executable, runs: Sequence[RunPlan], scratch: Set[int]) -> None:
        self.executable, self.runs, self.scratch = executable, runs, scratch
        self.buffers: list[BufferSpec] = []
        self.places: dict[int, tuple[int, Number]] = {}
        self.made: dict[int, int] = {}  # the buffer of each root that the runs make
        self.given: dict[Any, int] = {}  # and of each place that they are given
        self.steps: list[KernelLaunch | LibraryCall] = []
        self.ends: tuple[int, ...] = ()  # the steps so far that nothing waits for
        self.written = {root for run in runs for b, (root, _) in run.places.items() if run.plan.buffers[b].written}

    def run(self) -> RunPlan:
        for run in self.runs:
            self.add(run.plan, [self.place(run, buffer) for buffer in range(len(run.plan.buffers))])
        hints = {name: value for run in self.runs for name, value in run.plan.hints.items()}
        return RunPlan(LaunchPlan(tuple(self.buffers), (), (), tuple(self.steps), hints), self.places)

    def place(self, run: RunPlan, buffer: int) -> Address:
        spec, new = run.plan.buffers[buffer], len(self.buffers)
        if buffer in run.places:
            root, start = run.places[buffer]
            if root in self.made:
                return Address(self.made[root], start)
            if spec.role == "output":
                self.made[root] = new
                spec = replace(spec, role="scratch") if root in self.scratch else spec
            elif (known := self.given.setdefault((root, start, spec.nbytes), new)) != new:
                return Address(known)
            else:
                spec = replace(spec, written=self.may_change(root))
            if root not in self.scratch:
                self.places[new] = root, start
        self.buffers.append(spec)
        return Address(new)

    def may_change(self, root: int) -> bool:
        """Of a root that is no input of the graph, it is not known what else shares its memory."""

        def storage(value: int) -> int | None:
            if value >= len(self.executable.inputs):
                return None
            first = self.executable.inputs[value].alias_of
            return value if first is None else first

        changing = {storage(other) for other in self.written if other not in self.executable.buffers}
        if root in self.executable.buffers:
            return root in self.written or None in changing
        return bool(changing) if storage(root) is None else not changing.isdisjoint((None, storage(root)))

    def add(self, plan: LaunchPlan, addresses: Sequence[Address]) -> None:
        def moved(item: Any) -> Any:
            if not isinstance(item, Address | TensorRef):
                return item
            base = addresses[item.buffer]
            if isinstance(item, Address):
                return Address(base.buffer, plus(base.offset, item.offset))
            return TensorRef(base.buffer, item.layout._replace(offset=plus(base.offset, item.layout.offset)))

        # Early loads may read the last plan's work, which only a kernel of ours is sure to have waited for.
        first, has_waited = len(self.steps), list[bool]()
        for step in plan.steps:
            follows_ours = any(has_waited[earlier] for earlier in step.after)
            has_waited.append(follows_ours or isinstance(step, KernelLaunch))
            after = tuple(first + earlier for earlier in step.after) or self.ends
            args = map_leaves(moved, step.args)
            if isinstance(step, KernelLaunch):
                waits = step.waits and (follows_ours or not step.loads_early)
                self.steps.append(replace(step, args=args, after=after, waits=waits, overwrites=()))
            else:
                kwargs, results = map_leaves(moved, (step.kwargs, step.results))
                call = replace(step, args=args, kwargs=kwargs, results=results, after=after)
                # Its operands may now lie anywhere inside other buffers, with no room for padding.
                self.steps.append(replace(call, exact=step.exact | symbols_used([it.layout for it in call.tensors])))
        awaited = {earlier for step in plan.steps for earlier in step.after}
        self.ends = tuple(first + i for i in range(len(plan.steps)) if i not in awaited) or self.ends
