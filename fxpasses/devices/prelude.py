"""The few Triton functions that generated kernels call."""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def maximum(a, b):
    """NaN wins, as in eager."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def floor_mod(a, b):
    """Python's a % b for a positive b. Triton's rounds towards zero."""
    return (a % b + b) % b


@triton.jit
def prefetch(pointers):
    """Asks for the cache lines at these addresses, and does not wait for them."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )
