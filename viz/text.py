"""The wording that diagrams, pages and reports share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxpasses.partition.plan import ValueInfo

_SHORT_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def size(count: int) -> str:
    """As "512 B" or "1.5 MiB"."""
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def times(text: str, count: int) -> str:
    return text if count == 1 else f"{text} ×{count}"


def tally(names: Iterable[str], limit: int | None = None) -> str:
    """As "mul ×3, add, and 2 more", with the commonest first."""
    counts = Counter(names)
    shown = [times(name, count) for name, count in counts.most_common(limit)]
    if len(shown) < len(counts):
        shown.append(f"and {len(counts) - len(shown)} more")
    return ", ".join(shown)


def short_op(op: str) -> str:
    """ATen's ops without their namespace and overload. Others keep both, as the user would name them."""
    if op.startswith(("aten::", "prims::")):
        return op.partition("::")[2].partition(".")[0]
    return op.removesuffix(".default")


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


def visible(text: str) -> str:
    """Spells out control characters, which XML forbids and a terminal obeys."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
