"""Convolutions. The library computes all but the pointwise ones, and their bias is left to whatever reads them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fxpasses.codegen.ir.index import coordinates, dense_order
from fxpasses.codegen.ir.sizes import product
from fxpasses.codegen.ir.steps import Call, View
from fxpasses.codegen.ir.values import HALVES, cast, wide
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.products import matrix_product
from fxpasses.codegen.lower.rules import aten, rule


def _pixels(image: View) -> View | None:
    """A channels-last image as a matrix with one row a pixel."""
    at = coordinates(image.sizes)
    in_order = [axis for index in (at[0], *at[2:], at[1]) for axis in index.axes]
    if dense_order(image.address(at) - image.offset) != in_order:
        return None
    channels = image.sizes[1]
    return replace(image, sizes=(product((image.sizes[0], *image.sizes[2:])), channels), strides=(channels, 1))


@rule(aten.convolution.default)
def _convolution(builder: Builder, out: View, x: View, weight: View, bias: View | None, *settings: Any) -> Any:
    """A 1x1 convolution of a channels-last image is a product, and so can take an epilogue.

    float32 stays with the library, where convolutions have a TF32 setting of their own.
    """
    stride, padding, _, transposed, _, groups = settings
    plain = not transposed and groups == 1 and {*weight.sizes[2:], *stride} == {1} and set(padding) == {0}
    pixels, result = _pixels(x), _pixels(out)
    if plain and out.dtype in HALVES and pixels is not None and result is not None:
        matrix = replace(weight, sizes=weight.sizes[1::-1], strides=weight.strides[1::-1])
        return matrix_product(builder, "mm" if bias is None else "addmm", result, pixels, matrix, bias, 1, 1)
    if bias is None or not out.dtype.is_floating_point:
        return NotImplemented
    # cuDNN takes no bias, so eager too rounds the sum and then adds it, in a kernel of its own.
    sums, dtype = builder.allocate(out.sizes, out.dtype, out.strides, "result"), wide(out.dtype)
    arguments = builder.store(x), builder.store(weight), None, *settings
    call = Call(aten.convolution.default, arguments, {}, (sums,), site=builder.name, ops=tuple(builder.ops))
    builder.steps.append(call)
    return builder.define(out, lambda at: cast(sums.load(at), dtype) + cast(builder.read(bias, at[1:2]), dtype))


def writing_in_place(call: Call) -> Call | None:
    """A convolution that writes to memory which it is given, for a result that would else be copied there."""
    if call.target is not aten.convolution.default or call.args[2] is not None or (out := call.results[0]) is None:
        return None
    return Call(aten.convolution.out, call.args, {"out": out}, mutates=(out.buffer,), site=call.site, ops=call.ops)
