"""The options of the backend."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any

from fxpasses.errors import OptionError
from fxpasses.runtime.options import RunOptions

_ALIASES = {"custom_should_partition_ops": "split_ops"}  # Inductor's name
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "capture": False},
}
# Each graph of a model is given the same options, and an iterator can be read once. Held, it keeps its id.
_READ: dict[int, tuple[Iterator[Any], list[Any]]] = {}


@dataclass(frozen=True)
class Options:
    split_ops: Any = None  # None reads Inductor's setting
    capture: bool = RunOptions.capture
    interpret: bool = False
    verify: bool = False
    autotune: bool = False
    cache: bool = True
    templates: tuple[str, ...] | None = None
    lookup_table: Path | None = None
    dump_dir: Path | None = None
    max_recordings: int = RunOptions.max_recordings
    max_recording_bytes: int = RunOptions.max_recording_bytes
    capture_sizes: tuple[int, ...] | None = None
    passes: tuple[Callable[..., Any], ...] | None = None

    def for_running(self, conditions: tuple[Callable[[], Any], ...] = ()) -> RunOptions:
        return RunOptions(self.capture, self.max_recordings, self.max_recording_bytes, self.capture_sizes, conditions)


def parse_options(given: Any, mode: str | None, defaults: Mapping[str, Any]) -> Options:
    """What the user gave, over what the mode stands for, over a device's defaults."""
    if mode is not None and mode not in _MODES:
        raise OptionError(f"fxpasses has no mode {mode!r}. {_suggest(mode, _MODES)}")
    if not isinstance(given, Mapping | None):
        raise OptionError(f'options must be a dict, such as {{"split_ops": ["mylib::attention"]}}, and is {given!r}')
    given = dict(given or {})
    for alias, name in _ALIASES.items():
        if alias in given:
            if name in given:
                raise OptionError(f"{alias} is another name for {name}. Give only one of the two.")
            given[name] = given.pop(alias)
    merged = {**defaults, **_MODES[mode or "default"], **given}
    return Options(**{key: _checked(key, value) for key, value in merged.items()})


def _suggest(wrong: Any, known: Iterable[str]) -> str:
    known = list(known)
    nearest = difflib.get_close_matches(str(wrong), known, n=1, cutoff=0.5)
    return f"{f'Did you mean {nearest[0]!r}? ' if nearest else ''}The choices are {', '.join(known)}."


def _checked(key: str, value: Any) -> Any:
    defaults = {field.name: field.default for field in fields(Options)}
    if key not in defaults:
        raise OptionError(f"fxpasses has no option {key!r}. {_suggest(key, [*defaults, *_ALIASES])}")

    def wrong(expected: str) -> OptionError:
        return OptionError(f"The option {key} must be {expected}, and is {value!r}.")

    if type(defaults[key]) is bool and type(value) is not bool:
        raise wrong("True or False")
    if type(defaults[key]) is int and (type(value) is not int or value < 0):
        raise wrong("a whole number that is not negative")
    if key == "split_ops" and isinstance(value, int | float | bytes | Mapping):
        raise wrong('a list of op names, such as ["mylib::attention"]')
    if key in ("split_ops", "capture_sizes", "passes") and isinstance(value, Iterator):
        value = _READ.setdefault(id(value), (value, list(value)))[1]
    if key == "capture_sizes" and value is not None:
        sizes = list(value) if isinstance(value, list | tuple | set | frozenset | range) else []
        if not sizes or not all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes):
            raise wrong("a list of one or more whole numbers above 0, such as [8, 32, 128]")
        return tuple(sorted(set(map(int, sizes))))
    if key == "passes" and value is not None:
        each = [value] if callable(value) else value
        if not isinstance(each, list | tuple) or not all(callable(it) and not isinstance(it, type) for it in each):
            raise wrong("a list of functions on a GraphModule, or of instances that can be called so")
        return tuple(each)
    if key in ("lookup_table", "dump_dir") and value is not None:
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise wrong("a path")
        return Path(value).expanduser().absolute()
    if key == "templates" and value is not None:
        from fxpasses.codegen.templates import TEMPLATES

        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | tuple | set | frozenset) or not names:
            raise wrong('a list of one or more template names, such as ["decompose_k"]')
        for name in names:
            if not isinstance(name, str) or name not in TEMPLATES:
                raise OptionError(
                    f"The option templates names {name!r}, which is no template. {_suggest(name, TEMPLATES)}"
                )
        return tuple(sorted(set(names)))
    return value
