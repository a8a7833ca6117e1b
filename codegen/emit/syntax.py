"""How types, constants and elementwise operations are spelt in Triton."""

from __future__ import annotations

import math

import torch

from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.values import FLOAT8S, NARROW_FLOATS, Const, const

# A dtype's name in a kernel's body, and in its signature. Booleans are bytes in memory.
TYPES = {
    torch.bool: ("tl.int1", "u8"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.int8: ("tl.int8", "i8"),
    torch.int16: ("tl.int16", "i16"),
    torch.int32: ("tl.int32", "i32"),
    torch.int64: ("tl.int64", "i64"),
    torch.float8_e4m3fn: ("tl.float8e4nv", "fp8e4nv"),
    torch.float8_e5m2: ("tl.float8e5", "fp8e5"),
    torch.float16: ("tl.float16", "fp16"),
    torch.bfloat16: ("tl.bfloat16", "bf16"),
    torch.float32: ("tl.float32", "fp32"),
    torch.float64: ("tl.float64", "fp64"),
}

# Any operation that is not here is the function of that name in libdevice.
_OPERATIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "libdevice.div_rn({}, {})",
    "quick_div": "{} / {}",  # within two units in the last place
    "quot": "{} // {}",  # these two round towards zero
    "rem": "{} % {}",
    "sqrt": "libdevice.sqrt_rn({})",
    "quick_exp2": "tl.exp2({})",  # one instruction, which gives zero for a subnormal result
    "normal_cdf": "prelude.normal_cdf({})",
    "abs": "tl.abs({})",
    "max": "prelude.maximum({}, {})",
    "min": "prelude.minimum({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "signbit": "libdevice.signbit({}) != 0",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "and_xor": "prelude.and_xor({}, {}, {})",
    "shr_and_xor": "prelude.shr_and_xor({}, {}, {}, {})",
    "as_if_bfloat16": "prelude.as_if_bfloat16({})",
    "lane": "prelude.lane({})",
    "from_lane": "prelude.from_lane({}, {})",
    "from_lanes": "prelude.from_lanes({}, {}, {})",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "where": "tl.where({}, {}, {})",
    "after": "{}",  # the second operand is there for its axes, or for the index check inside it
}

_REDUCTIONS = {
    "sum": "tl.sum({}, {}{})",
    "prod": "tl.reduce({}, {}, prelude.multiply{})",
    "max": "tl.reduce({}, {}, prelude.maximum{})",
    "min": "tl.reduce({}, {}, prelude.minimum{})",
}


def type_name(dtype: torch.dtype) -> str:
    return TYPES[dtype][0]


def zero(dtype: torch.dtype) -> str:
    return "0.0" if dtype in FLOAT8S else "0"  # Triton converts no integer to fp8


def converted(value: str, dtype: torch.dtype) -> str:
    """The hardware saturates to fp8. Eager gives infinity in one type and, on some versions, NaN in the other."""
    if dtype == torch.float8_e5m2:
        return f"prelude.overflowing({value}, tl.abs({value}) >= 61440.0, 0x7C, tl.float8e5)"
    if dtype == torch.float8_e4m3fn and math.isnan(const(math.inf, dtype).value):
        return f"prelude.overflowing({value}, tl.abs({value}) > 464.0, 0x7F, tl.float8e4nv)"
    return f"{value}.to({type_name(dtype)})"


def operation(op: str, *operands: str) -> str:
    return _OPERATIONS[op].format(*operands) if op in _OPERATIONS else f"libdevice.{op}({', '.join(operands)})"


def reduction(op: str, tile: str, place: int = 1, keep: bool = True) -> str:
    return _REDUCTIONS[op].format(tile, place, ", keep_dims=True" * keep)


def dot(left: str, right: str, start: str | None, dtype: torch.dtype, tiling: Tiling) -> str:
    options = {
        torch.float32: f'input_precision="{tiling.precision}"',
        torch.int8: "out_dtype=tl.int32",
        # Hopper sums fp8 products with 14 bits. As in the library, that sum moves to float32 every 128 terms.
        **dict.fromkeys(FLOAT8S, f"max_num_imprecise_acc={min(tiling.block_k, 128)}"),
    }
    return f"tl.dot({', '.join(filter(None, [left, right, start, options.get(dtype)]))})"


def filled(constant: Const, shape: str = "[]") -> str:
    value, dtype = constant.value, constant.dtype
    if dtype in NARROW_FLOATS:
        return converted(filled(Const(constant.bits, torch.float32), shape), dtype)
    if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:
        return f"(tl.full({shape}, 0, {type_name(dtype)}) * -1)"  # tl.full drops the sign of zero
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {literal}, {type_name(dtype)})"
