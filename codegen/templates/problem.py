"""A matrix product as heuristics and lookup tables see it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxpasses.codegen.ir.padding import exact_symbols
from fxpasses.codegen.ir.program import Product, View
from fxpasses.codegen.ir.sizes import hint, quotient, show
from fxpasses.codegen.templates.expansions import library_call
from fxpasses.codegen.templates.table import AT


@dataclass(frozen=True)
class Problem:
    """`batch` products of an m x k matrix `a` and a k x n matrix `b`. A symbolic size is its range's top."""

    op: str  # "mm", "addmm", "bmm" or "baddbmm"
    dtype: torch.dtype
    batch: int
    m: int
    n: int
    k: int
    symbolic: frozenset[str]  # which of "batch", "m", "n" and "k" may change
    a_strides: tuple[int, int]
    b_strides: tuple[int, int]
    fused: tuple[str, ...]  # the pointwise ops that read the result
    tf32: bool
    layout: str  # every operand's sizes and strides
    columns: int  # n, plus that of the like products that can share its launch
    absorbed: bool  # a reduction would take in the `fused` ops anyway, so that an epilogue saves no kernel
    aligned: bool  # both operands can be loaded 16 bytes at a time, at every size
    pads: bool  # one recording of the library's call can serve a range of sizes

    @classmethod
    def of(
        cls, product: Product, fused: tuple[str, ...], tf32: bool, columns: int = 0, absorbed: bool = False
    ) -> Problem:
        a, b = product.a, product.b
        sizes = dict(zip(("batch", "m", "n", "k"), (*product.out.sizes, a.sizes[2]), strict=True))
        batch, m, n, k = map(hint, sizes.values())
        symbolic = frozenset(name for name, size in sizes.items() if type(size) is not int)
        operands = {"a": a, "b": b, "bias": product.bias}
        layout = " ".join(f"{name}={_describe(view)}" for name, view in operands.items() if view is not None)
        left, right = ((hint(view.strides[1]), hint(view.strides[2])) for view in (a, b))
        tf32 = tf32 and a.dtype == torch.float32
        facts = columns or n, absorbed, _is_aligned(a) and _is_aligned(b), not exact_symbols(library_call(product))
        return cls(product.op, a.dtype, batch, m, n, k, symbolic, left, right, fused, tf32, layout, *facts)

    @property
    def type_name(self) -> str:
        return "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")

    @property
    def key(self) -> str:
        """Names the product in a lookup table."""
        sizes = ",".join(f"{name}={getattr(self, name)}" for name in sorted(self.symbolic))
        return f"{self.op} {self.type_name} {self.layout} fused={','.join(self.fused) or 'none'}{sizes and AT + sizes}"

    def __str__(self) -> str:
        return f"{self.op} {self.type_name} {f'{self.batch} of ' * (self.batch > 1)}{self.m}x{self.n}x{self.k}"


def _is_aligned(view: View) -> bool:
    low, high = sorted(view.strides[1:], key=hint)
    return low in (0, 1) and quotient(high * view.dtype.itemsize, 16) is not None


def _describe(view: View) -> str:
    """As "16x2048/2048,1". A symbolic size is "?", since symbols' names differ from one program to the next."""
    first = int(view.sizes[0] == 1)
    sizes, strides = ([show(n) if type(n) is int else "?" for n in part[first:]] for part in (view.sizes, view.strides))
    return f"{'x'.join(sizes)}/{','.join(strides)}"
