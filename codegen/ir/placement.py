"""Moves a formula onto a tile, whose edge may lie outside the formula's axes."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from fxpasses.codegen.ir.index import Axis, Index
from fxpasses.codegen.ir.node import Node
from fxpasses.codegen.ir.values import TRUE, Masking, Substitution, Value


@dataclass(frozen=True)
class Placement:
    """Where some of a step's axes are, and for each the condition under which that is inside it."""

    at: Mapping[Axis, Index] = field(default_factory=dict)
    exists: Mapping[Axis, Value] = field(default_factory=dict)

    def __or__(self, other: Placement) -> Placement:
        return Placement({**self.at, **other.at}, {**self.exists, **other.exists})

    def __call__(self, node: Node) -> Value:
        """The formula there, with nothing loaded from outside."""

        def condition_for(access: Node) -> Value:
            return reduce(operator.and_, (test for axis, test in self.exists.items() if axis in access.axes), TRUE)

        return Substitution(self.at)(Masking(condition_for)(node))
