"""Traces a plain function as a graph was traced, and adds the result to that graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.eager_rules import is_dense
from fxpasses.compat.fake_tensors import FakeTensorMode, real_tensors
from fxpasses.compat.pattern_tracing import traced_in
from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import aten, attribute, equal, run_fake, same_strides, value

DIALECT = "fxpasses_dialect"  # in a GraphModule's meta, if it is known


@dataclass(frozen=True, eq=False)
class Dialect:
    """The ops that a graph is spelt in."""

    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    functional: bool = False  # writes are wrapped, or have become new tensors
    whole_composites: bool = False  # as torch.export leaves `linear`
    kept: frozenset[Any] = frozenset()  # composite ops that were not inlined all the same
    finish: Callable[[fx.GraphModule], None] | None = None  # puts those back in a new trace
    # Under torch.compile, guards are checked on every call, and gradients have been worked out already.
    is_compiled: bool = False

    def trace(
        self, function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode, adds_guards: bool = True
    ) -> fx.GraphModule:
        """Each of `fakes` is a placeholder of its own, even if it is given twice."""
        own = [run_fake(aten.detach.default, (x,), {}) if isinstance(x, Tensor) else x for x in fakes]
        settings = self.decompositions, self.functional, self.whole_composites, adds_guards
        gm = traced_in(mode, lambda *args: function(*args), own, *settings)
        if self.finish:
            self.finish(gm)
        gm.graph.eliminate_dead_code()
        return gm


def insert(build: NodeBuilder, traced: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Adds the nodes of `traced`, with these inputs. Returns what it returns."""
    new = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            new[node] = _constant(build, attribute(node))
        elif node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), new.__getitem__)
            new[node] = build.call(node.target, *args, **kwargs)
    return fx.map_arg(traced.graph.output_node().args[0], new.__getitem__)


def _constant(build: NodeBuilder, constant: Any) -> fx.Node:
    """A tensor is copied, so that the graph holds what a cache entry would."""
    graph = build.anchor.graph
    gm: Any = graph.owning_module
    name = next(name for i in itertools.count() if not hasattr(gm, name := f"_pass_constant{i}"))
    with real_tensors():
        if isinstance(constant, Tensor):
            gm.register_buffer(name, constant.detach().clone(), persistent=False)
        else:
            gm.add_module(name, constant)
    with graph.inserting_before(build.anchor):
        node = graph.get_attr(name)
    node.meta["val"] = fake_of(attribute(node), build.mode)
    return node


def fake_of(constant: Any, mode: Any) -> Any:
    return mode.from_tensor(constant, static_shapes=True) if isinstance(constant, Tensor) else constant


def laid_out_as(build: NodeBuilder, node: fx.Node, wanted: Tensor, must_copy: bool) -> fx.Node:
    """The same elements, in the shape of `wanted` and, unless those overlap or have gaps, with its strides."""
    shape = [build.size(size) for size in wanted.shape] if not equal(value(node).shape, wanted.shape) else None
    if shape is not None:
        if not same_strides(value(node), run_fake(aten.new_empty.default, (value(node), value(node).shape), {})):
            node, must_copy = build.call(aten.clone.default, node, memory_format=torch.contiguous_format), False
        node = build.call(aten.view.default, node, shape)
    fake = value(node)
    starts_alike = equal([fake.storage_offset()], [0]) or not equal([wanted.storage_offset()], [0])
    if is_dense(wanted) and not (same_strides(fake, wanted) and starts_alike):
        sizes, strides = ([build.size(n) for n in numbers] for numbers in (wanted.shape, wanted.stride()))
        room = build.call(aten.empty_strided.default, sizes, strides, dtype=wanted.dtype, device=wanted.device)
        return build.call(aten.copy.default, room, node)
    return build.call(aten.clone.default, node) if must_copy else node
