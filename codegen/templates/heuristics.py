"""The registry of heuristics: for a template, a device type and an op, the parameters worth trying, best first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from fxpasses.codegen.templates import defaults
from fxpasses.codegen.templates.expansions import check_parameters
from fxpasses.codegen.templates.problem import Problem
from fxpasses.executable.target import Target

Heuristic = Callable[[Problem, Target], Iterable[Mapping[str, int]]]
# Takes a template's name first, and gives None to leave that template to the built-in heuristic.
DeviceHeuristics = Callable[[str, Problem, Target], Iterable[Mapping[str, int]] | None]
Key = tuple[str, str | None, str | None]

_REGISTERED: dict[Key, Heuristic] = {}
# Not per thread: autograd compiles a backward on a thread of its own.
_OVERRIDES: list[tuple[Key, Heuristic]] = []


def register_heuristic(
    template: str, device_type: str | None = None, op: str | None = None
) -> Callable[[Heuristic], Heuristic]:
    """Decorates `heuristic(problem, target)`, which yields parameters. None stands for every device type, or op."""
    check_parameters(template, {})

    def register(heuristic: Heuristic) -> Heuristic:
        _REGISTERED[template, device_type, op] = heuristic
        return heuristic

    return register


@contextmanager
def override_heuristic(
    template: str, heuristic: Heuristic, device_type: str | None = None, op: str | None = None
) -> Iterator[None]:
    """Replaces a heuristic for the graphs that are compiled inside a `with` block."""
    check_parameters(template, {})
    entry = (template, device_type, op), heuristic
    _OVERRIDES.append(entry)
    try:
        yield
    finally:
        _OVERRIDES[:] = [other for other in _OVERRIDES if other is not entry]


def heuristic_for(template: str, device_type: str, op: str, device: DeviceHeuristics | None = None) -> Heuristic:
    """The latest override, else the most specific registration, else the device's own, else the built-in one."""

    def default(problem: Problem, target: Target) -> Iterable[Mapping[str, int]]:
        own = device(template, problem, target) if device else None
        return defaults.HEURISTICS[template](problem, target) if own is None else own

    keys = [(template, device_type, op), (template, device_type, None), (template, None, op), (template, None, None)]
    overrides = [heuristic for key, heuristic in _OVERRIDES if key in keys]
    registered = [_REGISTERED[key] for key in keys if key in _REGISTERED]
    return [*overrides[::-1], *registered, default][0]


def has_custom_heuristics(device_type: str) -> bool:
    """Whether a user's function has a say on this device. Code has no cache key."""
    custom = [*_REGISTERED, *(key for key, _ in _OVERRIDES)]
    return any(device in (None, device_type) for _, device, _ in custom)
