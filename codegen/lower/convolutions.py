"""Convolutions. The library computes those whose windows overlap, and their bias is left to whatever reads them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fxpasses.codegen.ir.buffers import WIDEST_ACCESS
from fxpasses.codegen.ir.index import Index, coordinates, dense_order, dense_strides
from fxpasses.codegen.ir.sizes import hint, product
from fxpasses.codegen.ir.steps import Call, View
from fxpasses.codegen.ir.values import HALVES, Value, cast, wide
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.products import matrix_product
from fxpasses.codegen.lower.rules import aten, rule
from fxpasses.ops.facts import per_dimension


def _pixels(image: View) -> View | None:
    """A channels-last image as a matrix with one row a pixel."""
    at = coordinates(image.sizes)
    in_order = [axis for index in (at[0], *at[2:], at[1]) for axis in index.axes]
    if dense_order(image.address(at) - image.offset) != in_order:
        return None
    channels = image.sizes[1]
    return replace(image, sizes=(product((image.sizes[0], *image.sizes[2:])), channels), strides=(channels, 1))


def _patches(builder: Builder, x: View, weight: View, out: View) -> tuple[View, View] | None:
    """The image with one row a patch, and the weight as a matrix. A row runs as the weight does through memory."""
    order = sorted(range(1, len(weight.sizes)), key=lambda dim: -hint(weight.strides[dim]))
    sizes = [weight.sizes[dim] for dim in order]
    if any(size != 1 and weight.strides[dim] != step for dim, size, step in zip(order, sizes, dense_strides(sizes))):
        return None
    places, length = (out.sizes[0], *out.sizes[2:]), product(sizes)

    def element(at: list[Index]) -> Value:
        within = dict(zip(order, at[len(places) :], strict=True))
        pixel = (at[dim - 1] * weight.sizes[dim] + within[dim] for dim in range(2, len(weight.sizes)))
        return builder.read(x, [at[0], within[1], *pixel])

    patches = builder.define(builder.allocate((*places, *sizes), x.dtype), element)
    matrix = replace(weight, sizes=(length, weight.sizes[0]), strides=(1, weight.strides[0]))
    return replace(patches, sizes=(product(places), length), strides=(length, 1)), matrix


def _as_product(builder: Builder, out: View, x: View, weight: View, bias: View | None, is_dilated: bool) -> Any:
    """For windows that lie side by side. None if the library is the better choice.

    Cutting patches takes a copy, and pays unless the library can read the image as it lies, 16 bytes of channels at a
    time.
    """
    op, pixels, result = "mm" if bias is None else "addmm", _pixels(x), _pixels(out)
    if set(weight.sizes[2:]) == {1}:
        matrix = replace(weight, sizes=weight.sizes[1::-1], strides=weight.strides[1::-1])
        return matrix_product(builder, op, result, pixels, matrix, bias, 1, 1) if pixels and result else None
    suits_library = pixels is not None and hint(x.sizes[1]) * x.dtype.itemsize % WIDEST_ACCESS == 0
    if is_dilated or suits_library or not (found := _patches(builder, x, weight, out)):
        return None
    rows = result or builder.allocate((found[0].sizes[0], out.sizes[1]), out.dtype)
    matrix_product(builder, op, rows, *found, bias, 1, 1)
    batch, *image, channel = dense_strides((out.sizes[0], *out.sizes[2:], out.sizes[1]))
    return out if result else builder.define(out, replace(rows, sizes=out.sizes, strides=(batch, channel, *image)).load)


@rule(aten.convolution.default)
def _convolution(builder: Builder, out: View, x: View, weight: View, bias: View | None, *settings: Any) -> Any:
    """A 1x1 convolution of a channels-last image is a product, and so can take an epilogue.

    So is one that cuts an image into patches. float32 stays with the library, where convolutions have a TF32 setting
    of their own.
    """
    stride, padding, dilation, transposed, _, groups = settings
    window = list(weight.sizes[2:])
    are_apart = per_dimension(stride, len(window)) == window and set(padding) == {0}
    can_be_product = are_apart and not transposed and groups == 1 and out.dtype in HALVES and x.numel != 0
    if can_be_product and (result := _as_product(builder, out, x, weight, bias, set(dilation) != {1})) is not None:
        return result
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
