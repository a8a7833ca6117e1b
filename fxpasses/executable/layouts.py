"""Where a tensor's elements lie."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from fxpasses.executable.formulas import Number, Symbols, value_at


class SizedLayout(NamedTuple):
    """A Layout at known sizes."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugated: bool
    negated: bool


class Layout(NamedTuple):
    """A tensor, `offset` bytes after another's address."""

    dtype: torch.dtype
    sizes: tuple[Number, ...]
    strides: tuple[Number, ...]
    offset: Number = 0
    conjugated: bool = False
    negated: bool = False

    def at(self, symbols: Symbols) -> SizedLayout:
        sizes, strides = (tuple([value_at(n, symbols) for n in part]) for part in (self.sizes, self.strides))
        return SizedLayout(self.dtype, sizes, strides, value_at(self.offset, symbols), self.conjugated, self.negated)


def elements_are_apart(sizes: Iterable[int], strides: Iterable[int]) -> bool:
    """Whether no two elements share an address."""
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True
