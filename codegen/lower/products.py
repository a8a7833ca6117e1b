"""Matrix products. Which template computes each is decided later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxpasses.codegen.ir.index import coordinates, dense_order
from fxpasses.codegen.ir.sizes import hint, product
from fxpasses.codegen.ir.steps import Call, Product, View
from fxpasses.codegen.ir.values import FLOAT8S, HALVES
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.rules import aten, rule


def _product(builder: Builder, op: str, out: View, a: View, b: View, bias: View | None, alpha: Any, beta: Any) -> Any:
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
    return _product(builder, "mm" if len(a.sizes) == 2 else "bmm", out, a, b, None, 1, 0)


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(builder: Builder, out: View, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product(builder, "addmm" if len(a.sizes) == 2 else "baddbmm", out, a, b, bias, alpha, beta)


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


def _pixels(image: View) -> View | None:
    """A channels-last image as a matrix with one row a pixel."""
    at = coordinates(image.sizes)
    in_order = [axis for index in (at[0], *at[2:], at[1]) for axis in index.axes]
    if dense_order(image.address(at) - image.offset) != in_order:
        return None
    channels = image.sizes[1]
    return replace(image, sizes=(product((image.sizes[0], *image.sizes[2:])), channels), strides=(channels, 1))


@rule(aten.convolution.default)
def _pointwise_convolution(
    builder: Builder, out: View, x: View, weight: View, bias: View | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int,
) -> Any:  # fmt: skip
    """A 1x1 convolution of a channels-last image is a product, and so can take an epilogue.

    float32 stays with the library, where convolutions have a TF32 setting of their own.
    """
    plain = not transposed and groups == 1 and {*weight.sizes[2:], *stride} == {1} and set(padding) == {0}
    pixels, result = _pixels(x), _pixels(out)
    if not plain or out.dtype not in HALVES or pixels is None or result is None:
        return NotImplemented
    matrix = replace(weight, sizes=weight.sizes[1::-1], strides=weight.strides[1::-1])
    return _product(builder, "mm" if bias is None else "addmm", result, pixels, matrix, bias, 1, 1)
