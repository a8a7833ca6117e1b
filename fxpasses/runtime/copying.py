"""A kernel that copies any number of bytes. Unlike a library's copy, it can be pointed elsewhere after capture."""

from fxpasses.executable.kernels import Source

BLOCK = 4096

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
