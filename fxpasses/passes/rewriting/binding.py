"""Traces a pattern or its replacement on given arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses.compat.fake_tensors import FakeTensorMode
from fxpasses.graphs import nodes
from fxpasses.graphs.metadata import layout_of
from fxpasses.graphs.nodes import equal, value
from fxpasses.graphs.tracing import Dialect
from fxpasses.ops.nests import leaves
from fxpasses.ops.spans import extent
from fxpasses.passes.rewriting.terms import Sight, Terms, Use


class Arguments:
    """Each is a Use, a symbolic size or a constant. The first two become inputs of the trace.

    Views that a wrapped write takes of one tensor are one input, of which the trace takes them again.
    """

    def __init__(self, given: Sequence[Any]) -> None:
        self.given, self.inputs, self.places = given, list[Any](), dict[int, int]()
        bases = {it.node for it in given if isinstance(it, Use) and it.is_a_view}
        for i, it in enumerate(given):
            source = it.node if isinstance(it, Use) else it
            if isinstance(source, fx.Node | torch.SymInt):
                earlier = (n for n, other in enumerate(self.inputs) if other is source and source in bases)
                self.places[i] = next(earlier, len(self.inputs)) if isinstance(it, Use) else len(self.inputs)
                self.inputs += [source] * (self.places[i] == len(self.inputs))
        self.fakes = [value(it) if isinstance(it, fx.Node) else it for it in self.inputs]
        self.seen = [it.seen if isinstance(it, Use) else it for it in given]
        self.views = {
            i: _taking(it.seen, value(it.node)) for i, it in enumerate(given) if isinstance(it, Use) and it.is_a_view
        }
        self.key = layout_of([self.fakes, self.seen, list(self.places.values())])

    def trace(
        self,
        function: Callable[..., Any],
        dialect: Dialect,
        mode: FakeTensorMode,
        adds_guards: bool,
        copied: Set[int] = frozenset(),
    ) -> fx.GraphModule:
        """The graph returns the function's tensors, and then its own tensor inputs as the function left them."""

        def call(*inputs: Any) -> list[Any]:
            own = [x.clone() if i in copied else x for i, x in enumerate(inputs)]
            arguments = [self._argument(i, own) for i in range(len(self.given))]
            results = [it for it in leaves(function(*arguments)) if it is not None]
            if other := next((it for it in results if not isinstance(it, Tensor)), None):
                raise TypeError(f"it must return tensors, and returns a {type(other).__name__}")
            return [*results, *(x for x in inputs if isinstance(x, Tensor))]

        return dialect.trace(call, self.fakes, mode, adds_guards)

    def _argument(self, i: int, inputs: Sequence[Any]) -> Any:
        it = self.given[i]
        if i not in self.places:
            return it
        base = inputs[self.places[i]]
        return self.views[i](base) if i in self.views else base


def _taking(seen: Tensor, whole: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that takes this view again. Functionalization refuses most writes through `as_strided`."""
    order = [dim for step in seen.stride() for dim, own in enumerate(whole.stride()) if equal([step], [own])]
    is_permutation = sorted(order) == list(range(whole.dim()))
    if is_permutation and order != sorted(order):
        rest = _taking(seen, nodes.run_fake(Tensor.permute, (whole, order), {}))
        return lambda base: rest(base.permute(order))
    start = seen.storage_offset() - whole.storage_offset()  # nothing guards where the base itself starts
    for dim, (size, step) in enumerate(zip(whole.shape, whole.stride(), strict=True)):
        others = math.prod(n for d, n in enumerate(whole.shape) if d != dim)
        if equal([0], [step * others]) or not equal([start % step, seen.numel() % others], [0, 0]):
            continue
        part = dim, start // step, seen.numel() // others
        if statically_known_true(part[1] + part[2] <= size):
            narrowed = nodes.run_fake(Tensor.narrow, (whole, *part), {})
            if nodes.same_elements(nodes.run_fake(Tensor.reshape, (narrowed, seen.shape), {}), seen):
                return lambda base: base.narrow(*part).view(seen.shape)
    end = start + extent(seen.shape, seen.stride())
    return lambda base: base.as_strided([end], [1])[start:end].as_strided(seen.shape, seen.stride())


def written_inputs(gm: fx.GraphModule) -> set[int]:
    """Of a graph from `Arguments.trace`, by their positions."""
    terms, inputs = Terms(gm.graph), gm.graph.find_nodes(op="placeholder")
    tensors = [node for node in inputs if isinstance(value(node), Tensor)]
    afterwards = results_of(gm)[-len(tensors) :]
    written = {terms.chain(it, Sight.VIEWS)[-1] for node in gm.graph.nodes for it in nodes.written_by(node)}
    written |= {node for node, after in zip(tensors, afterwards, strict=True) if after is not node}
    return {i for i, node in enumerate(inputs) if node in written}


def results_of(gm: fx.GraphModule) -> list[fx.Node]:
    return list(leaves(gm.graph.output_node().args))
