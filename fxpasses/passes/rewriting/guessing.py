"""What the pattern's arguments might be, given a rough match. An exact search then tries each guess."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, product
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.symbolic_sizes import float_hint, has_unbacked_symbols, is_symbolic
from fxpasses.graphs.metadata import layout_of
from fxpasses.graphs.nodes import value
from fxpasses.passes.rewriting.search import Pairing, Pattern
from fxpasses.passes.rewriting.terms import Term, Terms, Use, varying_float

_MOST_COMBINATIONS, _MOST_GUESSES = 1024, 24

Choice = tuple[int, Any]  # how unlikely it is, and a Use or a number


@dataclass(frozen=True)
class Guess:
    cost: int
    arguments: tuple[Any, ...]  # a Use for each tensor, and the other arguments as they are


def is_wildcard(example: Any) -> bool:
    return type(example) in (int, float)


def guesses(pattern: Pattern, graph: Terms, examples: Sequence[Any], pairings: Sequence[Pairing]) -> list[Guess]:
    """The likeliest first: those whose ranks and types are the examples', and whose views are the pattern's."""
    found: dict[Any, Guess] = {}
    for pairing in pairings:
        inputs = iter(pattern.inputs)
        choices = [
            _tensors(next(inputs), it, pairing)
            if isinstance(it, Tensor)
            else _numbers(pattern, graph, it, pairing)
            if is_wildcard(it)
            else [(0, it)]
            for it in examples
        ]
        for combination in islice(product(*choices), _MOST_COMBINATIONS):
            guess = Guess(sum(cost for cost, _ in combination), tuple(it for _, it in combination))
            found.setdefault(tuple(map(_identity, guess.arguments)), guess)
    return heapq.nsmallest(_MOST_GUESSES, found.values(), key=lambda guess: guess.cost)


def _identity(argument: Any) -> Any:
    return (argument.node, layout_of(argument.seen)) if isinstance(argument, Use) else layout_of(argument)


def _tensors(placeholder: fx.Node, example: Tensor, pairing: Pairing) -> list[Choice]:
    found: dict[Any, Choice] = {}
    for ours, operand, theirs in (it for it in pairing.operands if it[0][-1] is placeholder):
        # A wrapped write may take a view that is no node.
        steps = [operand] * operand.is_a_view + [Use(node, value(node)) for node in theirs]
        for depth, it in enumerate(steps):
            if isinstance(it.seen, Tensor):
                casts = _casts([step.node for step in steps[: depth + 1]]) - _casts(ours)
                unlike = 2 * abs(it.seen.dim() - example.dim()) + 2 * abs(casts) + (it.seen.dtype != example.dtype)
                found.setdefault(_identity(it), (abs(depth + 1 - len(ours)) + unlike, it))
    return sorted(found.values(), key=lambda choice: choice[0])


def _casts(chain: Sequence[fx.Node]) -> int:
    dtypes = [x.dtype for x in value(list(chain)) if isinstance(x, Tensor)]
    return sum(first != second for first, second in pairwise(dtypes))


def _numbers(pattern: Pattern, graph: Terms, example: Any, pairing: Pairing) -> list[Choice]:
    """What the graph has wherever the pattern has the example."""
    passing = ((a, b) for ours, _, theirs in pairing.operands for a, b in product(ours[:-1], theirs[:-1]))
    terms = [(pattern[ours], graph[theirs]) for ours, theirs in (*pairing.pairs, *passing)]
    seen = [it for ours, theirs in terms if ours.kind == theirs.kind for it in _beside(example, ours, theirs)]
    # Where the pattern has the same number as a literal, the graph has it too.
    distinct = {layout_of(number): number for number in seen}
    return [(layout_of(example) == key, number) for key, number in distinct.items()] or [(1, example)]


def _beside(example: Any, ours: Term, theirs: Term) -> Iterator[Any]:
    for name, first in ours.arguments.items():
        second = theirs.arguments.get(name)
        are_lists = isinstance(first, list | tuple) and isinstance(second, list | tuple)
        for a, b in zip(first[::-1], second[::-1]) if are_lists else [(first, second)]:  # type: ignore[index]
            if is_wildcard(a) and a in (example, array("f", [example])[0]):  # some ops round it to float32
                b = varying_float(b.node) if isinstance(b, Use) else b
                if is_wildcard(b) or (is_symbolic(b) and not has_unbacked_symbols(b)):
                    yield float_hint(b) if isinstance(b, torch.SymFloat) else b


def appears_in(pattern: Pattern, example: Any) -> bool:
    terms = (pattern[node] for node in pattern.graph.nodes)
    return any(True for term in terms for _ in _beside(example, term, term))
