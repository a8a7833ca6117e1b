"""Matrix products. Which template computes each is decided later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxpasses.codegen.ir.sizes import hint
from fxpasses.codegen.ir.steps import Call, Product, View
from fxpasses.codegen.ir.values import FLOAT8S, HALVES
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.rules import aten, rule


def matrix_product(
    builder: Builder, op: str, out: View, a: View, b: View, bias: View | None, alpha: Any, beta: Any
) -> Any:
    plain_scales = all(isinstance(scale, int | float) for scale in (alpha, beta))
    if (
        out.dtype not in (*HALVES, torch.float32)
        or not plain_scales
        or {a.dtype, b.dtype} != {out.dtype}
        or a.numel == 0
    ):
        return NotImplemented
    # With beta = 0 the bias is not read, so that a NaN in it does not spread.
    bias = builder.store(bias).with_rank(3) if bias is not None and beta != 0 else None
    if bias is not None:  # a symbolic size is broadcast only if the guards hold it to 1
        pairs = zip(bias.sizes, out.with_rank(3).sizes, strict=True)
        bias = replace(bias, sizes=tuple(1 if hint(own) == 1 and own != whole else own for own, whole in pairs))
    a, b = builder.store(a).with_rank(3), builder.store(b).with_rank(3)
    builder.steps.append(Product(op, a, b, out.with_rank(3), bias, alpha, beta, tuple(builder.ops)))
    return out


@rule(aten.mm.default, aten.bmm.default)
def _mm(builder: Builder, out: View, a: View, b: View) -> Any:
    return matrix_product(builder, "mm" if len(a.sizes) == 2 else "bmm", out, a, b, None, 1, 0)


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(builder: Builder, out: View, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> Any:
    return matrix_product(builder, "addmm" if len(a.sizes) == 2 else "baddbmm", out, a, b, bias, alpha, beta)


def _narrow(builder: Builder, op: str, call: Call, scales: Sequence[View] = (), bias: View | None = None) -> Any:
    """A product of 8-bit operands. The library's call is kept as it was made, for when it is chosen."""
    (a, b, *_), out = call.args, call.kwargs["out"]
    if a.numel == 0:
        return NotImplemented
    a, b, *scales = (builder.store(view).with_rank(3) for view in (a, b, *scales))
    bias = bias and replace(builder.store(bias), sizes=(1, 1, b.sizes[2]), strides=(0, 0, bias.strides[-1]))
    builder.steps.append(Product(op, a, b, out.with_rank(3), bias, 1, 1, tuple(builder.ops), tuple(scales), call))
    return out


@rule(aten._int_mm.default)
def _int_mm(builder: Builder, out: View, a: View, b: View) -> Any:
    call = Call(aten._int_mm.out, (a, b), {"out": out}, mutates=(out.buffer,))
    return _narrow(builder, "int_mm", call) if a.dtype == b.dtype == torch.int8 else NotImplemented


@rule(aten._scaled_mm.default)
def _scaled_mm(
    builder: Builder, out: View, a: View, b: View, scale_a: View, scale_b: View, bias: View | None = None,
    scale_result: View | None = None, out_dtype: Any = None, use_fast_accum: bool = False,
) -> Any:  # fmt: skip
    """With a scale for each tensor, or for each row and column. Scales by block have layouts of the library's own."""
    pairs = (scale_a, (a.sizes[0], 1)), (scale_b, (1, b.sizes[1]))
    if not all(scale.dtype == torch.float32 and (scale.numel == 1 or scale.sizes == sizes) for scale, sizes in pairs):
        return NotImplemented
    if out.dtype in FLOAT8S or scale_result is not None or not {a.dtype, b.dtype} <= set(FLOAT8S):
        return NotImplemented
    arguments = a, b, scale_a, scale_b, bias, None, out_dtype, use_fast_accum
    call = Call(aten._scaled_mm.out, arguments, {"out": out}, mutates=(out.buffer,))
    return _narrow(builder, "scaled_mm", call, (scale_a, scale_b), bias)
