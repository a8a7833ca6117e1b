"""The table in device memory from which kernels load their symbolic numbers."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch

from fxpasses.devices.base import KernelTask
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.helpers import CELL_BYTES, CELLS_A_FILL, FILL
from fxpasses.executable.kernels import Variant
from fxpasses.executable.plans import Cell
from fxpasses.runtime.kernels import KernelCache


def contents(cells: Sequence[Cell], symbols: Symbols) -> list[int]:
    values = [(value_at(number, symbols), is_float) for number, is_float in cells]
    return [struct.unpack("q", struct.pack("d", value))[0] if is_float else int(value) for value, is_float in values]


class SizeTable:
    """A kernel fills it from its own arguments, so the host never waits, and earlier launches keep the old values."""

    def __init__(self, cells: Sequence[Cell], kernels: KernelCache, stream: Any) -> None:
        firsts = range(0, len(cells), CELLS_A_FILL)
        self.memory = torch.empty(len(firsts) * CELLS_A_FILL * CELL_BYTES, dtype=torch.uint8, device=kernels.device)
        start = self.memory.data_ptr()
        self.addresses = {cell: start + i * CELL_BYTES for i, cell in enumerate(cells)}
        self.parts = []
        for first in firsts:
            task = KernelTask(kernels.get(FILL, Variant()), 1, [start + first * CELL_BYTES, *[0] * CELLS_A_FILL])
            self.parts.append((first, task.arguments, kernels.backend.launcher(task, stream)))

    def fill(self, values: list[int]) -> None:
        for first, arguments, launch in self.parts:
            part = values[first : first + CELLS_A_FILL]
            arguments[1 : 1 + len(part)] = part
            launch()
