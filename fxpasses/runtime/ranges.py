"""Sorts a call's sizes into a range, for which there is one set of kernels and one recording of each stage.

Kernels are tuned for an octave: the sizes up to a power of two. A range is an octave, or part of one where library
calls would otherwise work through too much padding.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from typing import Any, Protocol
from weakref import WeakValueDictionary

from fxpasses.devices.base import DeviceBackend
from fxpasses.executable.definition import Executable, Symbol
from fxpasses.executable.formulas import Formula, Number, Symbols, symbols_used, value_at
from fxpasses.executable.joining import joined
from fxpasses.executable.plans import LaunchPlan
from fxpasses.runtime.launching import INT32_LIMIT
from fxpasses.runtime.routine import write_routine
from fxpasses.runtime.sizing import HostNames
from fxpasses.runtime.table import contents

Bounds = tuple[int, int]  # the lowest size and the top
# Up to about this many rows a product's time is that of reading its weight, so padding costs next to nothing.
_FREE_ROWS = 128


class PlanSource(Protocol):
    """The compiler's side: it tunes the stages' plans for other sizes."""

    sizes: frozenset[str]  # the symbols that a plan's tuning depends on

    def plans_at(self, tops: Symbols) -> Mapping[str, LaunchPlan]:
        """By the stage's name. Plans that come out alike are the same object."""


def octave(size: int, symbol: Symbol, capture_sizes: Sequence[int] | None) -> Bounds:
    tops = [0, *(capture_sizes or ())]
    power = 1 << (abs(size) - 1).bit_length()
    if size <= 0:  # a Python int, such as the end of a slice
        low, top = (-power, -(power // 2) - 1) if size else (0, 0)
    elif (i := bisect_left(tops, size)) < len(tops):
        low, top = tops[i - 1] + 1, tops[i]
    else:
        low, top = max(power // 2, tops[-1]) + 1, power
    return max(low, low if symbol.low is None else symbol.low), min(top, top if symbol.high is None else symbol.high)


class TunedExecutable:
    """An Executable with the plans of some octaves, and what its recordings depend on."""

    def __init__(self, executable: Executable, backend: DeviceBackend) -> None:
        self.executable, plans = executable, executable.plans
        self.routine = cache(partial(write_routine, executable, backend))
        self.names = HostNames(executable)
        launches = [launch for plan in plans for launch in plan.launches]
        copied = _formulas([plan.buffers[buffer].nbytes for plan in plans for buffer in plan.library_buffers])
        own = [buffer.nbytes for plan in plans for buffer in plan.buffers if buffer.role != "input"]
        own += [run.plan.buffers[buffer].nbytes for run, hosts in executable.hosts.items() for buffer in hosts]
        # A recording has programs and bytes for the most that each of these can be in its range.
        self.room = _formulas([*(launch.programs for launch in launches), *own, *copied])
        self.reach = [n for n in _formulas([n for launch in launches for n in launch.reach]) if n not in self.room]
        self.ranged = sorted(symbols_used(self.room))
        self.exact = sorted({name for run in executable.runs for name in run.exact})
        self.exact_ops = list(dict.fromkeys(call.name for run in executable.runs for call in run.exact_calls))
        self.cells = list(dict.fromkeys([*(c for plan in plans for c in plan.cells), *((n, False) for n in copied)]))
        self.padded = {it.layout.sizes[:-1] for run in executable.runs for rows in run.padded.values() for it in rows}

    def parts(self, name: str, tops: Symbols) -> int:
        """Into how many ranges this symbol's octave is cut."""
        shapes = (sizes for sizes in self.padded if name in symbols_used(sizes))
        rows = max((math.prod(value_at(size, tops) for size in sizes) for sizes in shapes), default=0)
        return 1 if rows <= _FREE_ROWS else 2 if rows <= 2 * _FREE_ROWS else 4


def _formulas(numbers: Sequence[Number]) -> list[Formula]:
    return list(dict.fromkeys(number for number in numbers if isinstance(number, Formula)))


class SizeRange:
    """The sizes that share recordings. `tops` also gives some value to each symbol that has no bounds."""

    def __init__(self, tuned: TunedExecutable, bounds: Mapping[str, Bounds], symbols: Symbols) -> None:
        self.tuned, self.tops = tuned, {**symbols, **{name: top for name, (_, top) in bounds.items()}}
        self.limits = {n: INT32_LIMIT * (abs(value_at(n, symbols)) >= INT32_LIMIT) for n in tuned.reach}
        self.limits |= {number: max(_at_corners(number, bounds), default=0) for number in tuned.room}
        self.is_possible = all(self.limits[number] > 0 for number in tuned.room)

    def most(self, number: Number) -> int:
        """For a bound on indices, it only says whether that needs 64 bits."""
        return self.limits[number] if isinstance(number, Formula) else number

    def holds(self, symbols: Symbols) -> bool:
        """A formula may peak between the corners. And an empty tensor has no address for a recording to keep."""
        return all(0 < value_at(number, symbols) <= self.limits[number] for number in self.tuned.room)


def _at_corners(number: Formula, bounds: Mapping[str, Bounds]) -> Iterator[int]:
    names = list(number.symbols)
    for corner in product(*(set(bounds[name]) for name in names)):
        with suppress(ZeroDivisionError):
            yield value_at(number, dict(zip(names, corner, strict=True)))


@dataclass(frozen=True, eq=False)
class Fit:
    """One set of sizes, in its range."""

    symbols: Symbols
    tuned: TunedExecutable
    range: SizeRange | None  # None beyond the option capture_sizes
    exact: tuple[int, ...]  # the values of the symbols that some stage needs as they are

    @cached_property
    def table(self) -> list[int]:
        return contents(self.tuned.cells, self.symbols)

    @cached_property
    def names(self) -> dict[str, Any]:
        return self.tuned.names.at(self.symbols)


class Ranges:
    """With no source of plans, the Executable's own serve every range."""

    def __init__(
        self,
        executable: Executable,
        backend: DeviceBackend,
        source: PlanSource | None,
        capture_sizes: Sequence[int] | None,
    ) -> None:
        self.executable, self.backend, self.source, self.capture_sizes = executable, backend, source, capture_sizes
        self.symbols = {symbol.name: symbol for symbol in executable.needed_symbols}
        self.sizes = sorted(source.sizes) if source else []
        self.by_tops: dict[tuple[int, ...], TunedExecutable] = {}
        self.by_plans: dict[tuple[LaunchPlan, ...], TunedExecutable] = {}
        self.ranges: WeakValueDictionary[Any, SizeRange] = WeakValueDictionary()

    def octave(self, name: str, size: int) -> Bounds:
        return octave(size, self.symbols[name], self.capture_sizes)

    def tuned(self, symbols: Symbols) -> TunedExecutable:
        tops = tuple([self.octave(name, symbols[name])[1] for name in self.sizes])
        if tops not in self.by_tops:
            plans = self.source.plans_at(dict(zip(self.sizes, tops, strict=True))) if self.source else {}
            if (key := tuple(plans.values())) not in self.by_plans:
                executable = self.executable.with_plans(plans) if plans else self.executable
                self.by_plans.setdefault(key, TunedExecutable(joined(executable), self.backend))
            self.by_tops[tops] = self.by_plans[key]
        return self.by_tops[tops]

    def bounds(self, tuned: TunedExecutable, symbols: Symbols) -> dict[str, Bounds]:
        bounds = {name: self.octave(name, symbols[name]) for name in tuned.ranged}
        if tuned.padded and not self.capture_sizes:
            tops = {**symbols, **{name: top for name, (_, top) in bounds.items()}}
            for name, (low, top) in bounds.items():
                if (parts := tuned.parts(name, tops)) > 1:
                    width = max((1 << (top - 1).bit_length()) // 2 // parts, 1)
                    end = -(-symbols[name] // width) * width
                    bounds[name] = max(end - width + 1, low), min(end, top)
        return bounds

    def fit(self, sizes: tuple[int, ...], shares: bool = True) -> Fit:
        """Unless it `shares`, the range holds these sizes alone."""
        symbols = dict(zip(self.symbols, sizes, strict=True))
        tuned, found = self.tuned(symbols), None
        if not self.capture_sizes or all(symbols[name] <= self.capture_sizes[-1] for name in tuned.ranged):
            found = self._range(tuned, self.bounds(tuned, symbols), symbols)
            if not (shares and found.holds(symbols)):
                found = self._range(tuned, {name: (symbols[name],) * 2 for name in tuned.ranged}, symbols)
        return Fit(symbols, tuned, found, tuple([symbols[name] for name in tuned.exact]))

    def _range(self, tuned: TunedExecutable, bounds: Mapping[str, Bounds], symbols: Symbols) -> SizeRange:
        key = tuned, *bounds.values(), *[abs(value_at(n, symbols)) >= INT32_LIMIT for n in tuned.reach]
        return self.ranges.get(key) or self.ranges.setdefault(key, SizeRange(tuned, bounds, symbols))
