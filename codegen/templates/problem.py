"""A matrix product, or attention, as heuristics and lookup tables see it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.buffers import WIDEST_ACCESS
from fxpasses.codegen.ir.padding import exact_symbols
from fxpasses.codegen.ir.sizes import hint, quotient, show
from fxpasses.codegen.ir.sizes import product as size_product
from fxpasses.codegen.ir.steps import Call, Product, View
from fxpasses.codegen.templates.attention_skipping import may_hide
from fxpasses.codegen.templates.attention_tiles import packed_heads
from fxpasses.codegen.templates.expansions import library_call
from fxpasses.codegen.templates.table import AT
from fxpasses.ops.nests import leaves


@dataclass(frozen=True)
class Problem:
    """`batch` products of an m x k matrix `a` and a k x n matrix `b`. A symbolic size is its range's top."""

    op: str  # "mm", "addmm", "bmm", "baddbmm", "int_mm" or "scaled_mm"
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
    formula: str = ""  # "a" or "b", if the templates compute that operand as they go. Only the library needs it stored.
    bits: float = 0  # that the formula loads for each element, scales aside
    run: int = 0  # its elements along K in 16 bytes, or 0 if a thread could load those only in small pieces
    across: bool = False  # its neighbours in memory do not lie along K
    shuffled: bool = False  # its words are out of K's order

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
        problem = cls(product.op, a.dtype, batch, m, n, k, symbolic, left, right, fused, tf32, layout, *facts)
        if (formula := product.formula) is None:
            return problem
        layout += f" {formula.name}_bits={formula.bits:.3g}/{formula.run}{'t' * formula.across}{'s' * formula.shuffled}"
        traits = {name: getattr(formula, name) for name in ("bits", "run", "across", "shuffled")}
        return replace(problem, layout=layout, formula=formula.name, **traits)

    @property
    def has_library(self) -> bool:
        """On a GPU, torch's integer product refuses few rows and odd sizes. A range's top may hide either."""
        return self.op != "int_mm" or (self.m > 32 and self.n % 8 == self.k % 8 == 0)

    @property
    def key(self) -> str:
        """Names the product in a lookup table."""
        return f"{_title(self)} {self.layout} fused={','.join(self.fused) or 'none'}{_tops(self)}"

    def __str__(self) -> str:
        return _summary(self) + f", {self.formula} from {self.bits:.3g} bits" * bool(self.formula)


@dataclass(frozen=True)
class AttentionProblem:
    """`batch` heads, in each of which m rows meet n columns. A symbolic size is its range's top."""

    op: str  # "sdpa", "softmax" (written out), "flex", or its backward's "flex_queries" and "flex_keys"
    dtype: torch.dtype
    batch: int
    m: int
    n: int
    k: int  # the larger of the keys' and the values' head sizes
    symbolic: frozenset[str]  # which of "batch", "m" and "n" may change
    group: int  # heads that share a tile, because they share their keys
    masked: bool  # a mask may hide whole blocks, which no block mask lists
    blocks: tuple[int, int]  # the rows and the columns in a block of the block mask, or all of them
    tf32: bool
    has_softmax: bool
    has_library: bool
    has_bias: bool  # the library would be handed a mask, or a bias, as a tensor
    pads: bool  # one recording of the library's call can serve a range of sizes
    layout: str
    fused: tuple[str, ...] = ()

    @classmethod
    def of(cls, step: Attention, tf32: bool) -> AttentionProblem:
        sizes = {"batch": size_product(a.extent for a in step.batch), "m": step.rows.extent, "n": step.columns.extent}
        batch, m, n = map(hint, sizes.values())
        dtype, group, masked = step.sums[0].operand.dtype, packed_heads(step), not step.listings and may_hide(step)
        blocks = next(((hint(each.height), hint(each.width)) for each in step.listings), (m * group, n))
        mask = "{}x{}".format(*blocks) if step.listings else "yes" if masked else "none"
        shape = "x".join(str(size) if type(size) is int else "?" for size in sizes.values())
        return cls(
            *(step.op, dtype, batch, m, n, step.head_size),
            symbolic=frozenset(name for name, size in sizes.items() if type(size) is not int),
            group=group,
            masked=masked,
            blocks=blocks,
            tf32=tf32 and dtype == torch.float32 and step.op != "sdpa",  # whose kernels ignore the setting
            has_softmax=step.softmax is not None,
            has_library=step.library is not None,
            has_bias=isinstance(step.library, Call) and len(_tensors(step.library)) > 3,
            pads=isinstance(step.library, Call) and not exact_symbols(step.library),
            layout=f"{shape} head={step.head_size} group={group} mask={mask}",
        )

    @property
    def key(self) -> str:
        return f"{_title(self)} {self.layout}{_tops(self)}"

    def __str__(self) -> str:
        return _summary(self)


def _tensors(call: Call) -> list[View]:
    return [leaf for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, View)]


def _title(p: Problem | AttentionProblem) -> str:
    type_name = "tf32" if p.tf32 else str(p.dtype).removeprefix("torch.")
    return f"{p.op} {type_name}"


def _summary(p: Problem | AttentionProblem) -> str:
    return f"{_title(p)} {f'{p.batch} of ' * (p.batch > 1)}{p.m}x{p.n}x{p.k}"


def _tops(p: Problem | AttentionProblem) -> str:
    sizes = ",".join(f"{name}={getattr(p, name)}" for name in sorted(p.symbolic))
    return sizes and AT + sizes


def _is_aligned(view: View) -> bool:
    low, high = sorted(view.strides[1:], key=hint)
    return low in (0, 1) and quotient(high * view.dtype.itemsize, WIDEST_ACCESS) is not None


def _describe(view: View) -> str:
    """As "16x2048/2048,1". A symbolic size is "?", since symbols' names differ from one program to the next."""
    first = int(view.sizes[0] == 1)
    sizes, strides = ([show(n) if type(n) is int else "?" for n in part[first:]] for part in (view.sizes, view.strides))
    return f"{'x'.join(sizes)}/{','.join(strides)}"
