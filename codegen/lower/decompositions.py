"""Ops that are rewritten into others while the graph is traced: torch's rewrites, a few of ours, and users'."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpasses.codegen.ir.values import INTEGERS
from fxpasses.codegen.lower import foreach, strides
from fxpasses.codegen.lower.rules import RULES, aten, prims
from fxpasses.compat.eager_rules import torch_decompositions
from fxpasses.compat.operators import OpOverload
from fxpasses.compat.symbolic_sizes import has_symbolic_sizes
from fxpasses.ops.facts import is_view_op
from fxpasses.ops.names import every_overload

Function = TypeVar("Function", bound=Callable[..., Any])

_BEYOND_THE_CORE = """native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
_batch_norm_with_update_functional batch_norm_backward _fused_rms_norm linalg_vector_norm dist addmv narrow_copy
permute_copy view_copy unbind_copy as_strided_copy upsample_nearest1d upsample_nearest2d
upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bilinear2d
tril_indices triu_indices ldexp""".split()

# Rewriting these would lose a fast kernel, eager's random numbers, eager's error checks or eager's accuracy.
_KEPT_WHOLE = ("scaled_dot_product", "bernoulli", "max_unpool", "isin", "_euclidean_dist", "special_log_ndtr")

_USERS: dict[OpOverload, Callable[..., Any]] = {}


def register_decomposition(op: Any) -> Callable[[Function], Function]:
    """Decorates a function that computes `op` from other torch ops, so that it is fused instead of called.

    `op` is an overload, a packet or a `torch.library.custom_op`. An op that is named as a cut stays whole.
    """
    overloads = every_overload(op)
    if not overloads:
        raise TypeError(f"register_decomposition needs an op, such as torch.ops.mylib.scale, and got {op!r}")

    def register(function: Function) -> Function:
        _USERS.update(dict.fromkeys(overloads, function))
        return function

    return register


def user_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    return dict(_USERS)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    # Dynamo spells some of an optimizer's steps with this op, which exists only once it has done so.
    fused = {prims.fma.default: _multiply_add} if hasattr(prims, "fma") else {}
    return _built_in() | fused | _USERS


@cache
def _built_in() -> dict[OpOverload, Callable[..., Any]]:
    table = torch_decompositions(getattr(aten, name) for name in _BEYOND_THE_CORE if hasattr(aten, name))
    table = {
        op: rewrite
        for op, rewrite in table.items()
        if op not in RULES and not is_view_op(op) and not any(word in str(op) for word in _KEPT_WHOLE)
    }
    table |= strides.repairs(table) | foreach.rewrites(table)
    ramps = (op for op in table if op.overloadpacket in (aten.linspace, aten.logspace))
    table |= {op: partial(_of_floats_only, table[op]) for op in ramps}
    resizings = (op for op in table if op.overloadpacket in (aten.upsample_bilinear2d, aten.upsample_bicubic2d))
    table |= {op: partial(_of_float_images_only, table[op]) for op in resizings}
    return table | {
        aten._softmax.default: _softmax,
        aten._log_softmax.default: _log_softmax,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.take.default: _take,
        aten._weight_int4pack_mm.default: _int4_product,
        aten._conj.default: _conjugate_of_a_number,
    }


def _of_floats_only(rewrite: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For integers, each device's kernel rounds the ends and the step in a way of its own."""
    return NotImplemented if kwargs.get("dtype") in INTEGERS else rewrite(*args, **kwargs)


def _of_float_images_only(rewrite: Callable[..., Any], image: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager resizes an image of integers in fixed point."""
    return NotImplemented if image.dtype in INTEGERS else rewrite(image, *args, **kwargs)


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


def _take(x: Tensor, index: Tensor) -> Tensor:
    """torch's own rewrite reads a 0-d index on the host."""
    return aten.index(x.reshape(-1), [index.reshape(-1)]).view(index.shape)


def _int4_product(x: Tensor, words: Tensor, group: int, scales_and_zeros: Tensor) -> Any:
    """Spells out how `_convert_weight_to_int4pack` lays a weight out on CUDA, so that it is a formula like any other.

    Each thread of a warp has a run of words. Four threads share a row, and a word holds four pairs of its numbers,
    eight apart: first the even one of each pair, and then the odd.
    """
    is_known = words.dim() == 4 and words.dtype == torch.int32 and x.is_cuda and torch.version.hip is None
    if not is_known or has_symbolic_sizes(words) or not isinstance(group, int):
        return NotImplemented
    tiles, blocks, _, run = words.shape
    numbers = (words.unsqueeze(-1) >> torch.arange(0, 32, 4, device=words.device, dtype=torch.int32)) & 15
    numbers = numbers.view(tiles, blocks, 8, 4, run, 2, 4).permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * tiles, -1, group)
    scale, zero = scales_and_zeros.transpose(0, 1).unsqueeze(2).unbind(-1)
    return x @ ((numbers.to(x.dtype) - 8) * scale + zero).flatten(1).T


def _conjugate_of_a_number(x: Tensor | complex) -> Any:
    """A backward conjugates a Python number with this view op, which then has no tensor to be a view of."""
    return NotImplemented if isinstance(x, Tensor) else torch.scalar_tensor(x.conjugate(), dtype=torch.complex128)


def _shifted(x: Tensor, dim: int) -> Tensor:
    x = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    return x - x.amax(dim, keepdim=True) if x.numel() else x


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = _shifted(x, dim).exp()
    return (weights * weights.sum(dim, keepdim=True).reciprocal()).to(torch.float32 if half_to_float else x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(torch.float32 if half_to_float else x.dtype)


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    """Selects by comparing with each class, which fuses; a scatter would have to be stored."""
    grad = -(grad / total if reduction == 1 else grad)
    if x.dim() == 2:
        grad, target = grad.reshape(-1, 1), target.reshape(-1, 1)
    chosen = (target == torch.arange(x.shape[-1], device=x.device)) & (target != ignore_index)
    return torch.where(chosen, grad if weight is None else grad * weight, 0)
