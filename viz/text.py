"""The wording that diagrams, pages and reports share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from fxpasses.diagnostics.records import ValueInfo

_SHORT_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def times(text: str, count: int) -> str:
    return text if count == 1 else f"{text} ×{count}"


def tally(names: Iterable[str], width: int | None = None) -> str:
    """As "mul ×3, add, and 2 more": the commonest first, and as many as fit in `width` characters."""
    entries = [times(name, count) for name, count in Counter(names).most_common()]
    if width is None or len(entries) < 2 or len(", ".join(entries)) <= width:
        return ", ".join(entries)
    room = width - len(f"and {len(entries)} more")
    shown = max(1, sum(length <= room for length in accumulate(len(entry) + 2 for entry in entries)))
    return ", ".join([*entries[:shown], f"and {len(entries) - shown} more"])


def short_op(op: str) -> str:
    """ATen's ops without their namespace and overload. Others keep both, as the user would name them."""
    if op.startswith(("aten::", "prims::")):
        return op.partition("::")[2].partition(".")[0]
    return op.removeprefix("operator.").removesuffix(".default")


def value_type(value: ValueInfo) -> str:
    """As "bf16[1, 2048]"."""
    if value.shape is None:
        return value.dtype or value.name
    dtype = value.dtype or "?"
    for long, short in _SHORT_DTYPES:
        if dtype.startswith(long):
            dtype = short + dtype.removeprefix(long)
            break
    return f"{dtype}[{', '.join(map(str, value.shape))}]"


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
