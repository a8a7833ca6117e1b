"""A kernel that copies any number of bytes. Unlike a library's copy, it can be pointed elsewhere after capture."""

from fxpasses.executable.kernels import Source

BLOCK = 4096

_TEXT = f"""import triton
import triton.language as tl


@triton.jit
def boundary_copy(destination, source, count, INDEX: tl.constexpr):
    start = tl.program_id(0).to(INDEX) * {BLOCK}
    x = start + tl.arange(0, {BLOCK})
    if start + {BLOCK} <= count:  # with no mask, the accesses are as wide as they can be
        tl.store(destination + x, tl.load(source + x))
    else:
        tl.store(destination + x, tl.load(source + x, x < count), x < count)
"""

COPY = Source("boundary_copy", _TEXT, ("*u8", "*u8", "index"), 4, 1, None, ())
