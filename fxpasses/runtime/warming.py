"""`warm_up`: compiles and records every range of sizes before the traffic comes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from fxpasses.diagnostics.notices import warn
from fxpasses.diagnostics.progress import progress
from fxpasses.errors import OptionError
from fxpasses.executable.formulas import Symbols
from fxpasses.runtime.ranges import Bounds, Ranges
from fxpasses.runtime.runner import LISTENERS, Runner

_NO_ROOM = {
    "max_recordings": "Raise the option max_recordings, or give fewer capture_sizes",
    "max_recording_bytes": "Raise the option max_recording_bytes",
}


@dataclass
class _Example:
    """What the calls have shown of one compiled graph with one set of weights."""

    runner: Runner
    weights: list[Any]  # by position, with None for the other arguments
    symbols: dict[str, int]  # the largest value of each


def warm_up(fn: Callable[..., Any], calls: Iterable[Any], *, up_to: int | None = None) -> None:
    """Makes the calls, and then compiles and records the graphs that they ran, for every range of sizes.

    A call is a tuple of arguments, a dict of keywords, or one tensor. Each symbolic size is covered up to the largest
    that the calls show, or to `up_to`, which is by default the last of the option capture_sizes. Nothing else runs.
    """
    if not callable(fn):
        raise TypeError(f"warm_up takes a compiled function, or one that calls it, but got a {type(fn).__name__}.")
    if up_to is not None and (type(up_to) is not int or up_to < 1):
        raise OptionError(f"up_to must be a whole number of at least 1, and is {up_to!r}.")
    examples = _run(fn, _arguments(calls))
    if not examples:
        warn("warm_up's calls ran no graph that can be recorded. Pass what torch.compile returned, with capture on.")
    elif up_to is not None and not any(example.runner.ranges.sizes for example in examples):
        warn(
            "warm_up's calls had no symbolic size, so up_to changes nothing. Mark the dimensions that vary with "
            "torch._dynamo.mark_dynamic, or give calls of two sizes above 1."
        )
    work = [(example, tops) for example in examples for tops in _octaves(example, up_to)]
    refusals = set()
    for example, tops in progress(work, "warming up", len(work)):
        for symbols in _ranges_in(example.runner.ranges, example.symbols, tops):
            with suppress(ZeroDivisionError):  # no call can have these sizes
                refusals.add(example.runner.record_ahead(symbols, example.weights))
    for remedy in (remedy for limit, remedy in _NO_ROOM.items() if limit in refusals):
        warn(f"warm_up had no room for some ranges, which will run with no CUDA graph. {remedy}.")


def _arguments(calls: Any) -> list[tuple[Any, Any]]:
    def split(call: Any) -> tuple[Any, Any]:
        if isinstance(call, tuple | list | Tensor | Mapping):
            return ((), call) if isinstance(call, Mapping) else ((call,) if isinstance(call, Tensor) else call, {})
        raise TypeError(
            f"Each of warm_up's calls must be a tuple of arguments, a dict or a tensor, and one is {call!r}."
        )

    if isinstance(calls, Tensor | Mapping | str) or not isinstance(calls, Iterable):
        raise TypeError(f"warm_up takes a list of calls, such as [(x, y)], but got a {type(calls).__name__}.")
    return [split(call) for call in calls]


def _run(fn: Callable[..., Any], calls: Iterable[tuple[Any, Any]]) -> list[_Example]:
    examples: dict[Any, _Example] = {}

    def listen(runner: Runner, symbols: Symbols, args: list[Any]) -> None:
        weights = runner.binder.weights
        static, key = {*weights.static, weights.restored}, (runner, *weights.marks(weights.static, args))
        example = examples.setdefault(
            key, _Example(runner, [x if i in static else None for i, x in enumerate(args)], {})
        )
        example.symbols = {name: max(value, example.symbols.get(name, value)) for name, value in symbols.items()}

    LISTENERS.append(listen)  # not for this thread alone, since autograd runs a backward on a thread of its own
    try:
        for args, kwargs in calls:
            fn(*args, **kwargs)
    finally:
        LISTENERS.remove(listen)
    return list(examples.values())


def _octaves(example: _Example, up_to: int | None) -> Iterator[dict[str, Bounds]]:
    """The largest first, so that memory is set aside once. Each is cut off at the largest size that is wanted."""
    ranges = example.runner.ranges
    largest = up_to or (ranges.capture_sizes or [0])[-1]

    def falling(name: str) -> Iterator[Bounds]:
        symbol, seen = ranges.symbols[name], example.symbols[name]
        size = max(seen, min(largest, symbol.high or largest))
        while size >= min(max(symbol.low or 1, 1), seen):
            low, _ = ranges.octave(name, size)
            yield low, size
            size = min(low, size) - 1

    return (dict(zip(ranges.sizes, bounds, strict=True)) for bounds in product(*map(falling, ranges.sizes)))


def _ranges_in(ranges: Ranges, symbols: Symbols, octaves: Mapping[str, Bounds]) -> Iterator[Symbols]:
    """One set of sizes in each."""
    tops = {**symbols, **{name: top for name, (_, top) in octaves.items()}}
    tuned = ranges.tuned(tops)

    def falling(name: str) -> Iterator[int]:
        low, size = octaves[name]
        while size >= low:
            yield size
            size = min(ranges.bounds(tuned, {**tops, name: size}).get(name, octaves[name])[0], size) - 1

    return ({**tops, **dict(zip(octaves, sizes, strict=True))} for sizes in product(*map(falling, octaves)))
