"""The registry of heuristics: for a template, a device type and an op, the parameters worth trying, best first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fxpasses.codegen.templates import attention_defaults, defaults, formula_defaults
from fxpasses.codegen.templates.expansions import check_parameters
from fxpasses.codegen.templates.problem import Problem
from fxpasses.executable.target import Target

Heuristic = Callable[[Any, Target], Iterable[Mapping[str, int]]]  # of a Problem or an AttentionProblem
# For products alone. Takes a template's name first, and gives None to leave it to the built-in heuristic.
DeviceHeuristics = Callable[[str, Any, Target], Iterable[Mapping[str, int]] | None]
Key = tuple[str, str | None, str | None]

_BUILT_IN: dict[str, Heuristic] = {**defaults.HEURISTICS, **attention_defaults.HEURISTICS}
_FOR_FORMULAS: dict[str, Heuristic] = {**_BUILT_IN, **formula_defaults.HEURISTICS}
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


@dataclass(frozen=True)
class Heuristics:
    """Those in force when it was made. A range of sizes may be compiled long after its graph, and must use the same."""

    device: DeviceHeuristics | None = None
    registered: Mapping[Key, Heuristic] = field(default_factory=lambda: dict(_REGISTERED))
    overrides: tuple[tuple[Key, Heuristic], ...] = field(default_factory=lambda: tuple(_OVERRIDES))

    def find(self, template: str, device_type: str, op: str) -> Heuristic:
        """The latest override, else the most specific registration, else the device's own, else the built-in one."""

        def default(problem: Any, target: Target) -> Iterable[Mapping[str, int]]:
            own = self.device(template, problem, target) if self.device and template in defaults.HEURISTICS else None
            built_in = _FOR_FORMULAS if isinstance(problem, Problem) and problem.formula else _BUILT_IN
            return built_in[template](problem, target) if own is None else own

        keys = [(template, where, what) for where in (device_type, None) for what in (op, None)]
        overrides = [heuristic for key, heuristic in self.overrides if key in keys]
        registered = [self.registered[key] for key in keys if key in self.registered]
        return [*overrides[::-1], *registered, default][0]

    def are_custom(self, device_type: str) -> bool:
        """Whether a user's function has a say on this device. Code has no cache key."""
        custom = [*self.registered, *(key for key, _ in self.overrides)]
        return any(device in (None, device_type) for _, device, _ in custom)
