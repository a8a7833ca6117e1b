"""The parameters of a product's inner loop, and the limits of a tile that several stages must agree on."""

from __future__ import annotations

from dataclasses import dataclass

LONGEST_HELD_ROW = 1 << 14  # that one program holds whole
LONGEST_HELD_COLUMN = 1024  # the same, in a tile of at least 8 columns
# Of each element of a formula. With more, scaling a block's result or reordering the right operand costs what it saves.
FEW_USES = 32


@dataclass(frozen=True)
class Tiling:
    """How a template computes a Dot. With one row a program it needs no matrix unit."""

    template: str
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    prefetch: int = 0  # how much of K to pull into the cache while the kernel before is still running
    run: int = 1  # with one row a program, the neighbours along K that each thread loads at once and sums
    left_bytes: float = 0  # loaded for each element of a left operand that is a formula
    precision: str = "ieee"  # of float32 operands; or "tf32", or "tf32x3", which adds the two largest error terms back
