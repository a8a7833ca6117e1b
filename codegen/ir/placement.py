"""Moves a formula onto a tile, whose edge may lie outside the formula's axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fxpasses.codegen.ir.index import Axis, Index
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.values import Indirect, Load, Substitution, Value


@dataclass(frozen=True)
class Placement:
    """Where some of a step's axes are, and for each the condition under which that is inside it."""

    at: Mapping[Axis, Index] = field(default_factory=dict)
    exists: Mapping[Axis, Value] = field(default_factory=dict)

    def __or__(self, other: Placement) -> Placement:
        return Placement({**self.at, **other.at}, {**self.exists, **other.exists})

    def __call__(self, node: Node) -> Value:
        """The formula there, with nothing loaded from outside."""

        def restrict(node: Node) -> Node:
            if not isinstance(node, Load | Indirect):
                return node
            mask = node.mask
            for axis, condition in self.exists.items():
                mask = mask & condition if axis in node.axes else mask
            return node.rebuild(node.children[0], mask)

        return Substitution(self.at)(Rewriter(restrict)(node))
