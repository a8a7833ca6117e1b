"""Runs one of the user's passes, and leaves a graph that the later stages can trust."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.eager_rules import is_dense
from fxpasses.compat.fake_tensors import FakeTensorMode
from fxpasses.compat.higher_order_ops import auto_functionalized_v2
from fxpasses.compat.operators import HigherOrderOperator, OpOverload, OpOverloadPacket, is_inlined
from fxpasses.compat.pattern_tracing import faking_constants
from fxpasses.compat.symbolic_sizes import is_symbolic, new_fake_mode
from fxpasses.diagnostics.records import PassInfo
from fxpasses.diagnostics.wording import first_line_of, plural
from fxpasses.errors import PassError
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, replace
from fxpasses.graphs.metadata import fake_modes, recompute, stale_nodes, stamps
from fxpasses.graphs.nodes import described, equal, same_strides, same_type, storages, value
from fxpasses.graphs.tracing import DIALECT, Dialect, insert, laid_out_as
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.passes.users.protocol import REWRITES, UserPass


def run_pass(each: UserPass, gm: fx.GraphModule, dialect: Dialect) -> list[PassInfo]:
    """Changes `gm` in place, and returns what there is to report."""
    graph = gm.graph
    mode, before = next(iter(fake_modes(graph)), None) or new_fake_mode(), stamps(graph)
    inputs = [(node, dict(node.meta)) for node in graph.find_nodes(op="placeholder")]
    outputs, output_meta = value(list(leaves(graph.output_node().args))), dict(graph.output_node().meta)
    arguments = {node: (node.target, value(_read_by_strides(node))) for node in graph.nodes}
    gm.meta |= {DIALECT: dialect, REWRITES: (rewrites := list[PassInfo]())}
    try:
        with _blaming(each, "raised"), faking_constants(mode):
            result = each.function(graph if each.takes_graph else gm)
    finally:
        del gm.meta[DIALECT], gm.meta[REWRITES]
    _adopt(each, gm, getattr(result, "graph_module", result))
    graph = gm.graph
    with _blaming(each, "left a graph that is not valid:"):
        graph.lint()
        for body in nodes.graphs_of(gm)[1:]:
            body.recompile()
        _restore_inputs(graph, inputs)
        graph.output_node().meta.update(output_meta)
    with faking_constants(mode):
        for node in stale_nodes(graph, before):
            with _blaming(each, f"left the node {node.name}, a call of {op_name(node.target)}, which fails:"):
                _keep_strides(node, *arguments.get(node, (None, None)), mode)
                _settle(node, dialect, mode)
        with _blaming(each, "changed the graph's results:"):
            _restore_outputs(graph, outputs, mode)
    return rewrites or [PassInfo(each.name)]


@contextmanager
def _blaming(each: UserPass, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = f"{type(error).__name__}: " if what == "raised" else ""
        raise PassError(f"The pass {each.name} {what} {kind}{first_line_of(error)}") from error


def _adopt(each: UserPass, gm: fx.GraphModule, result: Any) -> None:
    """Takes over a new graph, if the pass made one. Others return nothing, or whether and how often they matched."""
    graph = result.graph if isinstance(result, fx.GraphModule) else result
    if not isinstance(graph, fx.Graph):
        if not isinstance(result, int | list | tuple | None):
            raise PassError(
                f"The pass {each.name} returned a {type(result).__name__}. Change the graph in place, or return a "
                "GraphModule or a PassResult."
            )
    elif graph is not gm.graph:
        for i, node in enumerate(graph.find_nodes(op="get_attr") if graph.owning_module else ()):
            held, node.target = nodes.attribute(node), f"_adopted_constant_{len(vars(gm))}_{len(gm._modules)}_{i}"
            setattr(gm, node.target, held)
        gm.graph = graph


def _restore_inputs(graph: fx.Graph, before: Sequence[tuple[fx.Node, dict[str, Any]]]) -> None:
    inputs = graph.find_nodes(op="placeholder")
    kept = [node for node, _ in before if node in inputs]
    if len(inputs) != len(before) or kept != [node for node, (old, _) in zip(inputs, before) if node is old]:
        raise ValueError(f"it must keep its {plural(len(before), 'input')}, in their order, even if some are unused")
    for node, (_, meta) in zip(inputs, before):
        node.meta.update(meta)


def _read_by_strides(node: fx.Node) -> list[fx.Node]:
    """The arguments whose strides tracing has built into the node."""
    if node.target is auto_functionalized_v2:
        return list(leaves(node.kwargs["_all_bases"]))
    is_view = node.target in (*nodes.RESHAPES, nodes.aten.view.dtype) or nodes.is_by_strides(node)
    return node.all_input_nodes[:1] if is_view else []


def _keep_strides(node: fx.Node, target: Any, before: Any, mode: FakeTensorMode) -> None:
    """A pass may put a tensor of other strides in the place of one that a later view counts on."""
    for argument, old in zip(_read_by_strides(node), before) if node.target is target else ():
        new = value(argument)
        if not equal(old.shape, new.shape) or equal(old.stride(), new.stride()):
            continue
        build = NodeBuilder(node, mode=mode)
        if is_dense(old):
            copy = laid_out_as(build, argument, nodes.run_fake(old.to, (new.dtype,), {}), must_copy=False)
        elif target in nodes.RESHAPES:
            copy = build.call(nodes.aten.clone.default, argument, memory_format=torch.contiguous_format)
        else:
            raise ValueError(f"it counts on the strides {old.stride()}, and its argument now has {new.stride()}")
        node.replace_input_with(argument, copy)


def _settle(node: fx.Node, dialect: Dialect, mode: FakeTensorMode) -> None:
    """Gives it its fake value. A function of torch's, or an op that tracing would not have kept, becomes ATen's ops."""
    target = node.target
    on_tensors = any(isinstance(x, Tensor) for x in value(node.all_input_nodes))
    if isinstance(target, OpOverload):
        is_plain = target in dialect.kept or not (target in dialect.decompositions or is_inlined(target))
    else:
        is_python = getattr(target, "__module__", None) in ("_operator", "math") or "sym_" in op_name(target)
        is_plain = node.op == "get_attr" or isinstance(target, HigherOrderOperator) or (is_python and not on_tensors)
    if is_plain:
        recompute(node, mode)
        return
    module = (getattr(target, "__module__", None) or "").partition(".")[0]
    is_torchs = isinstance(target, OpOverload | OpOverloadPacket) or module in ("torch", "_operator")
    if node.op == "call_module" or not (is_torchs or node.op == "call_method"):
        raise TypeError("it is no op. Wrap it in a torch.library.custom_op")
    _inline(node, dialect, mode)


def _inline(node: fx.Node, dialect: Dialect, mode: FakeTensorMode) -> None:
    inputs = [it for it in node.all_input_nodes if isinstance(value(it), Tensor) or is_symbolic(value(it))]

    def call(*fakes: Any) -> Any:
        known = dict(zip(inputs, fakes))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda it: known.get(it, value(it)))
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    # A functional trace would lose a write to an argument.
    plain = Dialect(dialect.decompositions).trace(call, value(inputs), mode)
    writes = storages([value(nodes.written_by(it)) for it in plain.graph.nodes]) & storages(value(inputs))
    traced = plain if writes else dialect.trace(call, value(inputs), mode)
    _take_over(node, insert(NodeBuilder(node, mode=mode), traced, inputs))


def _take_over(node: fx.Node, result: Any) -> None:
    if isinstance(result, list | tuple):
        for item in list(node.users):
            if item.target is not operator.getitem:
                raise TypeError("it gives several results, so each must be taken with operator.getitem")
            _take_over(item, result[item.args[1]])  # type: ignore[index]
        node.graph.erase_node(node)
    else:
        replace(node, result)


def _restore_outputs(graph: fx.Graph, before: Sequence[Any], mode: FakeTensorMode) -> None:
    """The caller counts on their strides, and on which of them share memory."""
    output = graph.output_node()
    now = list(leaves(output.args))
    if len(now) != len(before):
        raise ValueError(f"it returns {plural(len(now), 'value')}, and returned {len(before)}")
    inputs, origins = storages(value(graph.find_nodes(op="placeholder"))), dict[int, set[int]]()
    for i, (node, old) in enumerate(zip(now, before)):
        new = value(node)
        if not isinstance(old, Tensor) and not isinstance(new, Tensor):
            continue
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and same_type(old, new)):
            raise ValueError(f"output {i} is {described(new)}, and was {described(old)}")
        (own,) = storages(new)
        is_shared = origins.setdefault(own, {own} if own in inputs else storages(old)) != storages(old)
        if is_shared or not (new.layout != torch.strided or same_strides(old, new)):
            writes = (it for it in graph.nodes if it > node and own in storages(value(nodes.written_by(it))))
            now[i] = laid_out_as(NodeBuilder(next(writes, output), node, mode), node, old, is_shared)
    replacements = iter(now)
    output.args = map_leaves(lambda _: next(replacements), output.args)
