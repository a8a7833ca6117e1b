"""What the code generator knows of the device that it writes for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A device's properties. The defaults describe an H100."""

    device_type: str
    name: str  # the card, as lookup tables name it
    processors: int = 132
    shared_memory: int = 232_448  # bytes that one program may use
    cache_bytes: int = 0  # of the last level, which autotuning keeps its inputs out of
    dependent_launch: bool = False  # a kernel may start while the one before it drains
    scalar_reciprocal: bool = False  # eager divides by a Python number by multiplying with its reciprocal
    tf32: bool = False  # float32 products may use TensorFloat-32
    max_unroll: int = 8  # reductions up to this length become straight-line code
    elements_per_program: int = 1024  # in a large pointwise kernel
    fp8: bool = False  # kernels may convert and multiply float8_e4m3fn and float8_e5m2
    ptx: bool = False  # kernels may hold inline PTX
