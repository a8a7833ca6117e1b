"""Finds the values that tell a partition its symbols.

A compiler reads a symbol from an input that is just that symbol, or has it as a size or a stride. It cannot get s0 and
s1 out of a size of s0*s1.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from fxpasses.compat.symbolic_sizes import expression_of, has_symbolic_sizes
from fxpasses.ops.nests import leaves
from fxpasses.partition.facts import Facts


class SymbolSources:
    """`stages` has the graph's inputs, and then each partition's nodes, in run order."""

    def __init__(self, stages: Sequence[Sequence[fx.Node]], facts: Facts) -> None:
        self.stages, self.facts = stages, facts

    def lacking(self, inputs: Iterable[fx.Node], stage: int) -> list[fx.Node]:
        """What else that stage must take: for each hidden symbol an earlier number or, failing that, a tensor."""
        given = {formula for node in inputs for formula in _formulas(self.facts.value(node))}
        hidden = {symbol for formula in given for symbol in formula.free_symbols} - given
        found: list[fx.Node] = []
        for symbol in sorted(hidden, key=str):
            holders = (self._first.get((symbol, is_number)) for is_number in (True, False))
            found += [node for at, node in filter(None, holders) if at < stage][:1]
        return list(dict.fromkeys(found))

    @cached_property
    def _first(self) -> dict[tuple[Any, bool], tuple[int, fx.Node]]:
        first: dict[tuple[Any, bool], tuple[int, fx.Node]] = {}
        for stage, nodes in enumerate(self.stages):
            for node in nodes:
                if isinstance(value := self.facts.value(node), torch.Tensor | torch.SymInt):
                    for formula in _formulas(value):
                        first.setdefault((formula, isinstance(value, torch.SymInt)), (stage, node))
        return first


def _formulas(value: Any) -> Iterator[Any]:
    for leaf in leaves(value):
        numbers: Sequence[Any] = (leaf,)
        if isinstance(leaf, torch.Tensor):
            has_some = has_symbolic_sizes(leaf) and leaf.layout is torch.strided and not leaf.is_nested
            numbers = (*leaf.shape, *leaf.stride()) if has_some else ()
        yield from (expression_of(number) for number in numbers if isinstance(number, torch.SymInt))
