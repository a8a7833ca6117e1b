"""The kernels that the runtime launches on its own account."""

from fxpasses.executable.kernels import POINTER_ALIGNMENT, Source

BLOCK = 4096
CELL_BYTES = POINTER_ALIGNMENT  # kernels are given a pointer to each cell
CELLS_A_FILL = 48

# Copies any number of bytes. Unlike a library's copy, it can be pointed elsewhere after capture.
_TEXT = f"""import triton
import triton.language as tl


@triton.jit
def {{name}}(destination, source, nbytes, INDEX: tl.constexpr):
    count = {{count}}
    start = tl.program_id(0).to(INDEX) * {BLOCK}
    x = start + tl.arange(0, {BLOCK})
    if start + {BLOCK} <= count:  # with no mask, the accesses are as wide as they can be
        tl.store(destination + x, tl.load(source + x))
    elif start < count:
        tl.store(destination + x, tl.load(source + x, x < count), x < count)
"""


def _copy(name: str, count: str, kind: str) -> Source:
    return Source(name, _TEXT.format(name=name, count=count), ("*u8", "*u8", kind), 4, 1, None, ())


COPY = _copy("boundary_copy", "nbytes", "index")
SIZED_COPY = _copy("sized_boundary_copy", "tl.load(nbytes).to(INDEX)", "*i64")  # its count is in the table of sizes

# Writes its arguments into the table of sizes.
_FILLING = f"""import triton
import triton.language as tl


@triton.jit
def fill_sizes(table, {", ".join(f"v{i}" for i in range(CELLS_A_FILL))}, INDEX: tl.constexpr):
""" + "".join(f"    tl.store(table + {i * CELL_BYTES // 8}, v{i})\n" for i in range(CELLS_A_FILL))
FILL = Source("fill_sizes", _FILLING, ("*i64", *["i64"] * CELLS_A_FILL), 1, 1, None, ())
