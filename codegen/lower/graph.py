"""Walks an ATen graph: views cost nothing, ops with a rule become formulas, and the rest are library calls."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fxpasses.codegen.ir.buffers import Buffer, is_disjoint, span
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.ir.sizes import Size, distance_of, hint, normal, quotient, size_of
from fxpasses.codegen.ir.steps import Call, View
from fxpasses.codegen.ir.values import DTYPES, FLOAT8S
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.convolutions import writing_in_place
from fxpasses.codegen.lower.rules import HIGHER_ORDER_RULES, RULES, NotGenerated, aten
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.compat.symbolic_sizes import floor_div, is_symbolic
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.errors import CompileError
from fxpasses.executable.plans import Role
from fxpasses.executable.target import Target
from fxpasses.ops.facts import OpCall, is_builtin, is_view_op, op_facts
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.ops.tables import TAKING_FP8

_SCATTERS = {
    *(aten.index_put.default, aten._unsafe_index_put.default, aten.index_add.default, aten.index_copy.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
}
_SMALL_BYTES = 1 << 20


def lower(graph: fx.Graph, target: Target, deterministic: bool) -> Program[LoweredStep]:
    lowering = Lowering(graph, Builder(target, deterministic))
    for node in graph.nodes:
        try:
            lowering.visit(node)
        except Exception as error:
            where = f"\n{node.stack_trace}" if node.stack_trace else ""
            raise CompileError(f"fxpasses could not lower {node.format_node()}: {error!r}{where}") from error
        lowering.builder.position += node.op.startswith("call_")
    return Program(tuple(lowering.inputs), lowering.outputs, tuple(lowering.builder.steps))


def obstacle_to(node: fx.Node) -> str | None:
    """Why a higher-order op that has a rule cannot be lowered, if it cannot."""
    lowering = Lowering(fx.Graph(), Builder(Target("cpu", "no card"), torch.are_deterministic_algorithms_enabled()))
    for source in node.all_input_nodes:
        fake = source.meta.get("val")
        if isinstance(fake, torch.Tensor):
            lowering.values[source] = lowering.input(fake)
        elif source.op == "get_attr":
            lowering.visit(source)
        else:
            lowering.values[source] = size_of(fake)
    try:
        lowering.visit(node)
    except NotGenerated as reason:
        return str(reason)
    return None


class Lowering:
    def __init__(self, graph: fx.Graph, builder: Builder) -> None:
        self.builder = builder
        self.values: dict[fx.Node, Any] = {}
        self.inputs: list[View | Size | None] = []
        self.outputs: tuple[Any, ...] = ()
        self.first_input: dict[int, Buffer] = {}
        self.makers: dict[Buffer, int] = {}  # the step that allocates each library call's result
        self.readers, self.wanted_whole = _count_readers(graph)

    def visit(self, node: fx.Node) -> None:
        fake = node.meta.get("val")
        args, kwargs = map_leaves(self.argument, (node.args, dict(node.kwargs)))
        self.builder.begin(node.name, _short_name(node.target))
        value: Any
        if node.op == "output":
            self.outputs = self.finish(list(leaves(args)))
            return
        if node.op == "placeholder":
            value = self.input(fake) if isinstance(fake, torch.Tensor) else size_of(fake)
            self.inputs.append(value)
        elif node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(node.graph.owning_module)
        elif node.target is operator.getitem:
            value = args[0][args[1]]
        elif is_symbolic(fake) or isinstance(fake, int | float):
            value = size_of(fake)
        elif is_view_op(node.target):
            source = node.all_input_nodes[0].meta["val"]
            value = map_leaves(lambda result: self.view(args[0], source, result), fake)
        else:
            value = self.by_rule(node, fake, args, kwargs)
            if value is NotImplemented:
                value = self.library_call(node, fake, args, kwargs)
        self.values[node] = value
        if isinstance(value, View):
            if node in self.wanted_whole:
                self.builder.store(value)
            elif self.readers[node] > 1:
                self.builder.share(value)

    def argument(self, value: Any) -> Any:
        return self.values[value] if isinstance(value, fx.Node) else size_of(value)

    def fresh(self, fake: Any, role: Role) -> Any:
        if not isinstance(fake, torch.Tensor):
            return None
        sizes = _sizes(fake.shape)
        view = self.builder.allocate(sizes, fake.dtype, [distance_of(n, sizes) for n in fake.stride()], role)
        return replace(view, conjugated=fake.is_conj(), negated=fake.is_neg())

    def input(self, fake: torch.Tensor) -> View:
        view = self.fresh(fake, "input")
        first = self.first_input.setdefault(storage_id(fake), view.buffer)
        view.buffer.alias_of = None if first is view.buffer else first
        return view

    def view(self, base: View, source: torch.Tensor, fake: torch.Tensor) -> View:
        """Any view op at all: torch has already worked out its sizes and strides."""
        if fake.dtype != base.dtype:
            self.builder.prepare_write(base)  # its formula and its store are no longer of the type that is read
        distance = partial(distance_of, sizes=base.buffer.sizes or ())
        start = normal((base.offset - distance(source.storage_offset())) * base.dtype.itemsize)
        whole = quotient(start, fake.dtype.itemsize)
        shift = floor_div(start, fake.dtype.itemsize) if whole is None else whole
        offset = normal(shift + distance(fake.storage_offset()))
        sizes, strides = _sizes(fake.shape), tuple(map(distance, fake.stride()))
        return View(base.buffer, fake.dtype, sizes, strides, offset, fake.is_conj(), fake.is_neg())

    def by_rule(self, node: fx.Node, fake: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in HIGHER_ORDER_RULES:
            results = map_leaves(lambda result: self.fresh(result, "scratch"), fake)
            HIGHER_ORDER_RULES[node.target.name()](self.builder, results, *args, **kwargs)
            return results
        rule = RULES.get(node.target) if isinstance(node.target, OpOverload) else None
        if rule is None:
            return NotImplemented
        if node.target is aten.as_strided_scatter.default:
            args, kwargs = _with_relative_offset(node, args, kwargs), {}
        in_place = bool(op_facts(node.target).written)
        out = args[0] if in_place else map_leaves(lambda result: self.fresh(result, "scratch"), fake)
        if node.target is aten.copy.default and all(_scatters(user, node) for user in node.users):
            out = self.builder.allocate(out.sizes, out.dtype)  # with a slice's gaps, it could not stay a formula
        given = list(leaves((args, kwargs)))
        views = [view for view in (*given, *leaves(out)) if isinstance(view, View)]
        takes_fp8 = self.builder.target.fp8 and op_facts(node.target).name in TAKING_FP8
        dtypes = (*DTYPES, *FLOAT8S) if takes_fp8 else DTYPES
        if any(view.dtype not in dtypes or view.conjugated or view.negated for view in views):
            return NotImplemented
        if any(isinstance(value, complex) for value in given):
            return NotImplemented
        if all(view.numel == 0 for view in leaves(out) if view is not None):
            return out
        # A scatter may refuse to work in place, which it does before it has changed anything.
        for destination in [args[0], out] if self.may_overwrite_base(node, args, out) else [out]:
            if rule(self.builder, destination, *args, **kwargs) is not NotImplemented:
                return destination
        return NotImplemented

    def may_overwrite_base(self, node: fx.Node, args: Any, out: Any) -> bool:
        """Whether this is a scatter into a stored tensor of ours that nothing else reads."""
        if node.target not in _SCATTERS:
            return False
        source, base = node.all_input_nodes[0], args[0]
        made_here = source.target in RULES and not op_facts(source.target).written
        alone = made_here and self.readers[source] == 1 and base.buffer.role == "scratch"
        return alone and not self.builder.is_pending(base) and replace(base, buffer=out.buffer) == out

    def library_call(self, node: fx.Node, fake: Any, args: Any, kwargs: Any) -> Any:
        target = node.target
        given = [view for view in leaves((args, kwargs)) if isinstance(view, View)]
        call = OpCall(target, args, kwargs) if isinstance(target, OpOverload) else None
        # A user's Triton kernel may write any tensor that it is given.
        mutated = [view for view in leaves(call.written()) if isinstance(view, View)] if call else given
        for view in given:
            self.builder.store(view)
        for view in mutated:
            self.builder.prepare_write(view)
        aliases = {
            storage_id(source.meta["val"]): source
            for source in node.all_input_nodes
            if isinstance(source.meta.get("val"), torch.Tensor) and call and call.facts.aliased
        }
        allocated: list[View | None] = []

        def result(fake: Any) -> Any:
            source = aliases.get(storage_id(fake)) if isinstance(fake, torch.Tensor) else None
            allocated.append(None if source else self.fresh(fake, "result"))
            if source:
                return self.view(self.values[source], source.meta["val"], fake)
            return allocated[-1] or size_of(fake)

        value = map_leaves(result, fake)
        opaque, random = not is_builtin(target), call is not None and call.draws()
        written = tuple(view.buffer for view in mutated)
        self.makers |= {view.buffer: len(self.builder.steps) for view in allocated if view}
        origin = node.name, tuple(self.builder.ops)
        self.builder.steps.append(Call(target, args, kwargs, tuple(allocated), written, opaque, random, *origin))
        return value

    def finish(self, outputs: list[Any]) -> tuple[Any, ...]:
        """Gives each output that is not a view of an input a buffer that the caller provides."""
        builder = self.builder
        by_buffer: dict[Buffer, dict[View, None]] = {}
        for view in outputs:
            if isinstance(view, View) and view.buffer.role != "input":
                by_buffer.setdefault(view.buffer, {})[view] = None
        moved: dict[View, View] = {}
        for buffer, (first, *others) in by_buffer.items():
            builder.begin(buffer.name, "aten::clone.default")
            if not others and self.is_better_alone(first):
                # Only the part that leaves is stored, so that the rest can stay in registers.
                extent = normal(first.offset + span(first.sizes, first.strides))
                part = Buffer(buffer.name, "output", first.dtype, extent, sizes=first.sizes)
                moved[first] = replace(first, buffer=part)
                builder.store(builder.define(moved[first], lambda at, first=first: builder.read(first, at)))  # type: ignore[misc]
            elif buffer.role == "result" and not self.can_be_given(buffer):
                copy = builder.copy_bits(buffer, "output")
                moved.update({view: replace(view, buffer=copy) for view in (first, *others)})
            else:
                builder.store(first).buffer.role = "output"
        return tuple(moved.get(view, view) if isinstance(view, View) else view for view in outputs)

    def can_be_given(self, buffer: Buffer) -> bool:
        """Has the call that would allocate the buffer write to it instead, if there is such a form of the call."""
        steps = self.builder.steps
        if call := writing_in_place(steps[self.makers[buffer]]):  # type: ignore[arg-type]
            steps[self.makers[buffer]] = call
        return call is not None

    def is_better_alone(self, view: View) -> bool:
        whole = hint(view.buffer.nbytes)
        if view.buffer.rewritten or view.buffer.role == "result" or view.dtype not in DTYPES:
            return False
        if not 0 < hint(view.numel) * view.dtype.itemsize < whole or not is_disjoint(view.sizes, view.strides):
            return False
        return self.builder.is_pending(view) or whole <= _SMALL_BYTES


def _scatters(user: fx.Node, source: fx.Node) -> bool:
    return user.target in (aten.slice_scatter.default, aten.select_scatter.default) and user.args[0] is not source


def _with_relative_offset(node: fx.Node, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """The op counts its offset from the start of the base's storage, of which a View knows nothing."""
    *others, offset = OpCall(aten.as_strided_scatter.default, args, kwargs).by_name().values()
    start = size_of(node.all_input_nodes[0].meta["val"].storage_offset())
    return *others, 0 if offset is None else normal(offset - start)


def _sizes(values: Any) -> tuple[Any, ...]:
    return tuple(map(size_of, values))


def _count_readers(graph: fx.Graph) -> tuple[Counter[fx.Node], set[fx.Node]]:
    """How many ops read each tensor through any view, and which tensors will have to be stored anyway."""
    readers: Counter[fx.Node] = Counter()
    stored: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        for user in node.users:
            if is_view_op(user.target) or _is_item_of_view(user):
                readers[node] += readers[user]
                if user in stored and _numel(user) >= _numel(node):
                    stored.add(node)
            elif not is_symbolic(user.meta.get("val")):
                readers[node] += 1
                if user.target not in RULES and user.target is not operator.getitem:
                    stored.add(node)
    # A view is stored by way of its base, and only if it covers all of it.
    return readers, {node for node in stored if not is_view_op(node.target) and not _is_item_of_view(node)}


def _is_item_of_view(node: fx.Node) -> bool:
    return node.target is operator.getitem and is_view_op(node.all_input_nodes[0].target)


def _numel(node: fx.Node) -> int:
    fake = node.meta.get("val")
    return hint(size_of(fake.numel())) if isinstance(fake, torch.Tensor) else 0


def _short_name(target: Any) -> str:
    return op_name(target) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))
