"""The table in device memory from which kernels load their symbolic numbers."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from fxpasses.devices.base import KernelTask
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.kernels import Source, Variant
from fxpasses.executable.plans import Cell
from fxpasses.runtime.kernels import KernelCache

_CELL_BYTES = 16  # kernels count on that alignment of every pointer
_FEW_CELLS, _MANY_CELLS = 16, 128  # that one launch fills


def contents(cells: Sequence[Cell], symbols: Symbols) -> list[int]:
    values = [(value_at(number, symbols), is_float) for number, is_float in cells]
    return [struct.unpack("q", struct.pack("d", value))[0] if is_float else int(value) for value, is_float in values]


class SizeTable:
    """A kernel fills it from its own arguments, so the host never waits, and earlier launches keep the old values."""

    def __init__(self, cells: Sequence[Cell], kernels: KernelCache) -> None:
        self.kernels, self.width = kernels, _FEW_CELLS if len(cells) <= _FEW_CELLS else _MANY_CELLS
        launches = -(-len(cells) // self.width)
        self.memory = torch.empty(launches * self.width * _CELL_BYTES, dtype=torch.uint8, device=kernels.device)
        self.start = self.memory.data_ptr()
        self.addresses = {cell: self.start + i * _CELL_BYTES for i, cell in enumerate(cells)}
        self.function = kernels.get(_filling(self.width), Variant()) if cells else None

    def fill(self, values: list[int], stream: Any) -> None:
        for first in range(0, len(values), self.width):
            part = values[first : first + self.width]
            arguments = [self.start + first * _CELL_BYTES, *part, *[0] * (self.width - len(part))]
            self.kernels.backend.launch(KernelTask(self.function, 1, arguments), stream)


@cache
def _filling(width: int) -> Source:
    name, values = f"fill_{width}_sizes", ", ".join(f"v{i}" for i in range(width))
    lines = ["import triton", "import triton.language as tl", "", "", "@triton.jit"]
    lines += [f"def {name}(table, {values}, INDEX: tl.constexpr):"]
    lines += [f"    tl.store(table + {i * _CELL_BYTES // 8}, v{i})" for i in range(width)]
    return Source(name, "\n".join([*lines, ""]), ("*i64", *["i64"] * width), 1, 1, None, ())
