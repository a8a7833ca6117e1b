"""Run AOTAutograd on Dynamo's graph, and hand each ATen graph to the caller's compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor, fx

from fxpasses.compat.aot_autograd import run_aot_autograd
from fxpasses.compat.aot_cache import Receipt, boxed, can_store_traces
from fxpasses.compat.aot_metadata import (
    argument_behind,
    autocast_dtypes,
    direct_call_writes,
    donate_nothing,
    dynamic_outputs,
    is_static,
    mark_dynamic,
    outputs_rebuilt_from_inputs,
    takes_arguments_as_given,
    written_inputs,
)
from fxpasses.compat.autograd_function import streamlined_apply
from fxpasses.compat.dynamo_backends import flatten_graph_inputs
from fxpasses.compat.fake_tensors import unset_fake_temporarily
from fxpasses.compat.fx_modules import is_marked_static
from fxpasses.compat.operators import is_triton_op
from fxpasses.compat.symbolic_sizes import has_unbacked_symbols
from fxpasses.compat.tensor_internals import functorch_is_active
from fxpasses.executable.definition import GraphKind
from fxpasses.frontend import composites, named_ops, overlap, unusual, writes
from fxpasses.frontend.graph_cache import GraphCache, TraceEntries, entries_for
from fxpasses.frontend.saved import name_in_backward
from fxpasses.graphs.nodes import REBUILT_OUTPUTS, VARYING_FLOAT, is_opaque, storages, value
from fxpasses.ops.cuts import CutSet

Compiled = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class AtenGraph:
    """One graph to compile. The sets hold positions among its placeholders or outputs."""

    gm: fx.GraphModule
    kind: GraphKind
    # Parameters, buffers, tensors marked static, and saved views of them. Nothing guards their addresses.
    static_inputs: frozenset[int] = frozenset()
    saved_inputs: frozenset[int] = frozenset()  # of a backward: the other tensors that the forward saved
    internal_outputs: frozenset[int] = frozenset()  # of a forward: tensors whose memory only the backward sees
    expendable_inputs: frozenset[int] = frozenset()  # of a backward: those of them that no opaque op made


def trace(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    cuts: CutSet,
    decompositions: Mapping[Any, Callable[..., Any]],
    prepare: Callable[[fx.GraphModule], None],
    prepare_joint: Callable[[fx.GraphModule], None],
    compile_graph: Callable[[AtenGraph], Compiled],
    cache: GraphCache | None = None,
    eager_backward: bool = False,
) -> Callable[..., Any]:
    """The function for a Dynamo backend to return.

    `prepare` may change Dynamo's graph, and `prepare_joint` the graph of a forward with its backward.
    `compile_graph` runs outside fake mode. Its result takes one list of arguments, which it may clear, and returns a
    list. A backward is compiled when it first runs, unless `eager_backward` is set or it has symbolic sizes.
    """
    if any(isinstance(argument, (list, tuple, dict)) for argument in example_inputs):  # from compiled autograd
        again = functools.partial(
            trace,
            cuts=cuts,
            decompositions=decompositions,
            prepare=prepare,
            prepare_joint=prepare_joint,
            compile_graph=compile_graph,
        )
        return flatten_graph_inputs(gm, example_inputs, again)

    static: frozenset[int] = frozenset()
    floats: dict[int | None, torch.SymFloat] = {}
    if isinstance(gm, fx.GraphModule):
        if eager := unusual.eager_if_it_moves_memory(gm):
            return eager
        prepare(gm)
        inputs = enumerate(zip(gm.graph.find_nodes(op="placeholder"), example_inputs))
        static = frozenset(i for i, (n, x) in inputs if is_marked_static(n) or isinstance(x, torch.nn.Parameter))
        floats = _varying_floats(gm)
    table = named_ops.sparing_named_ops(decompositions, cuts)
    cache = cache if cache and can_store_traces() else None
    can_save = not any(isinstance(x, Tensor) and x.is_inference() for x in example_inputs)
    entries = entries_for(cache, gm, example_inputs, table, sorted(static), can_save) if cache else None
    callbacks = _Callbacks(cuts, static, floats, len(example_inputs), prepare_joint, compile_graph, entries, can_save)
    with composites.as_in_eager(), writes.keeping_strides(), named_ops.protected(cuts):
        wrapped = run_aot_autograd(
            gm,
            example_inputs,
            {kind: functools.partial(callbacks.compile, kind) for kind in get_args(GraphKind)},
            entries=entries,
            eager_backward=eager_backward,
            inline_triton_ops=not any(map(is_triton_op, cuts.overloads)),
            partition_fn=callbacks.split,
            decompositions=unusual.sparing_sizes_from_data(table),
        )
    if cache and entries:
        if entries.error is not None:
            raise entries.error
        if entries.loaded and callbacks.first is None:
            callbacks.first = entries.loaded[0]
            callbacks.written, callbacks.direct_writes, callbacks.dynamic = entries.notes
            callbacks.trains = len(entries.loaded) > 1
            with unset_fake_temporarily():
                for compiled in entries.loaded:
                    cache.on_load(compiled)
    if not isinstance(gm, fx.GraphModule):
        return wrapped
    compiled = overlap.guarded(_leanest(wrapped, callbacks), gm, example_inputs, callbacks.written, static)
    return unusual.keeping_tangents(unusual.filling_zero_tensors(compiled, example_inputs), gm)


def _varying_floats(gm: fx.GraphModule) -> dict[int | None, torch.SymFloat]:
    """The Python floats that Dynamo passes in as tensors, by their positions."""
    inputs = enumerate(gm.graph.find_nodes(op="placeholder"))
    read = ((i, it.meta.get("example_value")) for i, node in inputs for it in node.users if it.target == "item")
    return {i: it for i, it in read if isinstance(it, torch.SymFloat) and not has_unbacked_symbols(it)}


def _leanest(wrapped: Callable[..., Any], callbacks: _Callbacks) -> Callable[..., Any]:
    if callbacks.first is None or callbacks.direct_writes is None:
        return wrapped
    # Dynamo guards on grad mode and autocast, which the wrappers would set around each call.
    if callbacks.trains:
        if not torch.is_grad_enabled():
            return wrapped
        return _marking(_direct_training(wrapped, callbacks.direct_writes), callbacks.dynamic)
    if torch.is_grad_enabled() or autocast_dtypes():
        return wrapped
    return _marking(_direct_call(callbacks.first, callbacks.direct_writes), callbacks.dynamic)


def _marking(direct: Callable[..., Any], dynamic: Sequence[tuple[int, set[int]]]) -> Callable[..., Any]:
    """The graph after a graph break then starts out symbolic too, as it does under AOTAutograd's wrappers."""

    def call(*args: Any) -> Any:
        outputs = direct(*args)
        for i, dims in dynamic:
            mark_dynamic(outputs[i], dims)
        return outputs

    return call if dynamic else direct


def _direct_call(compiled: Compiled, written: tuple[int, ...]) -> Callable[..., Any]:
    """One frame in the place of AOTAutograd's five, for the inference graphs that need none of their work."""
    increment_version = torch.autograd.graph.increment_version

    def call(*args: Any) -> Any:
        if written:  # autograd must learn of writes that kernels make behind its back
            increment_version([args[i] for i in written])
        return compiled(list(args))

    return call


def _direct_training(wrapped: Callable[..., Any], written: tuple[int, ...]) -> Callable[..., Any]:
    """The same for training. The first call goes through the wrappers, and shows the autograd.Function inside them."""
    increment_version = torch.autograd.graph.increment_version
    apply: Callable[..., Any] | None = None
    is_first = True

    def call(*args: Any) -> Any:
        nonlocal apply, is_first
        if apply is None or functorch_is_active():
            outputs = wrapped(*args)
            if is_first:
                is_first = False
                apply = streamlined_apply(args, outputs)
            return outputs
        if written:
            increment_version([args[i] for i in written])
        return apply(*args)

    return call


@dataclass
class _Callbacks:
    """AOTAutograd's callbacks for one Dynamo graph, and what the earlier ones tell the later."""

    cuts: CutSet
    static_arguments: frozenset[int]
    floats: Mapping[int | None, torch.SymFloat]
    argument_count: int
    prepare_joint: Callable[[fx.GraphModule], None]
    compile_graph: Callable[[AtenGraph], Compiled]
    entries: TraceEntries | None
    can_save_inputs: bool  # autograd refuses those that were made under inference_mode
    user_outputs: int = 0  # the forward's outputs after these are saved for the backward
    saved: frozenset[str] = frozenset()
    saved_static: frozenset[str] = frozenset()
    expendable: frozenset[str] = frozenset()
    first: Compiled | None = None
    trains: bool = False
    written: frozenset[int] | None = frozenset()
    direct_writes: tuple[int, ...] | None = None
    dynamic: tuple[tuple[int, set[int]], ...] = ()

    def split(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        self.user_outputs = options["num_fwd_outputs"]
        named_ops.restore_composites(joint)
        self.prepare_joint(joint)
        return named_ops.split_joint_graph(joint, inputs, self.cuts, self.can_save_inputs, **options)

    def compile(self, kind: GraphKind, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Compiled:
        named_ops.restore_composites(gm)
        graph = self._describe_backward(gm) if kind == "backward" else self._describe_forward(gm, kind)
        for i, node in enumerate(gm.graph.find_nodes(op="placeholder")):
            node.meta = {**node.meta, "static": i in graph.static_inputs}  # the two passes share the old dict
            # A backward is compiled too late to guard on one.
            if kind != "backward" and (number := self.floats.get(argument_behind(node))) is not None:
                node.meta[VARYING_FLOAT] = number
        if kind != "backward":
            self.written = written_inputs(self.argument_count)
            if takes_arguments_as_given(gm.graph, self.argument_count):
                self.direct_writes, self.dynamic = direct_call_writes(), dynamic_outputs()
        if self.entries:
            self.entries.inspect(gm)
            self.entries.notes = self.written, self.direct_writes, self.dynamic
        with unset_fake_temporarily():
            compiled = self.compile_graph(graph)
        if kind != "backward":
            self.first, self.trains = compiled, kind == "forward"
        receipt = Receipt(self.entries, compiled) if self.entries else None
        return boxed(compiled, backward=kind == "backward", receipt=receipt)

    def _describe_forward(self, gm: fx.GraphModule, kind: GraphKind) -> AtenGraph:
        inputs, output = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node()
        static = frozenset(i for i, node in enumerate(inputs) if is_static(node, self.static_arguments))
        output.meta[REBUILT_OUTPUTS] = outputs_rebuilt_from_inputs()
        if kind == "inference":
            return AtenGraph(gm, kind, static)
        donate_nothing()
        outputs: Any = output.args[0]
        saved = {
            i: node for i, node in enumerate(outputs) if i >= self.user_outputs and isinstance(value(node), Tensor)
        }
        weights = storages([value(inputs[i]) for i in static])
        visible = storages(value([inputs, outputs[: self.user_outputs]]))
        self.saved = frozenset(map(name_in_backward, saved.values()))
        self.saved_static = frozenset(node.name for node in saved.values() if storages(value(node)) <= weights)
        internal = frozenset(i for i, node in saved.items() if not storages(value(node)) & visible)
        foreign = storages(value([node for node in gm.graph.nodes if is_opaque(node, self.cuts)]))
        self.expendable = frozenset(
            name_in_backward(saved[i]) for i in internal if not storages(value(saved[i])) & foreign
        )
        return AtenGraph(gm, kind, static, internal_outputs=internal)

    def _describe_backward(self, gm: fx.GraphModule) -> AtenGraph:
        names = [node.name for node in gm.graph.find_nodes(op="placeholder")]
        static = frozenset(i for i, name in enumerate(names) if name in self.saved_static)
        saved = frozenset(i for i, name in enumerate(names) if name in self.saved)
        expendable = frozenset(i for i, name in enumerate(names) if name in self.expendable)
        return AtenGraph(gm, "backward", static, saved_inputs=saved - static, expendable_inputs=expendable)
