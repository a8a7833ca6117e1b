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
def normal_cdf(x):
    """Within 2e-7, in half of erf's instructions. The polynomial is a minimax fit to log2 of the tail beyond |x|.

    It falls for ever, so a large |x| needs no clamp.
    """
    t = tl.abs(x)
    p = tl.fma(t, -2.558129e-06, 3.655366e-05)
    p = tl.fma(t, tl.fma(t, p, -0.0001749039), -0.00015942952)
    p = tl.fma(t, tl.fma(t, p, 0.0070871226), -0.05250898)
    p = tl.fma(t, tl.fma(t, p, -0.45920506), -1.1511054)
    tail = tl.exp2(tl.fma(t, p, -1.0))
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def prefetch(pointers):
    """Asks for the cache lines at these addresses, and does not wait for them."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def and_xor(bits, mask, flip):
    """(bits & mask) ^ flip in one instruction. With two constants, the compiler would take two."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", [bits, mask, flip], dtype=tl.int32, is_pure=True, pack=1
    )


@triton.jit
def shr_and_xor(bits, by, mask, flip):
    """((bits >> by) & mask) ^ flip, for two int16 in one register. The mask has to clear the bits that shift in."""
    code: tl.constexpr = "{ .reg .b32 t; and.b32 t, $2, 15; shr.u32 t, $1, t; lop3.b32 $0, t, $3, $4, 0x6a; }"
    return tl.inline_asm_elementwise(code, "=r,r,r,r,r", [bits, by, mask, flip], dtype=tl.int16, is_pure=True, pack=2)


@triton.jit
def as_if_bfloat16(value):
    """A float32 with a bfloat16's precision: the upper half of a pair, which converts four times as fast as one."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [value], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def beside(left, right):
    """Two tiles as one that is twice as wide."""
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def above(first, second, ROWS: tl.constexpr = 0):
    """Two tiles as one that is twice as tall: all of the first and then the second, or some ROWS of each in turn."""
    rows: tl.constexpr = ROWS if ROWS else first.shape[0]
    both = tl.reshape(tl.join(first, second), [first.shape[0] // rows, rows, first.shape[1], 2])
    return tl.reshape(tl.permute(both, 0, 3, 1, 2), [2 * first.shape[0], first.shape[1]])


@triton.jit
def lane(zero):
    """A scalar that differs from thread to thread: its place in the warp."""
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid; // $1", "=r,r", [zero], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def from_lane(value, lanes):
    """What such a scalar is in each of these lanes."""
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [value, lanes], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def from_lanes(value, lanes, by):
    """The same for 16-bit values, two to a register. A lane is the five bits of an int16 from bit `by` on."""
    code: tl.constexpr = """{ .reg .b32 a, b;
        and.b32 a, $3, 15; shr.u32 a, $2, a; shr.u32 b, a, 16;
        shfl.sync.idx.b32 a, $1, a, 31, -1; shfl.sync.idx.b32 b, $1, b, 31, -1; prmt.b32 $0, a, b, 0x5410; }"""
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [value, lanes, by], dtype=value.dtype, is_pure=True, pack=2)


@triton.jit
def overflowing(value, overflows, BITS: tl.constexpr, TYPE: tl.constexpr):
    """The value as an 8-bit float or, where it overflows, its sign and these bits."""
    bits = value.to(TYPE).to(tl.uint8, bitcast=True)
    return tl.where(overflows, (bits & 0x80) | BITS, bits).to(tl.uint8).to(TYPE, bitcast=True)


@triton.jit
def load_runs(pointer, offsets, mask, LENGTH: tl.constexpr, MULTIPLE: tl.constexpr, DOWN: tl.constexpr = False):
    """A tile for each of LENGTH neighbours, in the order of their bit-reversed places. Offsets are MULTIPLEs.

    Loaded flat, every tile of one shape gets one layout, so that nothing moves between threads. Those lie along the
    tile's rows, or DOWN its columns.
    """
    flat = tl.multiple_of(tl.reshape(_turned(offsets, DOWN), [offsets.numel]), MULTIPLE)
    pointers = pointer + flat[:, None] + tl.arange(0, LENGTH)[None, :]
    if mask is None:
        runs = tl.load(pointers)
    else:
        runs = tl.load(
            pointers, tl.reshape(_turned(tl.broadcast_to(mask, offsets.shape), DOWN), [offsets.numel, 1]), 0.0
        )
    if DOWN:
        runs = tl.permute(tl.reshape(runs, [offsets.shape[1], offsets.shape[0], LENGTH]), 1, 0, 2)
    return _apart(tl.reshape(runs, [offsets.shape[0], offsets.shape[1], LENGTH]))


@triton.jit
def _turned(tile, DOWN: tl.constexpr):
    return tl.trans(tile) if DOWN else tile


@triton.jit
def _apart(runs):
    if runs.shape[2] == 1:
        return (tl.reshape(runs, [runs.shape[0], runs.shape[1]]),)
    else:
        even, odd = tl.split(tl.reshape(runs, [runs.shape[0], runs.shape[1], runs.shape[2] // 2, 2]))
        return _apart(even) + _apart(odd)
