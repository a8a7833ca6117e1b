"""Reads a plan from JSON, and names the field at which a damaged one is wrong."""

from __future__ import annotations

import functools
import json
import reprlib
from collections.abc import Container, Iterable
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from fxpasses.diagnostics.records import PlanData, ValueInfo
from fxpasses.errors import FormatError

_REMEDY = "Write it again with this release's plan.to_json()."
_WORDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    bool: "true or false",
    NoneType: "null",
}
_MAX_BITS = 96  # of a size or a count of bytes; a broadcast tensor's bytes can pass 64

P = TypeVar("P", bound=PlanData)

_fields = functools.cache(get_type_hints)


def read_plan(cls: type[P], text: str | bytes, version: int) -> P:
    """The annotations of `cls` and of its parts are the schema."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"The plan is not JSON: {error}. {_REMEDY}") from error
    if not isinstance(data, dict):
        _fail("its top level", f"must be an object, but is {_shown(data)}")
    found = data.pop("version", None)
    if type(found) is not int or found != version:
        raise FormatError(
            f"Expected a plan in JSON version {version}, but found version {reprlib.repr(found)}. {_REMEDY}"
        )
    plan: P = _read(cls, data, "")
    _check_partitions(plan)
    return plan


def _read(annotation: Any, value: Any, where: str) -> Any:
    choices = _choices(annotation)
    if type(value) not in choices:  # not isinstance, for which true is an integer
        _fail(where, f"must be {' or '.join(_WORDS[kind] for kind in choices)}, but is {_shown(value)}")
    chosen = choices[type(value)]
    if type(value) is dict:
        return _read_object(chosen, value, f"{where}." if where else "")
    if type(value) is list:
        return tuple(_read(get_args(chosen)[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if type(value) is int and not 0 <= value < 2**_MAX_BITS:
        _fail(where, f"must be from 0 to 2**{_MAX_BITS} - 1, but is {_shown(value)}")
    return value


@functools.cache
def _choices(annotation: Any) -> dict[type, Any]:
    """Each alternative of an annotation, by the type that JSON gives it."""
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return {dict if is_dataclass(one) else list if get_origin(one) is tuple else one: one for one in options}


def _read_object(cls: Any, data: dict[str, Any], prefix: str) -> Any:
    fields = _fields(cls)
    for name in fields:
        if name not in data:
            _fail(prefix + name, "is missing")
    for name in data:
        if name not in fields:
            _fail(prefix + repr(name)[1:-1], f"is not one of the fields {', '.join(fields)}")
    return cls(**{name: _read(annotation, data[name], prefix + name) for name, annotation in fields.items()})


def _check_partitions(plan: PlanData) -> None:
    earlier: set[str | None] = {None}  # which stands for the graph's inputs
    _check_producers(plan.inputs, "inputs", earlier, "null")
    for position, partition in enumerate(plan.partitions):
        where = f"partitions[{position}]"
        if partition.name in earlier:
            _fail(f"{where}.name", f"is {_shown(partition.name)}, as an earlier partition's is")
        if partition.capturable == bool(partition.reasons):
            _fail(f"{where}.capturable", f"must be true exactly when {where}.reasons is empty")
        _check_producers(partition.inputs, f"{where}.inputs", earlier, "null or an earlier partition's name")
        _check_producers(partition.outputs, f"{where}.outputs", {partition.name}, f"the same as {where}.name")
        earlier.add(partition.name)
    _check_producers(plan.outputs, "outputs", earlier, "null or a partition's name")


def _check_producers(values: Iterable[ValueInfo], where: str, allowed: Container[str | None], words: str) -> None:
    for position, value in enumerate(values):
        if value.producer not in allowed:
            _fail(f"{where}[{position}].producer", f"must be {words}, but is {_shown(value.producer)}")


def _shown(value: Any) -> str:
    text = _WORDS[type(value)] if isinstance(value, dict | list) else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _fail(where: str, problem: str) -> NoReturn:
    raise FormatError(f"The plan is damaged: {where} {problem}. {_REMEDY}")
