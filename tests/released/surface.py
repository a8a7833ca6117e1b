"""Describes the public names as data. A release's description is kept in its folder, as surface.json."""

import dataclasses
import inspect
import pkgutil


def describe(name):
    """`name` is as "fxpasses.devices:Recorder"."""
    thing = pkgutil.resolve_name(name)
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    if issubclass(thing, BaseException):
        return {"bases": sorted(base.__name__ for base in thing.__mro__[1:])}
    members = {name: value for name, value in inspect.getmembers(thing) if not name.startswith("_")}
    found = {"methods": {name: parameters(value) for name, value in members.items() if inspect.isroutine(value)}}
    if dataclasses.is_dataclass(thing):
        members |= {field.name: None for field in dataclasses.fields(thing)}
        found["parameters"] = parameters(thing)
    return found | {"members": sorted(members)}


def parameters(function):
    """Each as its name, its kind and, if it has one, its default."""
    return [
        " ".join([each.name, each.kind.name, *[repr(each.default)] * (each.default is not each.empty)])
        for each in inspect.signature(function).parameters.values()
    ]
