"""Whether a match can become one step, and putting the replacement in its place.

All of the match's nodes move to where its last one is. What lay among them and needs them moves behind that.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from torch import Tensor, fx

from fxpasses.compat.fx_modules import is_erased
from fxpasses.compat.higher_order_ops import effect_of
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, refresh_alias
from fxpasses.graphs.nodes import is_by_strides, storages, value
from fxpasses.graphs.tracing import laid_out_as
from fxpasses.ops.facts import OpCall, is_builtin, op_facts
from fxpasses.passes.rewriting.binding import results_of
from fxpasses.passes.rewriting.search import Fault, Pairing, Pattern
from fxpasses.passes.rewriting.terms import (
    Sight,
    Terms,
    aliased_argument,
    is_number,
    only_checks,
    rearrangements,
    same_arrangement,
)

_EFFECTS, _CUSTOM_OPS = "effects", "custom ops"  # what keeps calls in order where no storage does

Access = tuple[set[Hashable], set[Hashable]]  # what a node reads, and what it writes


@dataclass(frozen=True)
class Site:
    members: list[fx.Node]  # in the graph's order
    exits: Mapping[fx.Node, int]  # the nodes that others may use, each with the pattern's result that it is
    moved: list[fx.Node]
    sizes: list[fx.Node]  # that are read from values which will be gone, and the like that nobody uses


def place(pattern: Pattern, graph: Terms, pairing: Pairing, inputs: Sequence[fx.Node]) -> Site | Fault:
    members, exits, sizes = sorted(pairing.members), dict[fx.Node, int](), list[fx.Node]()
    results = [pattern.chain(it, pattern.sight) for it in results_of(pattern.gm)]

    def used_elsewhere(node: fx.Node, chain: list[fx.Node], wanted: list[int]) -> Iterator[Fault]:
        """Goes through what passes the last of `chain` on, as far as the pattern's results."""
        for i in wanted:
            ours = rearrangements(value(results[i][0]), results[i])
            if isinstance(value(node), Tensor) and same_arrangement(ours, rearrangements(value(node), chain)):
                exits[node] = i
                if not ours or not _is_read_by_strides(node):
                    return
        if node in inputs:
            yield chain[-1], "is used elsewhere, as an argument of the pattern itself"
        for user in node.users:
            if is_number(user) or only_checks(user) or _is_unwanted(user, pairing):
                sizes.append(user)
            elif graph.is_real(user, pattern.sight) or user.op == "output":
                if user not in pairing.members:
                    by = ": it is returned or saved" if user.op == "output" else f", by {graph[user].kind}"
                    yield chain[-1], f"is used elsewhere{by}. A pattern that returns it too would match"
            if graph.behind(user, pattern.sight) is node:
                yield from used_elsewhere(user, [user, *chain], wanted)

    for node in (node for node in members if not aliased_argument(node)):
        wanted = [i for i, chain in enumerate(results) if (chain[-1], node) in pairing.pairs]
        if fault := next(used_elsewhere(node, [node], wanted), None):
            return fault
    moved = _disorder(graph, pairing, exits, inputs) or _moved(pattern, graph, members, inputs)
    return moved if isinstance(moved, tuple) else Site(members, exits, moved, sizes)


def _is_unwanted(node: fx.Node, pairing: Pairing) -> bool:
    """Tracing leaves a node for each result of an op, whether or not anyone takes it."""
    return node.target is operator.getitem and not node.users and node not in pairing.members


def _is_read_by_strides(node: fx.Node) -> bool:
    return any(is_by_strides(it) or (aliased_argument(it) and _is_read_by_strides(it)) for it in node.users)


def is_needed_afterwards(graph: Terms, site: Site, node: fx.Node) -> bool:
    """Whether anyone could see what the match leaves in this tensor's memory."""

    def is_seen(it: fx.Node) -> bool:
        others = (user for user in it.users if user not in site.members)
        passing = [user for user in it.users if graph.behind(user, Sight.VIEWS) is it]
        reading = (user for user in others if user.op == "output" or graph.is_real(user, Sight.VIEWS))
        return any(user > site.members[0] for user in reading) or any(map(is_seen, passing))

    source = graph.chain(node, Sight.VIEWS)[-1]
    is_own = source in site.members or is_builtin(source.target)  # and not an input, or memory that an op may keep
    return not is_own or is_seen(source)


def _disorder(graph: Terms, pairing: Pairing, exits: Mapping[fx.Node, int], inputs: Sequence[fx.Node]) -> Fault | None:
    """The ways in which writes can make nodes that pair up compute something else."""
    accesses = {node: _access(node, is_member=True) for node in pairing.members}
    counts = Counter(node for pair in pairing.pairs for node in pair)
    for ours, theirs in pairing.pairs:
        is_unique = accesses[theirs][1] or storages(value(theirs)) & graph.written
        if is_unique and counts[ours] + counts[theirs] > 2:
            return theirs, "writes, draws or is written, and does not happen as often as in the pattern"
    writers = [pair for pair in pairing.pairs if accesses[pair[1]][1]]
    for (a, b), (c, d) in ((writer, other) for writer in writers for other in pairing.pairs):
        if b is not d and _conflict(accesses[b], accesses[d]) and (a < c) != (b < d):
            return b, "writes at another time than it does in the pattern"
    written = set().union(*(writes for _, writes in accesses.values()))
    for first, second in combinations(inputs, 2):
        together = first is not second and any({first, second} <= {*node.all_input_nodes} for _, node in writers)
        if storages(value(first)) & storages(value(second)) & written and not together:
            return second, "shares memory with another argument, and the pattern writes to that memory"
    for first, second in combinations(exits, 2):
        if storages(value(first)) & storages(value(second)) & graph.written:
            return second, "shares memory with another result, and the graph writes to that memory"
    return None


def _moved(pattern: Pattern, graph: Terms, members: list[fx.Node], inputs: Sequence[fx.Node]) -> list[fx.Node] | Fault:
    """The other nodes among the members that must come after one of them, unless a member then needs one of those."""
    late: dict[fx.Node, fx.Node | None] = {}  # each with the first real node of the others that it waits for
    ours: Access = set(), set()
    others: dict[fx.Node, Access] = {}
    inside, node = set(members), members[0]
    while node is not members[-1].next:
        access = _access(node, node in inside)
        cause = next((late[it] for it in node.all_input_nodes if late.get(it)), None)
        clash = next((other for other, theirs in others.items() if _conflict(access, theirs)), None)
        if node in inside:
            if clash is not None:
                kind, writes = graph[clash].kind, others[clash][1] - {_CUSTOM_OPS}
                what = "has effects" if _EFFECTS in writes else "writes" if writes else "reads what it writes"
                return clash, f"is {kind}, and {what} in the middle of the match"
            if cause is not None:
                return cause, f"is {graph[cause].kind}, which needs a part of the match and is needed by another"
            late[node], ours = None, (ours[0] | access[0], ours[1] | access[1])
        elif clash or _conflict(access, ours) or any(it in late for it in node.all_input_nodes):
            is_real = graph.is_real(node, pattern.sight)
            late[node] = cause or (node if is_real else None)
            others |= {node: access} if is_real else {}
        node = node.next
    if own := next((it for it in inputs if it in late), None):
        return own, "is an argument of the pattern, but comes of a part of the match"
    return [node for node in late if node not in inside]


def _access(node: fx.Node, is_member: bool) -> Access:
    """Custom ops keep their order among themselves, but the user has asked for those of a match to be replaced."""
    op, given = nodes.called_op(node), set[Hashable](storages(value(node.all_input_nodes)))
    writes = set[Hashable](storages(value(nodes.written_by(node))))
    if isinstance(op, OpOverload):
        facts = op_facts(op)
        has_effects = OpCall(op, node.args, node.kwargs).draws() or facts.collective or effect_of(op) is not None
        is_only_called = facts.returns_nothing and not (facts.written or facts.builtin)
        writes |= {_EFFECTS} if has_effects or is_only_called else set()
        writes |= given if facts.undeclared_effects else set()
        writes |= set() if facts.builtin or is_member else {_CUSTOM_OPS}
        return (set() if is_builtin(op) and not facts.reads and not writes else given), writes
    if node.op in ("placeholder", "get_attr") or is_number(node) or node.target is operator.getitem:
        return set(), set()
    bodies = (nodes.attribute(it) for it in node.all_input_nodes if it.op == "get_attr")
    inner = [it for body in bodies if isinstance(body, fx.GraphModule) for it in nodes.graphs_of(body)]
    is_known = isinstance(op, HigherOrderOperator) and not any(Terms(it.graph).written for it in inner)
    return given, writes | (set() if is_member else {_CUSTOM_OPS}) if is_known else {*given, _EFFECTS, _CUSTOM_OPS}


def _conflict(first: Access, second: Access) -> bool:
    return bool(first[1] & (second[0] | second[1]) or second[1] & first[0])


def commit(graph: Terms, site: Site, build: NodeBuilder, results: Sequence[fx.Node], first: fx.Node) -> None:
    """`results` are the replacement's. `build` has added its nodes, from `first` on, after the last member."""
    added = list(_between(first, build.anchor))
    older = storages(value([it for node in added for it in node.all_input_nodes if it not in added]))
    older |= storages(value([it for it in results if it not in added] + [it for it in added if it.op == "get_attr"]))
    outputs, changed = storages(value(graph.graph.output_node().all_input_nodes)), set[int]()
    new: dict[fx.Node, fx.Node] = {}
    for old, i in site.exits.items():
        own, theirs = storages(value(results[i])), storages(value(old))
        # Two names for one tensor show if either is written, or is handed out.
        is_written = theirs & graph.written and any(_writes_later(old, site.members))
        must_copy = bool(own & older) and bool(is_written or theirs & outputs or own & (graph.written | changed))
        new[old] = laid_out_as(build, results[i], value(old), must_copy)
        older |= storages(value(new[old]))
        changed |= storages(value(new[old])) if is_written else set()
    for node in site.moved:
        build.anchor.prepend(node)
    retired = value(site.members)
    for node in dict.fromkeys(site.sizes):
        size = NodeBuilder(first).size(value(node)) if node.users else None
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda it: size if it is node else it)  # noqa: B023
        graph.graph.erase_node(node)
    for node in site.members:
        if source := aliased_argument(node):
            node.replace_all_uses_with(source)
    for old, node in new.items():
        old.replace_all_uses_with(node)
        _refresh_aliases(node)
    for node in reversed(site.members):
        _erase(graph, node)
    graph.written |= changed | storages([value(nodes.written_by(node)) for node in added])
    graph.forget(retired)


def _between(first: fx.Node, end: fx.Node) -> Iterator[fx.Node]:
    while first is not end:
        yield first
        first = first.next


def _writes_later(node: fx.Node, members: Sequence[fx.Node]) -> Iterator[bool]:
    for user in node.users:
        yield user not in members and node in nodes.written_by(user)
        if aliased_argument(user) is node:
            yield from _writes_later(user, members)


def _refresh_aliases(node: fx.Node) -> None:
    for user in node.users:
        before = value(user)
        refresh_alias(user)
        if value(user) is not before:
            _refresh_aliases(user)


def _erase(graph: Terms, node: fx.Node) -> None:
    """With the views and copies of it that only the match read, and those of its arguments."""
    for user in list(node.users):
        _erase(graph, user)
    if is_erased(node):
        return
    arguments = node.all_input_nodes
    node.graph.erase_node(node)
    for it in arguments:
        is_unused = it.op == "call_function" and not it.users and not it.meta.get("unbacked_bindings")
        if is_unused and not is_erased(it) and not graph.is_real(it, Sight.CASTS):
            _erase(graph, it)
