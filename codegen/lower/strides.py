"""Gives eager's strides to the ops for which tracing predicts others.

Kernels write each result as the trace lays it out, so the repair is a copy in the trace, which then fuses away.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpasses.codegen.ir.buffers import is_disjoint, span
from fxpasses.codegen.ir.sizes import hint, size_of
from fxpasses.codegen.lower.rules import aten
from fxpasses.compat.eager_rules import elementwise_order, is_contiguous_or_false, suggest_memory_format
from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.ops.nests import map_leaves

# From an op's positional arguments and its result, the result's dimensions from outermost in memory to innermost.
Order = Callable[[Sequence[Any], Tensor], Sequence[int] | None]

_REPAIRING: ContextVar[Any] = ContextVar("repairing", default=None)


def _as_the_operands(args: Sequence[Any], result: Tensor) -> Sequence[int] | None:
    operands = [arg.expand(result.shape) for arg in args if isinstance(arg, Tensor) and arg.dim()]
    return elementwise_order(operands) if operands else None


def _as_the_first(args: Sequence[Any], result: Tensor) -> Sequence[int] | None:
    return _as_the_operands(args[:1], result) if result.dim() else None


def _as_ldexp(args: Sequence[Any], result: Tensor) -> Sequence[int] | None:
    """Eager multiplies by a power of two, which for these types it lays out row by row."""
    x, exponent = args
    by_rows = not x.is_floating_point() or (x.dtype == torch.float32 and exponent.is_floating_point())
    return _as_the_operands((x, exponent.contiguous() if by_rows else exponent), result)


def _row_major(args: Sequence[Any], result: Tensor) -> Sequence[int]:
    return range(result.dim())


def _as_an_image(args: Sequence[Any], result: Tensor) -> Sequence[int]:
    """Only the CPU's kernels for these ops have a channels-last form."""
    channels_last = result.is_cpu and suggest_memory_format(args[0]) != torch.contiguous_format
    return [0, *range(2, result.dim()), 1] if channels_last else range(result.dim())


def _as_batch_norm(args: Sequence[Any], result: Tensor) -> Sequence[int] | None:
    if not result.is_cpu:
        return None
    return (_row_major if args[0].is_contiguous() else _as_an_image)(args, result)


def _as_dropout_backward(args: Sequence[Any], result: Tensor) -> Sequence[int] | None:
    return _as_the_operands(args, result) if result.is_cpu else None


def _as_observed(op: Any, args: Sequence[Any], result: Tensor) -> Sequence[int] | None:
    """An FFT's layout depends on the library behind it, so the op is tried on zeros of the traced sizes."""
    traced = map_leaves(lambda n: hint(size_of(n)), (args[0].shape, args[0].stride(), args[1:]))
    if 0 in traced[0] or result.is_meta or not torch.get_device_module(result.device).is_available():
        return None  # a size that depends on the data counts as 0
    with real_tensors(), torch.no_grad():
        blank = torch.zeros(span(*traced[:2]), dtype=args[0].dtype, device=result.device)
        strides = op(blank.as_strided(*traced[:2]), *traced[2]).stride()
    return sorted(range(result.dim()), key=lambda dim: -strides[dim])


def _fft(op: Any, x: Tensor, dims: Sequence[int], normalization: int, setting: Any) -> Tensor:
    """For some FFTs of several dimensions on a GPU, tracing predicts strides in which elements overlap."""
    result = op(x, dims, normalization, setting)
    if len(dims) == 1 or is_disjoint(*map_leaves(size_of, (result.shape, result.stride()))):
        return result
    return fft_by_dimension(op, x, dims, normalization, setting)


def fft_by_dimension(op: Any, x: Tensor, dims: Sequence[int], normalization: int, setting: Any) -> Tensor:
    is_to_real = op is aten._fft_c2r.default
    forward = setting if op is aten._fft_c2c.default else not is_to_real
    x = x if is_to_real else op(x, dims[-1:], normalization, setting)
    for dim in dims[:-1]:
        x = aten._fft_c2c.default(x, [dim], normalization, forward)
    return op(x, dims[-1:], normalization, setting) if is_to_real else x


_ORDERS: dict[Order, str] = {
    _as_the_operands: """copysign.Tensor floor_divide heaviside logaddexp logaddexp2 logical_and logical_or logical_xor
        div.Tensor_mode special_xlog1py xlogy.Tensor zero gcd lcm""",
    _as_the_first: "binary_cross_entropy",
    _as_ldexp: "ldexp.Tensor",
    _row_major: "pow.Scalar nll_loss2d_forward rrelu_with_noise_functional",
    _as_dropout_backward: "native_dropout_backward",
    _as_an_image: """max_unpool2d channel_shuffle pixel_shuffle pixel_unshuffle reflection_pad2d reflection_pad3d
        replication_pad2d replication_pad3d""",
    _as_batch_norm: """native_batch_norm _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update_functional""",
}


def repairs(rewrites: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Decompositions that lay out the result of the op's own rewrite, or of the op itself if it has none."""
    table: dict[Any, Callable[..., Any]] = {}
    for order, names in _ORDERS.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            table[op] = partial(_laid_out, order, rewrites.get(op, op))
    for op in (aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default):
        table[op] = partial(_laid_out, partial(_as_observed, op), partial(_fft, op))
    return table


def _laid_out(order: Order, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _REPAIRING.get() is compute:
        return NotImplemented  # this is our own call of the op, which goes into the graph as it is
    token = _REPAIRING.set(compute)
    try:
        results = compute(*args, **kwargs)
    finally:
        _REPAIRING.reset(token)
    first = results if isinstance(results, Tensor) else results[0]
    dims = order(args, first)
    if dims is None or is_contiguous_or_false(in_order := first.permute(list(dims))):
        return results
    first = in_order.contiguous().permute([dims.index(dim) for dim in range(first.dim())])
    return first if isinstance(results, Tensor) else (first, *results[1:])
