"""The templates. Each turns a Product into steps, with a Dot whose neighbours the scheduler then fuses into it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, Index, constant, coordinates, dense_strides
from fxpasses.codegen.ir.program import Call, ExpandedStep, Kernel, Product, Store, View, loop_nest
from fxpasses.codegen.ir.sizes import ceil_div, normal, power_of_two
from fxpasses.codegen.ir.sizes import product as size_product
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import TRUE, Dot, Reduce, Value, below, cast, unrolled
from fxpasses.errors import TemplateError
from fxpasses.executable.target import Target

Parameters = Mapping[str, int]

_MOST_UNROLLED_SHARES = 16


@dataclass(frozen=True)
class Template:
    defaults: Parameters  # every parameter that it takes
    expand: Callable[[Product, Tiling, Parameters], list[ExpandedStep]]


def _kernel(product: Product, out: View, formula: Callable[[list[Index]], Value]) -> Kernel:
    at = coordinates(out.sizes)
    return loop_nest(Store(out.buffer, out.address(at), formula(at)), [a for i in at for a in i.axes], product.ops)


def _finish(product: Product, total: Value, at: list[Index]) -> Value:
    """Scales the sum, adds the bias and rounds, each once."""
    total = total if product.alpha == 1 else total * product.alpha
    if product.bias is not None:
        own = [constant(0) if size == 1 else i for i, size in zip(at, product.bias.sizes, strict=True)]
        bias = cast(product.bias.load(own), torch.float32)
        total = total + (bias if product.beta == 1 else bias * product.beta)
    return cast(total, product.out.dtype)


def _dot(product: Product, tiling: Tiling, swap: int, at: list[Index], k: Axis, start: Index) -> Dot:
    batch, row, column = at
    inner = start + k.index
    exists = below(inner, product.a.sizes[2]) if start.terms else TRUE
    a, b = product.a.load([batch, row, inner], exists), product.b.load([batch, inner, column], exists)
    return Dot(k, b, a, tiling) if swap else Dot(k, a, b, tiling)


def _whole(product: Product, tiling: Tiling, parameters: Parameters) -> list[ExpandedStep]:
    k = Axis("k", product.a.sizes[2])

    def formula(at: list[Index]) -> Value:
        return _finish(product, _dot(product, tiling, parameters["swap"], at, k, constant(0)), at)

    return [_kernel(product, product.out, formula)]


def _decompose_k(product: Product, tiling: Tiling, parameters: Parameters) -> list[ExpandedStep]:
    """Each share of K gives float32 partial products, which a second kernel adds in a fixed order."""
    length, shares = product.a.sizes[2], parameters["k_split"]
    k = Axis("k", normal(ceil_div(length, shares * tiling.block_k) * tiling.block_k))
    if type(length) is int:
        shares = -(-length // k.extent)  # rounding each share up to whole blocks may leave the last ones empty
    sizes = (shares, *product.out.sizes)
    buffer = Buffer("partials", "scratch", torch.float32, size_product(sizes), rewritten=True)
    partials = View(buffer, torch.float32, sizes, dense_strides(sizes))

    def share(at: list[Index]) -> Value:
        if shares == 1:
            return _dot(product, tiling, parameters["swap"], at[1:], Axis("k", length), constant(0))
        return _dot(product, tiling, parameters["swap"], at[1:], k, at[0] * k.extent)

    def total(at: list[Index]) -> Value:
        axis = Axis("r", shares)
        term = partials.load([axis.index, *at])
        few = shares <= _MOST_UNROLLED_SHARES
        return _finish(product, unrolled("sum", axis, term) if few else Reduce("sum", axis, term, term.dtype), at)

    return [_kernel(product, partials, share), _kernel(product, product.out, total)]


def library_call(product: Product) -> Call:
    batched = product.op in ("bmm", "baddbmm")

    def plain(view: View, rank: int = 2 + batched) -> View:
        return replace(view, sizes=view.sizes[-rank:], strides=view.strides[-rank:])

    args: tuple[View, ...] = (plain(product.a), plain(product.b))
    kwargs: dict[str, Any] = {"out": plain(product.out)}
    op = "bmm" if batched else "mm"
    if product.bias is not None or product.alpha != 1:
        bias = product.bias or product.out  # with beta = 0 it is not read
        # cuBLAS adds a bias in its own epilogue only if that has one dimension.
        args = (plain(bias, 1) if bias.sizes[:2] == (1, 1) else plain(bias), *args)
        kwargs |= {"alpha": product.alpha, "beta": product.beta if product.bias else 0}
        op = "baddbmm" if batched else "addmm"
    return Call(getattr(torch.ops.aten, op).out, args, kwargs, mutates=(product.out.buffer,))


_TILE = {"block_m": 32, "block_n": 32, "block_k": 64, "warps": 4, "stages": 3, "swap": 0, "prefetch": 0}

# With `swap`, a template computes the transposed product, so that its rows are the result's columns.
TEMPLATES = {
    "decompose_k": Template({"k_split": 8, **_TILE}, _decompose_k),
    "matvec": Template({"block_n": 4, "block_k": 1024, "warps": 4, "swap": 0, "prefetch": 0}, _whole),
    "tiled": Template(_TILE, _whole),
    "aten": Template({}, lambda product, tiling, parameters: [library_call(product)]),
}


def check_parameters(name: str, parameters: Mapping[str, Any]) -> dict[str, int]:
    """The parameters with their defaults filled in, or an error that says what is wrong with them."""
    if name not in TEMPLATES:
        raise TemplateError(f"there is no template {name!r}; the templates are {', '.join(TEMPLATES)}")
    defaults = TEMPLATES[name].defaults
    for key, value in parameters.items():
        if key not in defaults:
            raise TemplateError(f"{name} has no parameter {key!r}; it takes {', '.join(defaults) or 'none'}")
        least = int(key not in ("swap", "prefetch"))
        if type(value) is not int or value < least:
            raise TemplateError(f"{name}'s {key} must be a whole number of at least {least}, and is {value!r}")
        if key.startswith(("block", "warps")) and value != power_of_two(value):
            raise TemplateError(f"{name}'s {key} must be a power of two, and is {value}")
    return {**defaults, **parameters}


def expand(name: str, parameters: Parameters, product: Product, target: Target, tf32: bool) -> list[ExpandedStep]:
    full = check_parameters(name, parameters)
    tile = _TILE | {"block_m": 1, "stages": 1} | full
    block_m, block_n, block_k, warps, stages = (
        tile[key] for key in ("block_m", "block_n", "block_k", "warps", "stages")
    )
    if name != "aten" and (block_m > 1 or name == "tiled"):
        if min(block_m, block_n, block_k) < 16:
            raise TemplateError(f"{name} needs blocks of at least 16 for the matrix unit")
        needed = (block_m + block_n) * block_k * product.a.dtype.itemsize * stages
        if needed > target.shared_memory:
            raise TemplateError(f"{name} would need {needed} bytes of shared memory, of {target.shared_memory}")
    if warps > 32 or block_n * (block_k if block_m == 1 else block_m) > 1 << 16:
        raise TemplateError(f"{name}'s tile is too large for one program")
    tiling = Tiling(name, block_m, block_n, block_k, warps, stages, tile["prefetch"], tf32)
    return TEMPLATES[name].expand(product, tiling, full)
