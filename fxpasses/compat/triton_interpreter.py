"""A patch: the repairs that Triton's interpreter needs.

Needs: triton.runtime.interpreter, its builder, and its way of patching the language.
Why: It lacks bfloat16, fp8 and libdevice, and cannot call a kernel's helpers. The patch lasts for one launch.
Versions: triton 3.6 to 3.9.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fxpasses.compat.probing import private_apis_for

with private_apis_for("interpreting kernels"):
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

_TensorHandle = interpreter.TensorHandle
_FLOAT8S = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_COMBINERS = {"maximum": np.max, "minimum": np.min, "multiply": np.prod}  # by their names in the prelude


def interpret(function: Any, programs: int, signature: Sequence[str], arguments: Sequence[Any], wide: bool) -> None:
    builder = interpreter.interpreter_builder
    with _repaired(function), np.errstate(all="ignore"):
        types = [tl.str_to_ty(kind, None) for kind in signature]
        values = [
            tl.tensor(_TensorHandle(np.array([argument], interpreter._get_np_dtype(kind)), kind), kind)
            for argument, kind in zip(arguments, types, strict=True)
        ]
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            function(*values, tl.int64 if wide else tl.int32)


@contextmanager
def _repaired(function: Any) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    cast, binary_op, dot = builder.cast_impl, builder.binary_op, builder.create_dot
    reduce = interpreter.ReduceOps.apply_impl

    def cast_narrow_floats(source: Any, kind: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = _TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if source.dtype.scalar.name in _FLOAT8S:
            exact = torch.tensor(source.data, device="cpu").view(_FLOAT8S[source.dtype.scalar.name]).float()
            source = _TensorHandle(exact.numpy(), tl.float32)
        if eight := _FLOAT8S.get(kind.scalar.name):
            most = torch.finfo(eight).max  # the hardware saturates
            rounded = torch.tensor(source.data.astype(np.float32), device="cpu").clamp(-most, most).to(eight)
            return _TensorHandle(rounded.view(torch.uint8).numpy(), kind.scalar)
        if kind.scalar != tl.bfloat16:
            return cast(source, kind)
        rounded = torch.tensor(source.data.astype(np.float32), device="cpu").bfloat16()
        return _TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op_of_any_type(left: Any, right: Any, op: Any) -> Any:
        if left.dtype.scalar == tl.bfloat16:
            wide = binary_op(cast_narrow_floats(left, tl.float32), cast_narrow_floats(right, tl.float32), op)
            result = wide if wide.data.dtype == np.bool_ else cast_narrow_floats(wide, tl.bfloat16)
        else:
            result = binary_op(left, right, op)
        return _TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def dot_in_float32(a: Any, b: Any, *rest: Any) -> Any:
        kind = tl.float32 if a.dtype.scalar.is_floating() else tl.int32
        return dot(cast_narrow_floats(a, kind), cast_narrow_floats(b, kind), *rest)

    def reduce_with_numpy(self: Any, tensors: Any) -> Any:
        operation = _COMBINERS.get(self.combine_fn.fn.__name__)
        return self.min_max(tensors[0], operation) if operation else reduce(self, tensors)

    def check(condition: Any, message: str) -> None:
        if not condition.data.all():
            raise IndexError(f"{message} in {function.fn.__name__}")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__name__.startswith(("gdc_", "prefetch")):
            return None
        return interpreter.InterpretedFunction(self.fn).rewrite()(*args, **kwargs)

    scopes = [interpreter._patch_lang(function.fn), interpreter._patch_lang(tl.standard.sum.fn)]
    patch = scopes[-1].set_attr
    patch(triton.JITFunction, "__call__", call)
    patch(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    patch(interpreter.ReduceOps, "apply_impl", reduce_with_numpy)
    patch(builder, "cast_impl", cast_narrow_floats)
    patch(builder, "create_fp_to_fp", lambda source, kind, rounding: cast_narrow_floats(source, kind))
    patch(builder, "binary_op", binary_op_of_any_type)
    patch(builder, "create_dot", dot_in_float32)
    patch(builder, "create_assert", check)
    patch(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False))
    for name in function.fn.__code__.co_names + tuple(
        n for part in _parts(function) for n in part.fn.__code__.co_names
    ):
        if callable(getattr(libdevice, name, None)):
            patch(libdevice, name, _on_the_host(name))
    try:
        yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


def _parts(function: Any) -> list[Any]:
    return [value for value in function.fn.__globals__.values() if isinstance(value, triton.JITFunction)]


def _on_the_host(name: str) -> Callable[..., Any]:
    """A libdevice function, which the interpreter lacks."""
    name = {"div_rn": "divide", "sqrt_rn": "sqrt", "pow": "float_power"}.get(name, name)
    function = getattr(np, name, None) or (lambda *arrays: getattr(torch, name)(*map(torch.from_numpy, arrays)).numpy())

    def compute(*operands: Any) -> Any:
        kind = tl.int32 if name == "signbit" else operands[0].dtype
        data = function(*(operand.handle.data.astype(np.float64) for operand in operands))
        handle = _TensorHandle(data.astype(interpreter._get_np_dtype(kind)), kind)
        return tl.tensor(handle, tl.block_type(kind, list(data.shape)) if any(o.shape for o in operands) else kind)

    return compute
