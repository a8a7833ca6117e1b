"""The wording that diagrams, pages and reports share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from os.path import commonprefix

from fxpasses.diagnostics.records import Partition, SizeInfo, StepInfo, Timing, ValueInfo

_SHORT_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def times(text: str, count: int) -> str:
    return text if count == 1 else f"{text} ×{count}"


def tally(names: Iterable[str], width: int | None = None, more: str = "and {} more") -> str:
    """As "mul ×3, add, and 2 more": the commonest first, and as many as fit in `width` characters."""
    return _fitted([times(name, count) for name, count in Counter(names).most_common()], width, more)


def _fitted(entries: Sequence[str], width: int | None, more: str) -> str:
    """As many as fit in `width` characters, and at least one. `more` is the format for the count of the rest."""
    if width is None or len(entries) < 2 or len(", ".join(entries)) <= width:
        return ", ".join(entries)
    room = width - len(more.format(len(entries)))
    shown = max(1, sum(length <= room for length in accumulate(len(entry) + 2 for entry in entries)))
    return ", ".join([*entries[:shown], more.format(len(entries) - shown)])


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


def signature(step: StepInfo, width: int | None = None) -> str:
    """As "bf16[1, 64] ×2, bf16[64] → bf16[1, 64]". Where that is too wide, the smallest tensors are left out."""

    def side(values: Sequence[ValueInfo], room: int | None) -> str:
        if room is None or len(tally(map(value_type, values))) <= room:
            return tally(map(value_type, values))
        largest = Counter(value_type(value) for value in sorted(values, key=lambda value: -value.nbytes))
        return _fitted([times(*entry) for entry in largest.items()], room, "+{}")

    writes = side(step.writes, width and width // 2)
    return f"{side(step.reads, width and width - len(writes) - 3)} → {writes}".strip() if step.reads or writes else ""


def cut_name(partition: Partition, width: int | None = None) -> str:
    ops = dict.fromkeys(short_op(node.op) for node in partition.nodes)
    return tally([op for op in ops if op != "getitem"] or list(ops), width)


def size_range(size: SizeInfo) -> str:
    """As "s0 = 5: one recording for 1 to 8, of at most 512"."""
    span = "a recording for each size" if size.low == size.top else f"one recording for {size.low} to {size.top}"
    return f"{size.symbol} = {size.value}: {span}" + ("" if size.most is None else f", of at most {size.most}")


def without_numbers(text: str | None) -> str:
    """Makes "layers.3.mlp" and "layers.4.mlp" equal."""
    return re.sub(r"\d+", "*", text or "")


def common_modules(modules: Iterable[str]) -> list[str]:
    """Each path once. Those that differ only by index become one, as "layers.*.mlp"."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for parts in (module.split(".") for module in dict.fromkeys(modules) if module):
        alike.setdefault(tuple("*" if part.isdecimal() else part for part in parts), []).append(parts)
    return [".".join(same[0] if len(set(same)) == 1 else "*" for same in zip(*paths)) for paths in alike.values()]


def module_list(modules: Sequence[str], width: int) -> str:
    """As "layers.*.{norm, mlp.up}", or in less room "norm, up". A module is left out if one inside it is named."""
    inner = [path for path in modules if not any(other.startswith(f"{path}.") for other in modules)]
    if len(inner) < 2:
        return clip_path("".join(inner), width)
    start = "".join(commonprefix(inner).rpartition(".")[:2])
    ends = ", ".join(path.removeprefix(start) for path in inner)
    if len(ends) + min(len(start), 12) + 2 <= width:
        return f"{clip_path(start, width - len(ends) - 2)}{{{ends}}}" if start else ends
    names = dict.fromkeys(re.sub(r"^.*\.(?=[^\d*])", "", path) for path in inner)  # an index keeps the name before it
    return _fitted([clip_path(name, width - 5) for name in names], width, "+{}")


def format_time(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{microseconds / size:.2f} {unit}"
    return f"{microseconds:.1f} µs"


def format_timing(timing: Timing) -> str:
    """As "GPU 8.0 µs · host 1.5 µs · 2100 GB/s"."""
    clocks = {"GPU": timing.gpu_us, "host": timing.host_us}
    parts = [f"{side} {format_time(us)}" for side, us in clocks.items() if us is not None]
    return " · ".join(filter(None, [*parts, format_bandwidth(timing.bytes_per_second)]))


def format_share(share: float) -> str:
    return f"{share:.1%}"


def format_bandwidth(bytes_per_second: float | None) -> str:
    if bytes_per_second is None:
        return ""
    unit, size = ("GB/s", 1e9) if bytes_per_second >= 1e9 else ("MB/s", 1e6)
    return f"{bytes_per_second / size:.{0 if bytes_per_second >= 10 * size else 1}f} {unit}"


def clip_path(path: str, width: int) -> str:
    """Keeps the end, from a dot if it can."""
    return path if len(path) <= width else "…" + re.sub(r"^[^.]*\.(?=.)", "", path[-width:], count=1)[1 - width :]


def clip(text: str, width: int, end: int = 0) -> str:
    """Keeps the start, and the last `end` characters."""
    return text if len(text) <= width else text[: width - 1 - end] + "…" + text[len(text) - end :]
