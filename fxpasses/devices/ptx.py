"""Keeps from NVIDIA's assembler an instruction that it gets wrong.

LLVM narrows small indices to 16 bits and adds them two at a time. When ptxas 12.8 or 12.9 computes one half of such a
sum again, it can lose a constant operand, and the kernel reads the wrong elements.
"""

from __future__ import annotations

import re

_PAIRED_SUM = re.compile(r"^[ \t]*add\.[su]16x2\s+(\S+),\s*(\S+),\s*(\S+);", re.MULTILINE)
_BY_HALVES = r"""{
    .reg .b32 a, b;
    .reg .b16 a0, a1, b0, b1;
    mov.b32 a, \2;
    mov.b32 b, \3;
    mov.b32 {a0, a1}, a;
    mov.b32 {b0, b1}, b;
    add.s16 a0, a0, b0;
    add.s16 a1, a1, b1;
    mov.b32 \1, {a0, a1};
}"""


def unpaired(ptx: str) -> str:
    """The same program, with pairs of 16-bit integers added a half at a time."""
    return _PAIRED_SUM.sub(_BY_HALVES, ptx)
