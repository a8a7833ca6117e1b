"""Memory as the code generator sees it while it builds a program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fxpasses.codegen.ir.sizes import Size, hint, normal
from fxpasses.executable.layouts import elements_are_apart
from fxpasses.executable.plans import Role

WIDEST_ACCESS = 16  # the bytes that a thread loads at once


@dataclass(eq=False)
class Buffer:
    """A range of memory. The caller provides inputs, outputs and scratch; a library call allocates its results."""

    name: str
    role: Role
    dtype: torch.dtype  # what it is usually read as
    numel: Size
    alias_of: Buffer | None = field(default=None, repr=False)  # an earlier input that may overlap this one
    rewritten: bool = False  # written in place, or with gaps, so that no single store defines it
    in_parts: bool = False  # defined by several stores that do not overlap, and so need no order
    sizes: tuple[Size, ...] | None = None  # of the tensor that it was made for, which reports show

    @property
    def shape(self) -> tuple[Size, ...]:
        return (self.numel,) if self.sizes is None else self.sizes

    @cached_property
    def nbytes(self) -> Size:
        return normal(self.numel * self.dtype.itemsize)

    @property
    def storage(self) -> Buffer:
        """What orders reads and writes: buffers that may overlap have the same storage."""
        return self.alias_of or self


# Calls whose order matters for reasons that no buffer shows (the random generator, say) all write this one.
EFFECTS = Buffer("effects", "result", torch.uint8, 0)


def span(sizes: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The number of elements from a tensor's first to its last."""
    if 0 in sizes:
        return 0
    return normal(1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)))


def is_disjoint(sizes: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether no two elements share an address, at the traced sizes."""
    return elements_are_apart(map(hint, sizes), map(hint, strides))
