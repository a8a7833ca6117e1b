"""Writes the Executable for a split graph and the launch plans of its capturable partitions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.codegen.ir.sizes import as_number
from fxpasses.compiler.boundary import Boundary
from fxpasses.compiler.pools import with_pools
from fxpasses.compiler.signature import Signature, symbols_in, symbols_of
from fxpasses.executable.definition import Allocation, Executable, Home
from fxpasses.executable.formulas import Formula, Number, plus, symbols_used
from fxpasses.executable.layouts import Layout
from fxpasses.executable.literals import Opaque, callee_of, literal, resolve
from fxpasses.executable.plans import BufferSpec, LaunchPlan, TensorRef
from fxpasses.executable.stages import (
    CallOp,
    CheckLayout,
    CheckShape,
    CopyIfHeld,
    HostStep,
    MakeView,
    RunPlan,
    Stage,
    ValueRef,
)
from fxpasses.executable.target import Target
from fxpasses.ops.facts import is_view_op
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.partition.plan import Plan


@dataclass(frozen=True)
class _Place:
    root: int
    layout: Layout


def assemble(
    split: fx.GraphModule,
    plans: Mapping[str, LaunchPlan],
    device: torch.device,
    boundary: Boundary,
    target: Target | None = None,
    verify: bool = False,
) -> Executable:
    """Partitions with no launch plan run eagerly. So does a graph that was never split."""
    cuts: Plan = getattr(split, "plan", Plan(()))
    signature, assembly = Signature(split.graph), _Assembly(cuts, plans, boundary)
    inputs = [ValueRef(assembly.new_value()) for _ in signature.nodes]
    for i, node in enumerate(signature.nodes if boundary.kind == "backward" else ()):
        what = "The forward's saved tensor" if i in boundary.saved or i in boundary.static else "The gradient"
        assembly.unchecked[i] = f"{what} {node.name}"
    returned = assembly.run(split, inputs)
    assembly.end_stage("ops")
    results = [assembly.value_of(value) for value in returned]
    assembly.end_stage("outputs")
    assembly.check_viewed(signature, device)

    lines: dict[str, str] = {}
    for info in (info for partition in cuts.partitions for info in partition.nodes if info.source):
        lines.setdefault(info.op, str(info.source))
    submodules: dict[str, Any] = {name: split.get_submodule(name) for name in plans if verify}
    has_fallback = boundary.kind == "backward" and plans and not assembly.is_whole
    executable = Executable(
        kind=boundary.kind,
        device=device,
        inputs=signature.inputs(boundary, {value.name for value in cuts.inputs if value.mutated}),
        outputs=signature.outputs(results),
        symbols=signature.with_needs(assembly.needed),
        constants=assembly.constants,
        buffers=assembly.buffers(results),
        stages=tuple(assembly.stages),
        checks=tuple(assembly.checks),
        fallback=assemble(split, {}, device, boundary) if has_fallback else None,
        references={name: assemble(module, {}, device, Boundary()) for name, module in submodules.items()},
        lines=lines,
        target=target if plans else None,
    )
    return with_pools(executable)


class _Assembly:
    """What a node stands for is a ValueRef, a _Place, a formula, a constant, or a list of these."""

    def __init__(self, cuts: Plan, plans: Mapping[str, LaunchPlan], boundary: Boundary) -> None:
        self.partitions = {partition.name: partition for partition in cuts.partitions}
        self.plans, self.boundary = plans, boundary
        self.is_whole = not all(self.partitions[name].capturable for name in plans)
        self.new_value = itertools.count().__next__
        self.stages: list[Stage] = []
        self.steps: list[HostStep] = []  # of the stage at hand
        self.constants: dict[int, Any] = {}
        self.needed: set[str] = set()
        self.made: dict[int, BufferSpec] = {}
        self.views: dict[int, tuple[_Place, int]] = {}  # by the place's identity, since two views may look alike
        self.origins: dict[int, str] = {}  # of the tensors whose layout has not been checked
        self.unchecked: dict[int, str] = {}  # the same for inputs, which are checked before anything runs
        self.checks: list[CheckLayout] = []
        self.late: list[CopyIfHeld] = []  # held back until the op's tuple of results, which is a holder too, is gone

    def end_stage(self, name: str) -> None:
        partition = self.partitions.get(name)
        reasons = tuple(map(str, partition.reasons)) if partition and partition.is_cut else ()
        if self.steps:
            kind: Any = "captured" if name in self.plans else "cut" if reasons else "host"
            self.stages.append(Stage(name, kind, tuple(self.steps), reasons))
        self.steps = []

    def value_of(self, value: Any) -> int:
        if isinstance(value, ValueRef):
            return value.index
        if isinstance(value, _Place):
            if id(value) not in self.views:
                self.views[id(value)] = value, self.new_value()
                self.steps.append(MakeView(self.views[id(value)][1], value.root, value.layout))
            return self.views[id(value)][1]
        index = self.new_value()
        self.constants[index] = value if isinstance(value, Opaque) else literal(value)
        return index

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.target is not operator.getitem:
                self.steps += self.late
                self.late = []
            args, kwargs = map_leaves(
                lambda x: values[x] if isinstance(x, fx.Node) else literal(as_number(x)), (node.args, dict(node.kwargs))
            )
            if node.op == "output":
                return list(leaves(args))
            if node.op == "get_attr":
                values[node] = ValueRef(self.value_of(operator.attrgetter(node.target)(module)))
            elif node.op == "call_module":
                values[node] = self.partition(node.target, module.get_submodule(node.target), args)
            elif node.target is operator.getitem and isinstance(args[0], list):
                values[node] = args[0][args[1]]
            elif node.op != "placeholder":
                values[node] = self.op(node, args, kwargs)
        raise AssertionError("the graph has no output")

    def partition(self, name: str, module: Any, inputs: Sequence[Any]) -> list[Any]:
        if name in self.plans:
            self.needed |= symbols_of(module.graph).keys()
            outputs = self.launch(self.plans[name], inputs)
        else:
            if self.partitions[name].capturable:
                self.check_shapes(module, inputs)
            outputs = self.run(module, inputs)
        self.end_stage(name)
        return outputs

    def op(self, node: fx.Node, args: Any, kwargs: Any) -> ValueRef:
        def argument(value: Any) -> Any:
            return ValueRef(self.value_of(value)) if isinstance(value, _Place | Formula) else value

        args, kwargs = map_leaves(argument, (args, kwargs))
        target = operator.methodcaller(node.target) if isinstance(node.target, str) else node.target
        result = self.new_value()
        self.steps.append(CallOp(callee_of(target), args, kwargs, result))
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        self.origins[result] = op_name(source.target)
        if node.name in self.boundary.read_late:
            self.late.append(CopyIfHeld(result))
        return ValueRef(result)

    def launch(self, plan: LaunchPlan, inputs: Sequence[Any]) -> list[Any]:
        places: dict[int, tuple[int, Number]] = {}
        given: dict[int, tuple[int, Number]] = {}
        for ref, value in zip(plan.inputs, inputs, strict=True):
            if not isinstance(ref, TensorRef):
                continue
            given[ref.buffer] = (value.root, value.layout.offset) if isinstance(value, _Place) else (value.index, 0)
            places[ref.buffer] = (self.value_of(value), 0) if self.slides(value) else given[ref.buffer]
            if isinstance(value, ValueRef) and value.index in self.origins:
                self.steps.append(CheckLayout(value.index, self.origins.pop(value.index), ref.layout))
            if isinstance(value, ValueRef) and value.index in self.unchecked:
                self.checks.append(CheckLayout(value.index, self.unchecked.pop(value.index), ref.layout))

        outputs = []
        for ref in plan.outputs:
            if not isinstance(ref, TensorRef):
                outputs.append(ref)
            elif ref.buffer in places:
                root, start = given.get(ref.buffer) or places[ref.buffer]
                outputs.append(_Place(root, ref.layout._replace(offset=plus(start, ref.layout.offset))))
            else:
                root = self.new_value()
                self.made[root], places[ref.buffer] = plan.buffers[ref.buffer], (root, 0)
                outputs.append(ValueRef(root) if ref.layout == self.made[root].layout else _Place(root, ref.layout))
        self.steps.append(RunPlan(plan, places))
        return outputs

    def slides(self, value: Any) -> bool:
        """Whether it is a place that moves with the sizes. It is passed as a view, which recordings follow.

        In a whole form no view can be taken of our own roots, since one graph both makes and reads them.
        """
        moves = isinstance(value, _Place) and bool(symbols_used(value.layout.offset))
        return moves and not (self.is_whole and value.root in self.made)

    def check_shapes(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            origin = self.origins.pop(value.index, "") if isinstance(value, ValueRef) else ""
            if "::" in origin and not origin.startswith("aten::") and isinstance(fake := node.meta.get("val"), Tensor):
                sizes = tuple(size if isinstance(size, int) else None for size in fake.shape)
                self.steps.append(CheckShape(value.index, origin, sizes))

    def ops(self) -> list[CallOp]:
        return [step for stage in self.stages for step in stage.steps if isinstance(step, CallOp)]

    def check_viewed(self, signature: Signature, device: torch.device) -> None:
        """A view that ATen takes of an input holds only for the strides that were traced."""
        viewed = {op.values[0] for op in self.ops() if op.values[0] in self.unchecked and is_view_op(resolve(op.op))}
        for index in sorted(viewed):
            fake = signature.nodes[index].meta.get("val")
            if (traced := signature.type_of(fake)) and traced.device == device:
                self.checks.append(CheckLayout(index, self.unchecked.pop(index), traced.layout))
                self.needed |= symbols_in(fake).keys()

    def buffers(self, results: Sequence[int]) -> dict[int, Allocation]:
        roots = {value: place.root for place, value in self.views.values()}
        homes: dict[int, Home] = {roots.get(value, value): "shared" for op in self.ops() for value in op.values}
        kept: Home = "gradient" if self.boundary.kind == "backward" else "saved"
        homes |= {roots.get(value, value): kept for i, value in enumerate(results) if i in self.boundary.kept}
        homes |= {roots.get(value, value): "escaping" for i, value in enumerate(results) if i not in self.boundary.kept}
        return {root: Allocation(it.layout, it.nbytes, homes.get(root, "private")) for root, it in self.made.items()}
