"""What is left of a kernel once it has been written out: text to compile, and arguments to launch it with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.codegen.ir.program import Buffer, Tiling
from fxpasses.codegen.ir.sizes import Size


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
class Pointer:
    buffer: Buffer
    dtype: torch.dtype
    offset: int = 0  # in bytes, a multiple of 16


@dataclass(frozen=True, eq=False)
class Launch:
    source: Source
    programs: Size
    args: tuple[Any, ...]  # Pointers and symbolic numbers
    reach: tuple[Size, ...]  # bounds on its indices, which say whether 32 bits are enough
    waits: bool  # it waits by itself for the kernel before it, and so may be started early
    loads_early: bool  # it may read the program's inputs before it waits
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    chosen: frozenset[Tiling]  # the tilings that were chosen for its products

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(arg.buffer for arg in self.args if isinstance(arg, Pointer)))
