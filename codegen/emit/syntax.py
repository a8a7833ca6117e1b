"""How types, constants and elementwise operations are spelt in Triton."""

from __future__ import annotations

import math

import torch

from fxpasses.codegen.ir.values import HALVES, Const

# A dtype's name in a kernel's body, and in its signature. Booleans are bytes in memory.
TYPES = {
    torch.bool: ("tl.int1", "u8"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.int8: ("tl.int8", "i8"),
    torch.int16: ("tl.int16", "i16"),
    torch.int32: ("tl.int32", "i32"),
    torch.int64: ("tl.int64", "i64"),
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


def operation(op: str, *operands: str) -> str:
    return _OPERATIONS[op].format(*operands) if op in _OPERATIONS else f"libdevice.{op}({', '.join(operands)})"


def reduction(op: str, tile: str, place: int = 1, keep: bool = True) -> str:
    return _REDUCTIONS[op].format(tile, place, ", keep_dims=True" * keep)


def dot(left: str, right: str, start: str | None, dtype: torch.dtype, precision: str) -> str:
    option = f'input_precision="{precision}"' if dtype == torch.float32 else None
    return f"tl.dot({', '.join(filter(None, [left, right, start, option]))})"


def filled(constant: Const, shape: str = "[]") -> str:
    value, dtype = constant.value, constant.dtype
    if dtype in HALVES:
        return f"{filled(Const(constant.bits, torch.float32), shape)}.to({type_name(dtype)})"
    if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:
        return f"(tl.full({shape}, 0, {type_name(dtype)}) * -1)"  # tl.full drops the sign of zero
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {literal}, {type_name(dtype)})"
