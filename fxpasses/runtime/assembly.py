"""Writes the Script for a split graph and the programs of its capturable partitions."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxpasses.codegen.errors import CompileError
from fxpasses.codegen.ir.program import Buffer, Program, View, span
from fxpasses.codegen.ir.sizes import Size, distance_of, size_of
from fxpasses.ops.facts import is_view_op
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.runtime.boundary import Boundary
from fxpasses.runtime.script import Home, Op, Owned, Piece, Receive, Script, Show, Slot, Stage
from fxpasses.runtime.tensors import Layout, require_shape


@dataclass(frozen=True)
class _Place:
    root: int
    layout: Layout


def assemble(
    split: fx.GraphModule,
    programs: Mapping[str, Program],
    device: torch.device,
    boundary: Boundary,
    verify: bool = False,
) -> Script:
    """Partitions with no program run eagerly. So does a graph that was never split."""
    assembly = _Assembly(programs, boundary, verify, device)
    plan: Any = getattr(split, "plan", None)
    assembly.left_to_aten = (
        {each.name for each in plan.partitions if each.capturable} - set(programs) if plan else set()
    )
    inputs = split.graph.find_nodes(op="placeholder")
    slots = [Slot(assembly.new_slot()) for _ in inputs]
    for i, node in enumerate(inputs if boundary.is_backward else ()):
        kind = "The forward's saved tensor" if i in boundary.saved or i in boundary.static else "The gradient"
        assembly.unchecked[i] = f"{kind} {node.name}"
    results = [assembly.slot_of(value) for value in assembly.run(split, slots, "")]
    assembly.check_viewed(inputs)

    kept = {assembly.root_of(slot) for i, slot in enumerate(results) if i in boundary.kept}
    fresh = {assembly.root_of(slot) for i, slot in enumerate(results) if i not in boundary.kept}
    lent = {assembly.root_of(slot) for stage in assembly.stages if isinstance(stage, Op) for slot in stage.slots}

    def home(root: int) -> Home:
        kept_as: Home = "gradient" if boundary.is_backward else "saved"
        return "fresh" if root in fresh else kept_as if root in kept else "lent" if root in lent else "arena"

    owned = {root: Owned(layout, nbytes, home(root)) for root, (layout, nbytes) in assembly.owned.items()}
    stages, symbols = tuple(assembly.stages), _find_symbols(inputs, assembly.symbols)
    dead = _dead_slots(stages, {*results, *assembly.constants, *assembly.sizes})
    eager = assemble(split, {}, device, boundary) if boundary.is_backward and programs else None
    return Script(
        device, len(inputs), stages, dead, tuple(results), assembly.constants, assembly.sizes, symbols, owned,
        boundary.static, boundary.saved, tuple(assembly.received), eager,
    )  # fmt: skip


class _Assembly:
    """A value is a Slot, a _Place, a symbolic number or a constant."""

    def __init__(self, programs: Mapping[str, Program], boundary: Boundary, verify: bool, device: torch.device) -> None:
        self.programs, self.boundary, self.verify, self.device = programs, boundary, verify, device
        self.left_to_aten: set[str] = set()  # capturable partitions with no program
        self.slots = 0
        self.stages: list[Stage] = []
        self.constants: dict[int, Any] = {}
        self.sizes: dict[int, Any] = {}
        self.symbols: set[str] = set()
        self.owned: dict[int, tuple[Layout, Size]] = {}
        self.shown: dict[int, tuple[_Place, int]] = {}  # by the place's identity, since two views may look alike
        self.roots: dict[int, int] = {}
        self.origins: dict[int, str] = {}  # of the tensors whose layout has not been checked
        self.unchecked: dict[int, str] = {}  # the same for inputs, which are checked before anything runs
        self.received: list[Receive] = []
        self.late: list[Receive] = []  # held back until the op's tuple of results, which is a holder too, is gone
        self.partition = ""

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def root_of(self, slot: int) -> int:
        return self.roots.get(slot, slot)

    def slot_of(self, value: Any) -> int:
        if isinstance(value, Slot):
            return value.index
        if isinstance(value, _Place):
            if id(value) not in self.shown:
                slot = self.new_slot()
                self.shown[id(value)], self.roots[slot] = (value, slot), value.root
                self.stages.append(Show(self.partition, slot, value.root, value.layout))
            return self.shown[id(value)][1]
        slot = self.new_slot()
        (self.sizes if isinstance(value, sympy.Basic) else self.constants)[slot] = value
        return slot

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], partition: str) -> list[Any]:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.target is not operator.getitem:
                self.stages += self.late
                self.late = []
            args, kwargs = map_leaves(
                lambda x: values[x] if isinstance(x, fx.Node) else x, (node.args, dict(node.kwargs))
            )
            if node.op == "output":
                return list(leaves(args))
            if node.op == "get_attr":
                values[node] = Slot(self.slot_of(operator.attrgetter(node.target)(module)))
            elif node.op == "call_module":
                inner: Any = module.get_submodule(node.target)
                self.partition = node.target
                if node.target in self.left_to_aten:
                    self.check_shapes(inner, args)
                values[node] = (
                    self.piece(inner, args) if node.target in self.programs else self.run(inner, args, node.target)
                )
            elif node.target is operator.getitem and isinstance(args[0], list):
                values[node] = args[0][args[1]]
            elif node.op != "placeholder":
                values[node] = self.op(node, args, kwargs, partition)
        raise AssertionError("the graph has no output")

    def op(self, node: fx.Node, args: Any, kwargs: Any, partition: str) -> Slot:
        def argument(value: Any) -> Any:
            return Slot(self.slot_of(value)) if isinstance(value, _Place | sympy.Basic) else value

        args, kwargs = map_leaves(argument, (args, kwargs))
        target = operator.methodcaller(node.target) if isinstance(node.target, str) else node.target
        result = self.new_slot()
        self.stages.append(Op(partition, target, args, kwargs, result))
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        self.origins[result] = op_name(source.target)
        if node.name in self.boundary.read_late:
            self.late.append(Receive(partition, result, self.origins[result], None))
        return Slot(result)

    def check_shapes(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """ATen takes any strides, but the trace has built the sizes that custom ops' fakes gave into later ops."""
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            origin = self.origins.pop(value.index, "") if isinstance(value, Slot) else ""
            if "::" in origin and not origin.startswith("aten::") and isinstance(fake := node.meta.get("val"), Tensor):
                sizes = [size if isinstance(size, int) else None for size in fake.shape]
                self.stages.append(Op(self.partition, require_shape, (value, sizes, origin), {}, self.new_slot()))

    def check_viewed(self, inputs: Sequence[fx.Node]) -> None:
        """A view that ATen takes of an input holds only for the strides that were traced."""
        viewed = {stage.slots[0] for stage in self.stages if isinstance(stage, Op) and is_view_op(stage.target)}
        slots = sorted(viewed & self.unchecked.keys())
        given = _symbol_places(inputs) if slots else {}
        for slot in slots:
            fake = inputs[slot].meta.get("val")
            if not (isinstance(fake, Tensor) and fake.layout == torch.strided and fake.device == self.device):
                continue
            if (symbols := _symbols_in(fake)) <= given.keys():
                sizes = tuple(map(size_of, fake.shape))
                strides = tuple(distance_of(stride, sizes) for stride in fake.stride())
                layout = Layout(fake.dtype, sizes, strides, 0, fake.is_conj(), fake.is_neg())
                self.received.append(Receive("", slot, self.unchecked.pop(slot), layout))
                self.symbols |= symbols

    def piece(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        program = self.programs[self.partition]
        self.symbols |= symbols_of(module.graph)
        places: dict[Buffer, tuple[int, Size]] = {}
        for view, value in zip(program.inputs, inputs, strict=True):
            if view is None:
                continue
            places[view.buffer] = (value.root, value.layout.offset) if isinstance(value, _Place) else (value.index, 0)
            for origins, checks in ((self.origins, self.stages), (self.unchecked, self.received)):
                if isinstance(value, Slot) and value.index in origins:
                    checks.append(Receive(self.partition, value.index, origins.pop(value.index), Layout.of(view)))

        outputs = []
        for view in program.outputs:
            if not isinstance(view, View):
                outputs.append(view)
            elif view.buffer in places:
                root, start = places[view.buffer]
                outputs.append(_Place(root, Layout.of(view, start)))
            else:
                root, buffer, layout = self.new_slot(), view.buffer, Layout.of(view)
                spans_it = (
                    layout == Layout(buffer.dtype, view.sizes, view.strides)
                    and span(view.sizes, view.strides) == buffer.numel
                )
                self.owned[root] = layout if spans_it else Layout(buffer.dtype, (buffer.numel,), (1,)), buffer.nbytes
                places[buffer] = root, 0
                outputs.append(Slot(root) if spans_it else _Place(root, layout))
        reference = assemble(module, {}, self.device, Boundary()) if self.verify else None
        self.stages.append(Piece(self.partition, program, places, reference))
        return outputs


def _numbers(fake: Any) -> list[tuple[str, int, Any]]:
    if isinstance(fake, Tensor) and fake.layout == torch.strided:
        return [(kind, *entry) for kind in ("size", "stride") for entry in enumerate(getattr(fake, kind)())]
    return [("value", 0, fake)]


def _symbols_in(fakes: Any) -> set[str]:
    numbers = (size_of(n) for fake in leaves(fakes) for _, _, n in _numbers(fake))
    return {symbol.name for number in numbers if isinstance(number, sympy.Basic) for symbol in number.free_symbols}  # type: ignore[attr-defined]


def symbols_of(graph: fx.Graph) -> set[str]:
    return _symbols_in([node.meta.get("val") for node in graph.nodes])


def _symbol_places(inputs: Sequence[fx.Node]) -> dict[str, tuple[int, str, int]]:
    found: dict[str, tuple[int, str, int]] = {}
    for i, node in enumerate(inputs):
        for kind, dim, number in _numbers(node.meta.get("val")):
            if isinstance(symbol := size_of(number), sympy.Symbol):
                found.setdefault(symbol.name, (i, kind, dim))
    return found


def _find_symbols(inputs: Sequence[fx.Node], wanted: set[str]) -> dict[str, tuple[int, str, int]]:
    found = _symbol_places(inputs) if wanted else {}
    if missing := wanted - set(found):
        raise CompileError(f"no input of the graph gives the value of {', '.join(sorted(missing))}")
    return {name: place for name, place in found.items() if name in wanted}


def _dead_slots(stages: Sequence[Stage], lasting: set[int]) -> tuple[tuple[int, ...], ...]:
    seen, dead = set(lasting), []
    for stage in reversed(stages):
        dead.append(tuple(slot for slot in dict.fromkeys(stage.slots) if slot not in seen))
        seen.update(stage.slots)
    return tuple(reversed(dead))
