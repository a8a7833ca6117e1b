"""Lowers a user's function of scalars, such as a `score_mod`, to formulas, by the rules that lower any graph.

Its arguments are formulas too, so it is as if the function had been mapped over their axes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxpasses.codegen.ir.index import Index, constant, dense_order
from fxpasses.codegen.ir.masks import simplified
from fxpasses.codegen.ir.node import Rewriter
from fxpasses.codegen.ir.steps import Store, View
from fxpasses.codegen.ir.values import HALVES, Value, cast, wide
from fxpasses.codegen.lower.builder import Builder, ElementFormula
from fxpasses.codegen.lower.graph import Lowering
from fxpasses.codegen.lower.indexing import checked_index
from fxpasses.codegen.lower.rules import NotGenerated, aten
from fxpasses.executable.plans import Role
from fxpasses.ops.names import op_name

Addition = tuple[list[Index], Value]  # to the element at these coordinates

_SCATTER = "flex_lib::zeros_and_scatter.default"  # the gradient of indexing
_MOST_DENSE_ELEMENTS = 16


class Function(Lowering):
    """One call of a function: its first arguments are Values, and the others are Views and numbers."""

    def __init__(self, outer: Builder, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__(module.graph, _FormulaBuilder(outer.target, outer.deterministic))
        self.widened: set[fx.Node] = set()
        self.sparse: set[fx.Node] = set()
        self.at_hand = self.output = module.graph.output_node()
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            if isinstance(argument, Value):
                self.widened.add(node)
                argument = self.builder.define(self.builder.allocate((), argument.dtype), lambda _: argument)  # noqa: B023
            self.values[node] = argument
        for node in module.graph.nodes:
            if node.op == "get_attr":
                raise NotGenerated("its function makes a tensor of several numbers; capture that tensor instead")
            if node.op != "call_function":
                continue
            if op_name(node.target) == _SCATTER or not self.sparse.isdisjoint(node.all_input_nodes):
                self.sparse.add(node)
            else:
                self.at_hand = node
                self.visit(node)
                if self.builder.steps:
                    self.library_call(node, None, (), {})

    def fresh(self, fake: Any, role: Role) -> Any:
        """torch traces the score in the queries' type and the positions in int32. Eager has float32 and int64."""
        view, node = super().fresh(fake, role), self.at_hand
        follows = not self.widened.isdisjoint(node.all_input_nodes)
        if view is None or not (follows or node.target is aten.scalar_tensor.default):
            return view
        is_lookup = node.target is aten.index.Tensor and node.args[0] not in self.widened
        if is_lookup or view.dtype not in (*HALVES, torch.int32):
            return view
        self.widened.add(node)
        view.buffer.dtype = wide(view.dtype) if view.dtype in HALVES else torch.int64
        return replace(view, dtype=view.buffer.dtype)

    def view(self, base: View, source: torch.Tensor, fake: torch.Tensor) -> View:
        if fake.dtype != source.dtype:
            raise NotGenerated("its function views a tensor as another type")
        if base.dtype != source.dtype:
            self.widened.add(self.at_hand)
        return replace(super().view(replace(base, dtype=source.dtype), source, fake), dtype=base.dtype)

    def library_call(self, node: fx.Node, fake: Any, args: Any, kwargs: Any) -> Any:
        raise NotGenerated(f"its function calls {op_name(node.target)}, which does not fuse; compute that outside it")

    def result(self, position: int, dtype: torch.dtype) -> Value | None:
        node = self._results()[position]
        return None if node is None else cast(self._scalar(node), dtype)

    def additions(self, position: int) -> list[Addition]:
        """A result that is a captured tensor's gradient, as what one pair of a query and a key adds to it."""
        node = self._results()[position]
        return [] if node is None else list(self._additions(node))

    def _results(self) -> Sequence[Any]:
        results = self.output.args[0]
        return results if isinstance(results, list | tuple) else [results]

    def _scalar(self, node: Any) -> Value:
        view = self.values.get(node)
        if not isinstance(view, View) or view.numel != 1:
            raise NotGenerated("its function works on whole slices of a captured tensor; index every dimension at once")
        return self.builder.read(view, [constant(0)] * len(view.sizes))

    def _additions(self, node: Any) -> Iterator[Addition]:
        if node not in self.sparse:
            view = self.values[node]
            if type(view.numel) is not int or view.numel > _MOST_DENSE_ELEMENTS:
                self._scalar(node)
            for numbers in itertools.product(*map(range, view.sizes)):
                yield (at := list(map(constant, numbers))), self.builder.read(view, at)
        elif op_name(node.target) == _SCATTER:
            sizes, indices, value = node.args
            added, bounds = self._scalar(value), map(self.argument, sizes)
            yield [checked_index(self._scalar(i), n, wraps=True) for i, n in zip(indices, bounds, strict=True)], added
        elif node.target is aten._to_copy.default or (node.target is aten.add.Tensor and not node.kwargs):
            for source in node.args:
                yield from self._additions(source)
        else:
            raise NotGenerated("its function changes a captured tensor before it indexes it; do that outside it")


class _FormulaBuilder(Builder):
    """Stores nothing. Whatever would have to be stored shows as a step."""

    def define(self, view: View, formula: ElementFormula) -> View:
        simple = Rewriter(simplified)
        kernel = self.nest(
            view.sizes, lambda at: Store(view.buffer, view.address(at), simple(cast(formula(at), view.dtype)))
        )
        if kernel.row or dense_order(kernel.stores[0].index) is None:
            self.steps.append(kernel)
        self._formulas[view.buffer] = kernel
        return view

    def prepare_write(self, view: View) -> None:
        raise NotGenerated("its function writes to a tensor")
