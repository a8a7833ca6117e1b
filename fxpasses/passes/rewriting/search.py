"""Pairs a pattern's nodes with a graph's.

A rough search compares only the ops, and so finds what the pattern's arguments might be. An exact one is given those,
and a pattern that was traced on them, and compares everything.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.compat.symbolic_sizes import float_hint, is_symbolic
from fxpasses.graphs.nodes import aten, attribute, described, equal, is_by_strides, same_strides, value
from fxpasses.ops.tables import COMMUTATIVE
from fxpasses.passes.rewriting.terms import (
    ITEM,
    Sight,
    Term,
    Terms,
    Use,
    rearrangements,
    same_arrangement,
    varying_float,
)

Pair = tuple[fx.Node, fx.Node]  # of the pattern, and of the graph
Fault = tuple[fx.Node, str]  # the graph's node, and what is wrong there

_MOST_STEPS = 4000  # from one node, since each sum of like terms may be taken either way round


class Pattern(Terms):
    def __init__(self, gm: fx.GraphModule, sight: Sight) -> None:
        super().__init__(gm.graph)
        self.gm, self.inputs = gm, list(gm.graph.find_nodes(op="placeholder"))
        # One that only copies or casts has nothing else to be known by.
        self.sight = next((it for it in map(Sight, range(sight, -1, -1)) if self._real(it)), sight)
        real = self._real(self.sight)
        # The graph need not use every result of an op that has several.
        self.items = [it for it in real if self[it].kind == ITEM and not any(self.readers(it, self.sight))]
        self.real = [node for node in real if node not in self.items]
        read = {self.chain(it.node, self.sight)[-1] for node in self.real for it in self[node].operands}
        self.roots = [node for node in reversed(self.real) if node not in read]

    def _real(self, sight: Sight) -> list[fx.Node]:
        return [node for node in self.graph.nodes if self.is_real(node, sight)]


@dataclass(frozen=True)
class Pairing:
    pairs: Mapping[Pair, None] = field(default_factory=dict)
    # Of a rough search: each operand of the pattern as a chain to its source, with the graph's operand and its chain.
    operands: tuple[tuple[list[fx.Node], Use, list[fx.Node]], ...] = ()
    floats: tuple[torch.SymFloat, ...] = ()  # which may change, and were taken at their present values
    fault: Fault | None = None

    @property
    def members(self) -> dict[fx.Node, None]:
        return {node: None for _, node in self.pairs}


class _Mismatch(Exception):
    pass


class Search:
    """With `inputs` it is exact. A `tolerant` one gives pairings that have one fault as well.

    `eligible` has the nodes that may be matched, with their positions.
    """

    def __init__(
        self,
        pattern: Pattern,
        graph: Terms,
        eligible: Mapping[fx.Node, int],
        inputs: Mapping[fx.Node, fx.Node] | None = None,
        tolerant: bool = False,
        keeps_gradients: bool = False,
    ) -> None:
        self.pattern, self.graph, self.eligible, self.inputs = pattern, graph, eligible, inputs
        self.tolerant, self.sight, self.steps = tolerant, pattern.sight, 0
        self.keeps_gradients = keeps_gradients
        self.furthest: tuple[int, Fault] | None = None  # the fault that came after the most pairs

    def starting_at(self, node: fx.Node) -> Iterator[Pairing]:
        """Those in which the pattern's last op is this node."""
        first, *others = self.pattern.roots
        for pairing in self._solve([(first, node)], Pairing()):
            yield from self._roots(others, pairing)

    def around(self, sources: Sequence[fx.Node]) -> Iterator[Pairing]:
        """Those that lie just after these nodes."""
        for node in self._after(sources, self.pattern.roots[0]):
            yield from self.starting_at(node)

    def with_twins(self, pairing: Pairing) -> Pairing:
        """Adds the nodes that compute again what the pattern does, as when three layers each quantize one input."""
        for ours in self.pattern.real:
            sources = {self.pattern.chain(it.node, self.sight)[-1] for it in self.pattern[ours].operands}
            paired = [theirs for node, theirs in pairing.pairs if node in sources]
            for reader in [reader for node in paired for reader in self.graph.readers(node, self.sight)]:
                self.steps = 0
                pairing = next(self._solve([(ours, reader)], pairing), pairing)
        return self._with_items(pairing)

    def _with_items(self, pairing: Pairing) -> Pairing:
        pattern, graph = self.pattern, self.graph
        items = {
            (item, user): None
            for item in pattern.items
            for ours, theirs in pairing.pairs
            for user in theirs.users
            if item.args[0] is ours and graph[user].arguments.get("index") == pattern[item].arguments["index"]
        }
        return pairing if items.keys() <= pairing.pairs.keys() else replace(pairing, pairs={**pairing.pairs, **items})

    def _roots(self, roots: Sequence[fx.Node], pairing: Pairing) -> Iterator[Pairing]:
        if not roots:
            yield pairing if self.inputs is None else self._with_items(pairing)
            return
        sources = [*(members := pairing.members), *(chain[-1] for _, _, chain in pairing.operands)]
        # An input may serve every layer. The nearest comes first, and one that is earlier, as in the pattern.
        start = self.eligible.get(sources[0], 0) if sources else 0
        others = (node for node in self._after(sources, roots[0]) if node in self.eligible and node not in members)
        for node in sorted(others, key=lambda it: (self.eligible[it] > start, abs(self.eligible[it] - start))):
            for found in self._solve([(roots[0], node)], pairing):
                yield from self._roots(roots[1:], found)
        missing = f"has no {self.pattern[roots[0]].kind} with it, where the pattern has one"
        if pairing.pairs and (faulty := self._faulty(pairing, sources[0], missing)):
            yield from self._roots(roots[1:], faulty)

    def _after(self, sources: Sequence[fx.Node], ours: fx.Node) -> list[fx.Node]:
        """The nodes of this one's kind that the pattern's ops could lead to."""
        kinds, found = {self.pattern[node].kind for node in self.pattern.real}, dict.fromkeys(sources)
        last = list(found)
        for _ in self.pattern.real:
            readers = (it for node in last for it in self.graph.readers(node, self.sight) if it not in found)
            last = list(dict.fromkeys(it for it in readers if self.graph[it].kind in kinds))
            found |= dict.fromkeys(last)
        kind = self.pattern[ours].kind
        return sorted(node for node in found if self.graph[node].kind == kind)

    def _solve(self, todo: list[Pair], pairing: Pairing) -> Iterator[Pairing]:
        while todo and todo[-1] in pairing.pairs:
            todo = todo[:-1]
        self.steps += 1
        if not todo:
            yield pairing
        elif self.steps < _MOST_STEPS:
            for more, found in self._pair(*todo[-1], pairing):
                yield from self._solve(todo[:-1] + more, found)

    def _pair(self, ours: fx.Node, theirs: fx.Node, pairing: Pairing) -> Iterator[tuple[list[Pair], Pairing]]:
        """Each way to pair the two, with the pairs that must then follow."""
        first, second = self.pattern[ours], self.graph[theirs]
        if reason := self._difference(ours, theirs):
            is_alike = len(first.operands) == len(second.operands) > 0 and theirs in self.eligible
            # One op of two is no likeness, unless the other at least takes as many tensors.
            if (faulty := self._faulty(pairing, theirs, reason)) and (is_alike or len(self.pattern.real) > 2):
                yield [], faulty
                if is_alike:
                    yield from self._operands(theirs, first.operands, second.operands, faulty)
            return
        pairing = replace(pairing, pairs={**pairing.pairs, (ours, theirs): None}) if ours.op != "get_attr" else pairing
        for other in _orders(second):
            yield from self._operands(theirs, dict(first.arguments), dict(other.arguments), pairing)

    def _difference(self, ours: fx.Node, theirs: fx.Node) -> str | None:
        first, second = self.pattern[ours], self.graph[theirs]
        if first.kind != second.kind or first.arguments.keys() != second.arguments.keys():
            kind = f"another form of {second.kind}" if first.kind == second.kind else second.kind
            return f"is {kind}, where the pattern has {first.kind}"
        if ours.op == "get_attr":
            return None if _same_constant(ours, theirs) else "holds other values than the pattern's constant"
        if theirs not in self.eligible:
            return "came of an earlier match"
        if self.inputs is None:
            return None
        if len({(x.dtype, x.device) for x in value([ours, theirs]) if isinstance(x, Tensor)}) > 1:
            return f"gives {described(value(theirs))}, where the pattern gives {described(value(ours))}"
        return None

    def _operands(
        self, node: fx.Node, ours: Any, theirs: Any, pairing: Pairing
    ) -> Iterator[tuple[list[Pair], Pairing]]:
        walk = _Walk(self, node, pairing)
        try:
            walk.compare("", ours, theirs)
        except _Mismatch as error:
            if not (faulty := self._faulty(walk.pairing, node, str(error))):
                return
            walk.pairing = faulty
        # The pairs that cannot be come first, which ends a wrong order of operands at once.
        likely = sorted(walk.todo, key=lambda pair: self.pattern[pair[0]].kind != self.graph[pair[1]].kind)
        yield likely, walk.pairing

    def _faulty(self, pairing: Pairing, node: fx.Node, reason: str) -> Pairing | None:
        if self.furthest is None or len(pairing.pairs) > self.furthest[0]:
            self.furthest = len(pairing.pairs), (node, reason)
        return replace(pairing, fault=(node, reason)) if self.tolerant and pairing.fault is None else None


class _Walk:
    """Compares the arguments of one pair."""

    def __init__(self, search: Search, node: fx.Node, pairing: Pairing) -> None:
        self.search, self.node, self.pairing = search, node, pairing
        self.todo: list[Pair] = []

    def compare(self, name: Any, ours: Any, theirs: Any) -> None:
        is_exact = self.search.inputs is not None
        if isinstance(theirs, Use) and not isinstance(ours, Use):
            if (number := varying_float(theirs.node)) is None:
                raise _Mismatch(f"takes a tensor as {name}, where the pattern takes none")
            theirs, self.pairing = float_hint(number), replace(self.pairing, floats=(*self.pairing.floats, number))
        if isinstance(ours, dict):
            for key, item in ours.items():
                self.compare(key, item, theirs[key])
        elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
            for first, second in zip(ours, theirs):
                self.compare(name, first, second)
        elif isinstance(ours, Use):
            if not isinstance(theirs, Use):
                raise _Mismatch(f"takes {theirs!r} as {name}, where the pattern takes a tensor")
            (self._exactly if is_exact else self._roughly)(name, ours, theirs)
        elif _holds_operands(ours) or _holds_operands(theirs):
            raise _Mismatch(f"takes another number of tensors as {name} than the pattern does")
        elif is_exact and not _same_literal(*(self._from_the_end(name, it) for it in (ours, theirs))):
            raise _Mismatch(f"has {name}={theirs!r}, where the pattern has {ours!r}")

    def _from_the_end(self, name: Any, literal: Any) -> Any:
        tensors = [x for x in value([self.node, *self.node.all_input_nodes[:1]]) if isinstance(x, Tensor)]
        is_dim = name in ("dim", "dims") and type(literal) is int and literal >= 0 and tensors
        return literal - max(x.dim() for x in tensors) if is_dim else literal

    def _chains(self, ours: Use, theirs: Use) -> tuple[list[fx.Node], list[fx.Node]]:
        search = self.search
        return search.pattern.chain(ours.node, search.sight), search.graph.chain(theirs.node, search.sight)

    def _roughly(self, name: Any, ours: Use, theirs: Use) -> None:
        first, second = self._chains(ours, theirs)
        if first[-1].op != "placeholder":
            self.todo.append((first[-1], second[-1]))
        elif any(chain[-1] is first[-1] and other[-1] is not second[-1] for chain, _, other in self.pairing.operands):
            raise _Mismatch(f"takes another tensor as {name}, where the pattern uses one tensor twice")
        self.pairing = replace(self.pairing, operands=(*self.pairing.operands, (first, theirs, second)))

    def _exactly(self, name: Any, ours: Use, theirs: Use) -> None:
        search, (first, second) = self.search, self._chains(ours, theirs)
        assert search.inputs is not None
        then = []
        if first[-1].op != "placeholder":
            self.todo.append((first[-1], second[-1]))
        else:
            then = search.graph.chain(search.inputs[first[-1]], search.sight)
            if then[-1] is not second[-1]:
                raise _Mismatch(f"takes another tensor as {name} than the pattern does")
            self.pairing = replace(self.pairing, operands=(*self.pairing.operands, (first, theirs, second)))
        if not (isinstance(ours.seen, Tensor) and isinstance(theirs.seen, Tensor)):
            return
        if not equal(ours.seen.shape, theirs.seen.shape):
            shapes = list(theirs.seen.shape), list(ours.seen.shape)
            raise _Mismatch("takes {} in the shape {}, where the pattern takes it in {}".format(name, *shapes))
        by_strides = any(map(is_by_strides, (self.node, *first, *second)))
        detached = {any(it.target is aten.detach.default for it in chain) for chain in (first + then, second)}
        if search.keeps_gradients and len(detached) > 1:
            raise _Mismatch(f"differs from the pattern in whether {name} is detached")
        # A wrapped write gives all of the tensor that it took a view of, so those must agree as well.
        tensors = [(ours.seen, theirs.seen), value((ours.node, theirs.node))]
        agree = all(same_arrangement(rearrangements(a, first, then), rearrangements(b, second)) for a, b in tensors)
        if not agree or (by_strides and not same_strides(ours.seen, theirs.seen)):
            raise _Mismatch(f"takes another view as {name} than the pattern does")


def _orders(term: Term) -> Iterator[Term]:
    yield term
    if term.kind in COMMUTATIVE and term.arguments.get("alpha", 1) == 1 and len(term.operands) == 2:
        (one, first), (other, second) = islice(term.arguments.items(), 2)
        if first.node is not second.node:
            yield Term(term.kind, {**term.arguments, one: second, other: first})


def _holds_operands(argument: Any) -> bool:
    return bool(Term("", {"": argument}).operands)


def _same_literal(first: Any, second: Any) -> bool:
    if is_symbolic(first) or is_symbolic(second):
        return all(is_symbolic(it) or isinstance(it, int | float) for it in (first, second)) and equal(
            [first], [second]
        )
    if isinstance(first, float) and isinstance(second, int | float) and (first == 0 or math.isnan(first)):
        return repr(first) == repr(float(second))
    return bool(first == second)


def _same_constant(ours: fx.Node, theirs: fx.Node) -> bool:
    first, second = attribute(ours), attribute(theirs)
    if isinstance(first, fx.GraphModule) and isinstance(second, fx.GraphModule):
        return first.code == second.code and not any(it.graph.find_nodes(op="get_attr") for it in (first, second))
    # Only what `torch.tensor(...)` spelt out is sure to stay as it is.
    if not all(user.target is aten.lift_fresh_copy.default for user in (*ours.users, *theirs.users)):
        return first is second
    with real_tensors():
        return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
