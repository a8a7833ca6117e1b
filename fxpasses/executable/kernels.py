"""A kernel's source, and what is compiled from it."""

from __future__ import annotations

from dataclasses import dataclass

POINTER_ALIGNMENT = 16  # bytes, which a binary assumes unless its Variant says otherwise


@dataclass(frozen=True)
class Source:
    """A Triton kernel. After the parameters in `signature` it takes INDEX, the type of its index arithmetic."""

    name: str
    text: str
    signature: tuple[str, ...]  # Triton's type names, and "index" for a size
    warps: int
    stages: int
    template: str | None
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Variant:
    """What one binary of a kernel may assume about its arguments."""

    misaligned: frozenset[int] = frozenset()  # the pointers that need not be multiples of 16
    wide: bool = False  # indices need 64 bits


@dataclass(frozen=True)
class Binary:
    name: str
    code: bytes
    threads: int
    shared_memory: int
