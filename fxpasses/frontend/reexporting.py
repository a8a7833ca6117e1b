"""Exports the graph that Dynamo traced, for `aot_compile`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.compat.symbolic_sizes import bounds_of, expression_of, size_hint
from fxpasses.frontend.dimensions import varies
from fxpasses.frontend.exporting import export
from fxpasses.graphs.nodes import aten, input_examples
from fxpasses.ops.cuts import CutSet


def export_dynamos_graph(gm: fx.GraphModule, inputs: Sequence[Any], cuts: CutSet) -> ExportedProgram:
    """The program takes the same arguments, and has the graph's symbols with their bounds."""
    fakes = input_examples(gm, inputs)

    def numbers(value: Any) -> Sequence[Any]:
        return value.shape if isinstance(value, Tensor) else [value]

    def checked(graph: fx.GraphModule, *args: Any) -> Any:
        first: dict[Any, Any] = {}
        for fake, given in zip(fakes, args, strict=True):
            for traced, number in zip(numbers(fake), numbers(given), strict=True):
                if varies(traced):
                    _require(first.setdefault(expression_of(traced), number) == number)
                    low, high = bounds_of(traced) if expression_of(traced).is_Symbol else (None, None)
                    _require(low is None or number >= low)
                    _require(high is None or number <= high)
        with fx.traceback.preserve_node_meta():  # so that a cut still shows the user's line
            return fx.Interpreter(graph).run(*args)

    def shape(fake: Any) -> Any:
        dims = [Dim.AUTO if varies(number) else None for number in numbers(fake)]
        return dict(enumerate(dims)) if isinstance(fake, Tensor) else dims[0]

    # A size that was marked as unbacked has no hint, but its example has a size.
    pairs = (pair for fake, x in zip(fakes, inputs) if isinstance(x, Tensor) for pair in zip(numbers(fake), x.shape))
    known = {expression_of(traced): size for traced, size in pairs if varies(traced)}
    args = [known.get(expression_of(x), size_hint(x)) if isinstance(x, torch.SymInt) else x for x in inputs]
    shapes = (tuple(map(shape, fakes)),) if any(varies(n) for fake in fakes for n in numbers(fake)) else None
    try:
        return export(partial(checked, gm), args, {}, shapes, cuts)
    except GuardOnDataDependentSymNode:
        return export(partial(checked, _with_floats_fixed(gm, inputs)), args, {}, shapes, cuts)


def _with_floats_fixed(gm: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """Under `dynamic=True` Dynamo passes each float as a tensor, and an op such as a norm needs its value."""
    graph = copy.deepcopy(gm.graph)
    for node, x in zip(graph.find_nodes(op="placeholder"), inputs):
        is_float = isinstance(x, Tensor) and x.is_cpu and x.dim() == 0 and x.dtype is torch.float64
        for item in [user for user in node.users if user.target == "item" and is_float]:
            with real_tensors():
                number = x.item()
            for user in list(item.users):
                args = fx.map_arg((user.args, user.kwargs), lambda n: number if n is item else n)  # noqa: B023
                user.args, user.kwargs = args  # type: ignore[misc, assignment]
            message = f"A float was compiled in as {number}, and has changed. Compile again for its new value."
            with graph.inserting_before(item):
                graph.call_function(aten._assert_async.msg, (graph.call_function(torch.eq, (node, number)), message))
            graph.erase_node(item)
    return fx.GraphModule(gm, graph)


def _require(condition: Any) -> None:
    bool(condition)  # it is true of the example, and asking adds the guard
