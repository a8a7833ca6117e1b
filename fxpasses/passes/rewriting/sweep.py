"""One rewrite's way through one graph: search roughly, guess the arguments, search exactly, place and replace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.fake_tensors import FakeTensorMode
from fxpasses.compat.fx_modules import is_erased
from fxpasses.compat.pattern_tracing import NeedsGuard, refusing_guards
from fxpasses.compat.symbolic_sizes import has_symbolic_sizes
from fxpasses.diagnostics.records import NearMiss
from fxpasses.diagnostics.wording import first_line_of
from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import described, same_type, value
from fxpasses.graphs.sources import source_line
from fxpasses.graphs.tracing import Dialect, insert
from fxpasses.passes.rewriting.binding import Arguments, results_of, written_inputs
from fxpasses.passes.rewriting.guessing import guesses
from fxpasses.passes.rewriting.placing import Site, commit, is_needed_afterwards, place
from fxpasses.passes.rewriting.search import Fault, Pairing, Pattern, Search
from fxpasses.passes.rewriting.terms import Sight, Terms

_MOST_PAIRINGS = 16  # from one node

Miss = tuple[float, Fault]  # with how near it came


@dataclass(frozen=True)
class Recipe:
    pattern: Callable[..., Any]
    replacement: Callable[..., Any]
    examples: tuple[Any, ...]
    when: Callable[..., Any] | None


class Sweep:
    def __init__(self, recipe: Recipe, graph: fx.Graph, mode: FakeTensorMode) -> None:
        self.recipe, self.graph, self.mode = recipe, Terms(graph), mode
        self.eligible = {node: i for i, node in enumerate(graph.nodes)}  # so that a replacement is never matched again
        self.traces: dict[Any, Any] = {}  # layers that are alike share them
        self.matches = 0
        self.misses: dict[fx.Node, Fault] = {}  # by the node where the pattern would have ended

    def replace_all(self, rough: Pattern, dialect: Dialect) -> None:
        kind = rough[rough.roots[0]].kind
        # Of several results that are alike, the last must be met first, or they would change places.
        for node in self._remaining(-1 if len(rough.roots) > 1 else 1):
            if self.graph[node].kind == kind:
                pairings = list(islice(Search(rough, self.graph, self.eligible).starting_at(node), _MOST_PAIRINGS))
                if pairings and (fault := self._replace(rough, dialect, node, pairings)):
                    self.misses.setdefault(node, fault)

    def near_misses(self, rough: Pattern) -> tuple[NearMiss, ...]:
        """Besides what came as far as an exact search: where one op differs, and two thirds are the pattern's."""
        faults = [fault for node, fault in self.misses.items() if not is_erased(node)]
        for node in (it for it in self._remaining() if it not in self.misses and self.graph.is_real(it, rough.sight)):
            found = islice(Search(rough, self.graph, self.eligible, tolerant=True).starting_at(node), _MOST_PAIRINGS)
            best = max(found, key=lambda pairing: len(pairing.pairs), default=None)
            if best and best.fault and 3 * len(best.pairs) + (best.fault[0] is not node) >= 2 * len(rough.real):
                faults += [best.fault] if self.misses.keys().isdisjoint(best.members) else []
        return tuple(NearMiss(node.name, reason, source_line(node)) for node, reason in dict.fromkeys(faults))

    def _remaining(self, direction: int = 1) -> Iterator[fx.Node]:
        return (node for node in list(self.eligible)[::direction] if not is_erased(node))

    def _replace(self, rough: Pattern, dialect: Dialect, last: fx.Node, pairings: Sequence[Pairing]) -> Fault | None:
        """Gives the nearest miss, if no guess is a match."""
        misses: list[Miss] = [(-2, (last, "does not get a tensor for each of the pattern's"))]
        near = list({node: None for pairing in pairings for node in pairing.members})
        for guess in guesses(rough, self.graph, self.recipe.examples, pairings):
            arguments = Arguments(guess.arguments)
            if isinstance(traced := self._trace(self.recipe.pattern, dialect, arguments), str):
                misses.append((-1, (last, f"has arguments that the pattern refuses: {traced}")))
                continue
            if not (pattern := Pattern(traced, Sight.COPIES)).real:
                continue
            inputs = dict(zip(pattern.inputs, arguments.inputs, strict=True))
            search = Search(pattern, self.graph, self.eligible, inputs, keeps_gradients=not dialect.is_compiled)
            for pairing in islice((it for it in search.around(near) if last in it.members), _MOST_PAIRINGS):
                if not (fault := self._try(search, dialect, arguments, pairing)):
                    return None
                misses.append((float("inf"), fault))
            misses += [search.furthest] if search.furthest else []
        return max(misses, key=lambda miss: miss[0])[1]

    def _try(self, search: Search, dialect: Dialect, arguments: Arguments, pairing: Pairing) -> Fault | None:
        pattern, last = search.pattern, max(pairing.members)
        tensors = [it for it in arguments.inputs if isinstance(it, fx.Node)]
        if not isinstance(site := place(pattern, self.graph, pairing, tensors), Site):
            twins = search.with_twins(pairing)
            if twins is pairing or not isinstance(other := place(pattern, self.graph, twins, tensors), Site):
                return site
            pairing, site = twins, other
        with nullcontext() if dialect.is_compiled else refusing_guards(self.mode):
            replacement = self._refusal(dialect, arguments) or self._replacement(pattern, site, dialect, arguments)
        if isinstance(replacement, str):
            return last, f"ends a match, but {replacement}"
        for number in pairing.floats:
            float(number)  # which guards on its value
        build = NodeBuilder(site.members[-1].next, last, self.mode)
        results = insert(build, replacement, list(map(build.size, arguments.inputs)))
        commit(self.graph, site, build, results, site.members[-1].next)
        self.matches += 1
        return None

    def _refusal(self, dialect: Dialect, arguments: Arguments) -> str | None:
        try:
            if self.recipe.when is not None and not self.recipe.when(*arguments.seen):
                return "`when` refused it"
        except NeedsGuard as reason:
            return f"`when` cannot tell: {reason}"
        # It may have branched on a size, or made a number of one, and now that must be guarded.
        is_symbolic = any(isinstance(x, torch.SymInt) or has_symbolic_sizes(x) for x in arguments.fakes)
        again = is_symbolic and self._trace(self.recipe.pattern, dialect, arguments, adds_guards=True)
        return f"the pattern does not hold at all sizes: {again}" if isinstance(again, str) else None

    def _replacement(
        self, pattern: Pattern, site: Site, dialect: Dialect, arguments: Arguments
    ) -> fx.GraphModule | str:
        """Its graph, or how it does not fit."""
        traced = self._trace(self.recipe.replacement, dialect, arguments, adds_guards=True)
        if isinstance(traced, str):
            return f"the replacement refuses its arguments: {traced}"
        wanted, written = written_inputs(pattern.gm), written_inputs(traced)
        tensors = [i for i, x in enumerate(arguments.fakes) if isinstance(x, Tensor)]
        afterwards = {i: len(results_of(traced)) - len(tensors) + n for n, i in enumerate(tensors)}
        for i in wanted - written:
            updated = [node for node, result in site.exits.items() if result == afterwards[i]]
            if any(
                is_needed_afterwards(self.graph, site, it)
                for it in (updated if dialect.functional else [arguments.inputs[i]])
            ):
                return "the replacement leaves an argument as it was, which the pattern writes to and others then read"
        if written - wanted:
            traced = self._trace(self.recipe.replacement, dialect, arguments, True, frozenset(written - wanted))
        for ours, theirs in zip(value(results_of(pattern.gm)), value(results_of(traced)), strict=True):
            if not same_type(ours, theirs):
                return f"the replacement gives {described(theirs)}, where the pattern gives {described(ours)}"
        return traced

    def _trace(
        self,
        function: Callable[..., Any],
        dialect: Dialect,
        arguments: Arguments,
        adds_guards: bool = False,
        copied: frozenset[int] = frozenset(),
    ) -> Any:
        """A graph, or the text of the error. A guess may be of any shape, so errors are to be expected."""
        if (key := (id(function), adds_guards, dialect, arguments.key, copied)) not in self.traces:
            try:
                self.traces[key] = arguments.trace(function, dialect, self.mode, adds_guards, copied)
            except Exception as error:
                self.traces[key] = first_line_of(error) or type(error).__name__
        return self.traces[key]
