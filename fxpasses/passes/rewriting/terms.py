"""Reads a graph as terms, in which the spelling of views, copies, casts and wrapped writes does not count."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.eager_rules import is_contiguous_or_false
from fxpasses.compat.higher_order_ops import auto_functionalized_v2, functionalized_arguments, get_mutable_args
from fxpasses.compat.operators import OpOverload, schema
from fxpasses.compat.symbolic_sizes import is_symbolic
from fxpasses.graphs import nodes
from fxpasses.graphs.nodes import FUNCTIONALIZED, VARYING_FLOAT, equal, storages, value
from fxpasses.ops.facts import OpCall, is_builtin, op_facts
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.ops.tables import ALLOCATIONS, COPIES, RESHAPING

CAST, ALLOCATION, ITEM = "a cast", "an empty tensor", "an item"
# These say no more than the result's type does, or only how it lies in memory.
_UNSAID = frozenset("dtype device layout pin_memory memory_format".split())


class Sight(IntEnum):
    """What is looked through."""

    VIEWS = 0
    COPIES = 1
    CASTS = 2


@dataclass(frozen=True, eq=False)
class Use:
    node: fx.Node
    seen: Any  # the fake value that the op gets, which a wrapped write takes as a view of the node's

    @property
    def is_a_view(self) -> bool:
        return isinstance(self.seen, Tensor) and not nodes.same_elements(self.seen, value(self.node))


@dataclass(frozen=True)
class Term:
    kind: str
    arguments: Mapping[Any, Any]  # nests of Uses and literals

    @property
    def operands(self) -> list[Use]:
        return [leaf for leaf in leaves(dict(self.arguments)) if isinstance(leaf, Use)]


def term_of(node: fx.Node) -> Term:
    op, args, kwargs = nodes.called_op(node), node.args, dict(node.kwargs)
    if node.op != "call_function":
        return Term("a constant" if node.op == "get_attr" else "an input", {})
    if node.target is operator.getitem:
        return Term(ITEM, {"self": _operand(args[0]), "index": _index(node)})
    if node.target in FUNCTIONALIZED:
        named = OpCall(op, (), {name: map_leaves(_operand, it) for name, it in kwargs.items()}).by_name()
        return Term(op_facts(op).name, named | (_written_views(node) if node.target is auto_functionalized_v2 else {}))
    if not isinstance(node.target, OpOverload):
        return Term(op_name(node.target), map_leaves(_operand, dict(enumerate(args)) | kwargs))
    name = op_facts(op).name
    if name in ALLOCATIONS:
        return Term(ALLOCATION, {})
    if name in COPIES:
        return Term(CAST, {"self": _operand(args[0])})
    named = OpCall(op, args, kwargs).by_name()
    said = {key: it for key, it in named.items() if not (is_builtin(op) and key in _UNSAID)}
    return Term(name, map_leaves(_operand, said))


def _operand(argument: Any) -> Any:
    """A size is its value, however it was computed."""
    if not isinstance(argument, fx.Node):
        return argument
    return value(argument) if _holds_a_number(argument) else Use(argument, value(argument))


def _written_views(node: Any) -> dict[str, Any]:
    op, bases = node.args[0], node.kwargs["_all_bases"]
    with torch.no_grad():
        seen = functionalized_arguments(op, value(node.kwargs))

    def operand(prefix: str, view: Any) -> Any:
        if isinstance(view, list):
            return [operand(f"{prefix}_{i}", item) for i, item in enumerate(view)]
        return None if view is None else Use(bases[node.kwargs[f"{prefix}_base_index"]], view)

    return {name: operand(f"_{name}", seen[name]) for name in get_mutable_args(op)[0]}


def _index(item: Any) -> Any:
    """A wrapped write's new values go by their arguments' names, for the two wrappers number them differently."""
    call, index = item.args
    if call.target not in FUNCTIONALIZED or (i := index - max(1, len(schema(call.args[0]).returns))) < 0:
        return index
    names = get_mutable_args(call.args[0])[0]
    if call.target is not auto_functionalized_v2:
        return names[i]
    return next((name for name in names if call.kwargs.get(f"_{name}_base_index") == i), index)


def _holds_a_number(node: fx.Node) -> bool:
    return is_symbolic(value(node)) or isinstance(value(node), int | float)


def is_number(node: fx.Node) -> bool:
    """Whether it computes one from sizes alone."""
    return _holds_a_number(node) and not (isinstance(node.target, OpOverload) and op_facts(node.target).reads)


def varying_float(node: fx.Node) -> torch.SymFloat | None:
    """The Python float behind a tensor, if tracing made it one so that it may change from call to call."""
    while node.target in nodes.CASTS:
        node = node.all_input_nodes[0]
    return node.meta.get(VARYING_FLOAT)


def aliased_argument(node: fx.Node) -> fx.Node | None:
    """The argument that it gives another name to, as a view does, and a write in place."""
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    first, own = node.all_input_nodes[0], storages(value(node))
    if node.target is operator.getitem:
        return first if aliased_argument(first) else None
    if not own or not (is_builtin(node.target) or nodes.written_by(node)):
        return None
    source = next((it for it in (*nodes.written_by(node), first) if own <= storages(value(it))), None)
    readings = {(x.dtype, x.is_conj(), x.is_neg()) for x in leaves(value([node, source])) if isinstance(x, Tensor)}
    return source if len(readings) == 1 else None


class Terms:
    """One graph's. `written` has the storages that it writes in place, where a copy is not the same as its source."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.written = storages([value(nodes.written_by(node)) for node in graph.nodes])
        self._known: dict[fx.Node, Term] = {}
        self._erased: list[Any] = []

    def __getitem__(self, node: fx.Node) -> Term:
        if node not in self._known:
            self._known[node] = term_of(node)
        return self._known[node]

    def forget(self, erased: list[Any]) -> None:
        """After an edit. The erased values are held, since a freed storage's id could be given to a new one."""
        self._known.clear()
        self._erased += erased

    def behind(self, node: fx.Node, sight: Sight) -> fx.Node | None:
        """The node whose elements this one passes on, if it does no more than that."""
        if source := aliased_argument(node):
            return source
        if sight < Sight.COPIES or not is_builtin(node.target) or op_facts(node.target).name not in COPIES | RESHAPING:
            return None
        source = node.all_input_nodes[0]
        old, new = value(source), value(node)
        is_same = (old.dtype, old.device) == (new.dtype, new.device) and not storages([old, new]) & self.written
        return source if is_same or sight is Sight.CASTS else None

    def is_real(self, node: fx.Node, sight: Sight) -> bool:
        """Whether a match has to account for it."""
        if node.op != "call_function" or is_number(node) or only_checks(node):
            return False
        return bool(nodes.written_by(node)) or self.behind(node, sight) is None

    def chain(self, node: fx.Node, sight: Sight) -> list[fx.Node]:
        """The node, and those behind it, of which the last is its source."""
        found = [node]
        while source := self.behind(found[-1], sight):
            found.append(source)
        return found

    def readers(self, node: fx.Node, sight: Sight) -> Iterator[fx.Node]:
        """The real nodes that use it, through any that only pass it on."""
        for user in node.users:
            if self.is_real(user, sight):
                yield user
            if self.behind(user, sight) is node:
                yield from self.readers(user, sight)


def only_checks(node: fx.Node) -> bool:
    return node.target is nodes.aten._assert_tensor_metadata.default


def rearrangements(seen: Any, chain: list[fx.Node], then: Sequence[fx.Node] = ()) -> list[list[Any]]:
    """How the elements that an op sees were picked from the source's, as numbers. A reshape adds none.

    A pattern's chain ends in an input, and goes on with that of the graph's node which the input stands for.
    """
    links = [*pairwise(chain), *pairwise(then), ((then or chain)[-1], None)]
    found, bottom, has_moved = [], seen, not isinstance(seen, Tensor) or Use(chain[0], seen).is_a_view
    for node, source in links:
        top = value(node)
        if source is not None and storages(top) <= storages(value(source)):
            has_moved |= not (is_builtin(node.target) and op_facts(node.target).name in RESHAPING)
            continue
        if has_moved and isinstance(top, Tensor) and not _in_order(bottom, top):
            steps = [
                n for size, step in zip(bottom.shape, bottom.stride()) if not equal([size], [1]) for n in (size, step)
            ]
            whole = [] if is_contiguous_or_false(top) else [*top.shape, *top.stride()]
            found += [[bottom.storage_offset() - top.storage_offset(), *steps], whole]
        bottom, has_moved = source and value(source), False
    return found


def _in_order(view: Tensor, base: Tensor) -> bool:
    if not equal([view.storage_offset(), view.numel()], [base.storage_offset(), base.numel()]):
        return False
    return nodes.same_strides(view, base) or (is_contiguous_or_false(view) and is_contiguous_or_false(base))


def same_arrangement(first: list[list[Any]], second: list[list[Any]]) -> bool:
    return len(first) == len(second) and all(map(equal, first, second))
