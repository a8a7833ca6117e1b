"""The templates. Each turns a Product or an Attention into steps, whose neighbours the scheduler then fuses in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.factors import is_finite_past_the_end, pulled_out
from fxpasses.codegen.ir.index import Axis, Index, constant, coordinates, dense_strides
from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.placement import Placement
from fxpasses.codegen.ir.program import ExpandedStep
from fxpasses.codegen.ir.sizes import ceil_div, normal, power_of_two, quotient
from fxpasses.codegen.ir.sizes import product as size_product
from fxpasses.codegen.ir.steps import Call, Kernel, Product, Store, View, loop_nest
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import TRUE, Dot, Reduce, Substitution, Value, below, unrolled, varying, where
from fxpasses.codegen.templates.attention import attend
from fxpasses.errors import TemplateError
from fxpasses.executable.target import Target

Parameters = Mapping[str, int]

_MOST_UNROLLED_SHARES = 16
_LONGEST_RUN = 128


@dataclass(frozen=True)
class Template:
    defaults: Parameters  # every parameter that it takes
    expand: Callable[[Any, Tiling, Parameters], list[ExpandedStep]]
    computes: type[Product | Attention] = Product


def _kernel(product: Product, out: View, formula: Callable[[list[Index]], Value]) -> Kernel:
    at = coordinates(out.sizes)
    store = Store(out.buffer, out.address(at), formula(at))
    ops = (*product.ops, *(product.formula.ops if product.formula and find(Dot, [store.value]) else ()))
    return loop_nest(store, [axis for index in at for axis in index.axes], ops)


def _dot(product: Product, tiling: Tiling, swap: int, at: list[Index], k: Axis, start: Index) -> Value:
    batch, row, column = at
    step, formula, factor = start + k.index, product.formula, None
    exists = below(step, product.a.sizes[2]) if start.terms else TRUE
    inner = Substitution({formula.axes[2]: step})(formula.order) if formula else step
    operands: dict[str, Value] = {
        "a": product.a.load([batch, row, inner], exists),
        "b": product.b.load([batch, inner, column], exists),
    }
    if formula is not None:
        _, side, steps = formula.axes
        places = dict(zip(formula.axes, (batch, row if formula.name == "a" else column, step), strict=True))
        value, factor = pulled_out(formula.value, lambda factor: steps not in factor.axes)
        placed = Placement(places, {steps: exists})(varying(value, side) if factor else value)
        operands[formula.name] = placed if is_finite_past_the_end(value, steps) else where(exists, placed, 0)
        factor = factor and Substitution(places)(factor)
    left, right = (operands[name] for name in ("ba" if swap else "ab"))
    dot = Dot(k, left, right, tiling)
    return dot if factor is None else dot * factor


def _whole(product: Product, tiling: Tiling, parameters: Parameters) -> list[ExpandedStep]:
    k = Axis("k", product.a.sizes[2])

    def formula(at: list[Index]) -> Value:
        return product.finish(_dot(product, tiling, parameters["swap"], at, k, constant(0)), at)

    return [_kernel(product, product.out, formula)]


def _decompose_k(product: Product, tiling: Tiling, parameters: Parameters) -> list[ExpandedStep]:
    """Each share of K gives float32 partial products, which a second kernel adds in a fixed order."""
    length, shares = product.a.sizes[2], parameters["k_split"]
    k = Axis("k", normal(ceil_div(length, shares * tiling.block_k) * tiling.block_k))
    if type(length) is int:
        shares = -(-length // k.extent)  # rounding each share up to whole blocks may leave the last ones empty
    sizes = (shares, *product.out.sizes)
    dtype = torch.float32 if product.out.dtype.is_floating_point else torch.int32
    buffer = Buffer("partials", "scratch", dtype, size_product(sizes), rewritten=True, sizes=sizes)
    partials = View(buffer, dtype, sizes, dense_strides(sizes))

    def share(at: list[Index]) -> Value:
        if shares == 1:
            return _dot(product, tiling, parameters["swap"], at[1:], Axis("k", length), constant(0))
        return _dot(product, tiling, parameters["swap"], at[1:], k, at[0] * k.extent)

    def total(at: list[Index]) -> Value:
        axis = Axis("r", shares)
        term = partials.load([axis.index, *at])
        few = shares <= _MOST_UNROLLED_SHARES
        return product.finish(unrolled("sum", axis, term) if few else Reduce("sum", axis, term, term.dtype), at)

    return [_kernel(product, partials, share), _kernel(product, product.out, total)]


def library_call(product: Product) -> Call:
    if product.library is not None:
        return replace(product.library, ops=product.ops)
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
    return Call(getattr(torch.ops.aten, op).out, args, kwargs, mutates=(product.out.buffer,), ops=product.ops)


def _attend(step: Attention, tiling: Tiling, parameters: Parameters) -> list[ExpandedStep]:
    if step.softmax is None and "k_split" in parameters:
        raise TemplateError("split_keys computes no gradients")
    return attend(step, tiling, parameters.get("k_split", 1), bool(parameters["skip"]))


_PAIRS = {"block_m": 64, "block_n": 64, "warps": 4, "stages": 2, "skip": 1}
_TILE = {"block_m": 32, "block_n": 32, "block_k": 64, "warps": 4, "stages": 3, "swap": 0, "prefetch": 0}

# With `swap`, a template computes the transposed product, so that its rows are the result's columns.
TEMPLATES = {
    "decompose_k": Template({"k_split": 8, **_TILE}, _decompose_k),
    "matvec": Template({"block_n": 4, "block_k": 1024, "warps": 4, "swap": 0, "prefetch": 0, "run": 1}, _whole),
    "tiled": Template(_TILE, _whole),
    "aten": Template({}, lambda product, tiling, parameters: [library_call(product)]),
    "online_softmax": Template(_PAIRS, _attend, Attention),
    "split_keys": Template({"k_split": 8, **_PAIRS}, _attend, Attention),
}


def check_parameters(name: str, parameters: Mapping[str, Any]) -> dict[str, int]:
    """The parameters with their defaults filled in, or an error that says what is wrong with them."""
    if name not in TEMPLATES:
        raise TemplateError(f"there is no template {name!r}; the templates are {', '.join(TEMPLATES)}")
    defaults = TEMPLATES[name].defaults
    for key, value in parameters.items():
        if key not in defaults:
            raise TemplateError(f"{name} has no parameter {key!r}; it takes {', '.join(defaults) or 'none'}")
        least = int(key not in ("swap", "prefetch", "skip"))
        if type(value) is not int or value < least:
            raise TemplateError(f"{name}'s {key} must be a whole number of at least {least}, and is {value!r}")
        if key.startswith(("block", "warps", "run")) and value != power_of_two(value):
            raise TemplateError(f"{name}'s {key} must be a power of two, and is {value}")
    return {**defaults, **parameters}


def expand(
    name: str, parameters: Parameters, step: Product | Attention, target: Target, tf32: bool
) -> Sequence[ExpandedStep | Product]:
    """Attention that is left as it was written gives its second Product back, to be chosen for in its turn."""
    full = check_parameters(name, parameters)
    if name == "aten" and isinstance(step, Attention) and step.library:
        return [step.library]
    if not isinstance(step, TEMPLATES[name].computes):
        raise TemplateError(f"{name} does not compute {step.op}")
    tiling = (
        _for_product(name, full, step, target) if isinstance(step, Product) else _for_pairs(name, full, step, target)
    )
    # Three TF32 products come as close to float64 as eager does, in a third of the time of one in float32.
    precision = "tf32" if tf32 else "tf32x3" if isinstance(step, Attention) or step.formula else "ieee"
    return TEMPLATES[name].expand(step, replace(tiling, precision=precision), full)


def _for_pairs(name: str, full: Parameters, step: Attention, target: Target) -> Tiling:
    block_m, block_n, warps, stages = (full[key] for key in ("block_m", "block_n", "warps", "stages"))
    head = power_of_two(step.head_size, 16)
    _check_tile(name, min(block_m, block_n), warps > 32 or block_m * max(block_n, head) > 1 << 16)
    _check_room(name, (block_m + 2 * block_n * max(stages - 1, 1)) * head * step.sums[0].operand.dtype.itemsize, target)
    return Tiling(name, block_m, block_n, head, warps, stages)


def _check_tile(name: str, least_block: int, is_too_large: bool) -> None:
    if least_block < 16:
        raise TemplateError(f"{name} needs blocks of at least 16 for the matrix unit")
    if is_too_large:
        raise TemplateError(f"{name}'s tile is too large for one program")


def _check_room(name: str, needed: int, target: Target) -> None:
    if needed > target.shared_memory:
        raise TemplateError(f"{name} would need {needed} bytes of shared memory, of {target.shared_memory}")


def _for_product(name: str, full: Parameters, product: Product, target: Target) -> Tiling:
    tile = {**_TILE, "block_m": 1, "stages": 1, **full}
    block_m, block_n, block_k, warps, stages = (
        tile[key] for key in ("block_m", "block_n", "block_k", "warps", "stages")
    )
    has_tile = name != "aten" and (block_m > 1 or name == "tiled")
    itemsize, formula, run = product.a.dtype.itemsize, product.formula, tile.get("run", 1)
    left_bytes = formula.bits / 8 if formula and formula.name == "ab"[bool(tile["swap"])] else 0
    if has_tile:
        _check_room(name, int((block_m * (left_bytes or itemsize) + block_n * itemsize) * block_k * stages), target)
    if has_tile and itemsize == 1 and block_k < 32:
        raise TemplateError(f"{name} needs a block_k of at least 32 for 8-bit operands")
    if run > 1 and (run > min(block_k, _LONGEST_RUN) or quotient(product.a.sizes[2], run) is None):
        raise TemplateError(f"{name}'s run must divide K and block_k, and be at most {_LONGEST_RUN}")
    is_too_large = warps > 32 or block_n * (block_k // run if block_m == 1 else block_m) > 1 << 16
    _check_tile(name, min(block_m, block_n, block_k) if has_tile else 16, is_too_large)
    return Tiling(name, block_m, block_n, block_k, warps, stages, tile["prefetch"], run, left_bytes)
