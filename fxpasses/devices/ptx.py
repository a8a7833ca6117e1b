"""Keeps from NVIDIA's assembler the instructions that it gets wrong."""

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
_TO_FP8 = re.compile(r"cvt\.rn\.satfinite\.e[45]m[23]x2\.\w+\s+(%\w+),")
_JOINED = re.compile(r"mov\.b32\s+(%\w+),\s*\{(%\w+),\s*(%\w+)\};")
_BY_ADDING = r"{ .reg .b32 low; cvt.u32.u16 low, \2; cvt.u32.u16 \1, \3; mad.lo.u32 \1, \1, 65536, low; }"


def repaired(ptx: str) -> str:
    return unmerged(unpaired(ptx))


def unmerged(ptx: str) -> str:
    """The same program, with a conversion to fp8 joined to any other half-word by arithmetic.

    ptxas 12.8 does the joining inside the conversion, even if the other half is computed from that conversion's result.
    """
    converted = set(_TO_FP8.findall(ptx))

    def join(match: re.Match[str]) -> str:
        return match.expand(_BY_ADDING) if match[2] in converted and match[3] not in converted else match[0]

    return _JOINED.sub(join, ptx) if converted else ptx


def unpaired(ptx: str) -> str:
    """The same program, with pairs of 16-bit integers added a half at a time.

    LLVM narrows small indices to 16 bits and adds them two at a time. When ptxas 12.8 or 12.9 computes one half of such
    a sum again, it can lose a constant operand, and the kernel reads the wrong elements.
    """
    return _PAIRED_SUM.sub(_BY_HALVES, ptx)
