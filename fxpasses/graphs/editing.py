"""Adding and replacing nodes, so that their fake values and source lines stay right."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.fake_tensors import FakeTensor
from fxpasses.compat.fx_modules import is_erased
from fxpasses.compat.operators import schema
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.compat.symbolic_sizes import formula_to_nodes
from fxpasses.errors import FxpassesError
from fxpasses.graphs.nodes import aten, is_view, run_fake, storages, value, written_by
from fxpasses.ops.facts import op_facts

_PROVENANCE = (
    "stack_trace",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "source_fn_stack",
    "original_aten",
    "seq_nr",
    "custom",
)


def refresh_alias(node: fx.Node) -> None:
    """Point a view's or an in-place op's fake value at its argument's storage, if a pass changed that."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], fx.Node):
        return
    source = value(node.args[0])
    if node.target is operator.getitem:
        if isinstance(source, (tuple, list, dict)):
            node.meta["val"] = source[node.args[1]]  # type: ignore[index]
    elif isinstance(value(node), (Tensor, list, tuple)) and not storages(value(node)) <= storages(source):
        if is_view(node):
            node.meta["val"] = run_fake(node.target, value(node.args), value(node.kwargs))
        elif isinstance(value(node), Tensor) and node.args[0] in written_by(node):
            if op_facts(node.target).aliased:
                node.meta["val"] = source


def replace(node: fx.Node, by: fx.Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


class NodeBuilder:
    """Adds nodes, with their fake values, before `anchor`. They carry the source line of `origin`."""

    def __init__(self, anchor: fx.Node, origin: fx.Node | None = None, mode: Any = None) -> None:
        self.anchor = anchor
        self.meta = {key: (origin or anchor).meta[key] for key in _PROVENANCE if key in (origin or anchor).meta}
        fakes = tree_leaves(value(origin or anchor))
        self.mode = mode or next((fake.fake_mode for fake in fakes if isinstance(fake, FakeTensor)), None)

    def add(self, target: Callable[..., Any], args: Any, kwargs: Any, fake: Any) -> fx.Node:
        """A call whose fake value is known."""
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(self.meta, val=fake)
        return node

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self.add(target, args, kwargs, run_fake(target, value(args), value(kwargs), self.mode))

    def size(self, number: Any) -> Any:
        """An argument for a size: a plain integer if it is fixed, else a node that computes it from its symbols."""
        if not isinstance(number, torch.SymInt):
            return number
        formula, graph = number.node.expr, self.anchor.graph
        if formula.is_number:
            return int(formula)
        symbols = {symbol: self._symbol(symbol) for symbol in sorted(formula.free_symbols, key=str)}
        node = self.anchor.prev
        with graph.inserting_before(self.anchor):
            result = formula_to_nodes(graph, formula, symbols)
        while (node := node.next) is not self.anchor:
            node.meta.update(self.meta, val=node.target(*value(node.args)))  # type: ignore[operator]
        return result

    def _symbol(self, symbol: Any) -> fx.Node:
        def is_it(size: Any) -> bool:
            return isinstance(size, torch.SymInt) and size.node.expr == symbol

        # Nearly always an input, so the search ends at once.
        earlier = functools.partial(itertools.takewhile, lambda node: node is not self.anchor, self.anchor.graph.nodes)
        for node in earlier():
            if is_it(value(node)):
                return node
        for node in earlier():
            for dim, size in enumerate(getattr(value(node), "shape", ())):
                if is_it(size):
                    return self.call(aten.sym_size.int, node, dim)
        raise FxpassesError(f"{self.anchor.name} depends on the size {symbol}, which its graph does not define.")


def calls(graph: fx.Graph) -> Iterator[fx.Node]:
    """The calls that are in the graph now, skipping those erased before their turn."""
    return (node for node in list(graph.nodes) if node.op == "call_function" and not is_erased(node))


def call_directly(node: fx.Node, op: Any, args: Any, kwargs: Any, first: int, others: Mapping[Any, Any]) -> None:
    """Replace a wrapper whose tuple holds the op's results from index `first` on, and `others` by index."""
    count = len(schema(op).returns)
    results = tuple(value(node)[first : first + count])
    call = NodeBuilder(node).add(op, args, dict(kwargs), results if count > 1 else results[0] if count else None)
    if bindings := node.meta.get("unbacked_bindings"):
        call.meta["unbacked_bindings"] = {
            symbol: (type(head)(head.idx - first), *rest) if count > 1 else tuple(rest)
            for symbol, (head, *rest) in bindings.items()
        }
    refresh_alias(call)
    for item in list(node.users):
        index: Any = item.args[1]
        if index in others:
            replace(item, others[index])
        elif count > 1:
            item.args = (call, index - first)
        else:
            replace(item, call)
    node.graph.erase_node(node)
