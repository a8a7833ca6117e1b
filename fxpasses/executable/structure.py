"""How a call's arguments and results are nested, in a form that outlives the classes that did the nesting."""

from __future__ import annotations

import json
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from fxpasses.compat.pytrees import (
    SERIALIZED_TYPE_TO_PYTHON_TYPE,
    SUPPORTED_NODES,
    SUPPORTED_SERIALIZED_TYPES,
    TreeSpec,
)
from fxpasses.errors import InputError, NotStorable

_namedtuple: Any = namedtuple  # mypy wants its fields spelt out
_SCALARS = (type(None), bool, int, float, str)


class Fields(OrderedDict[Any, Any]):
    """Stands in for a result whose class this process lacks. Its items are found by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has no field {name!r}. It has {', '.join(map(repr, self))}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if type(key) is not int:
            raise KeyError(key)
        return list(self.values())[key]


@dataclass(frozen=True, eq=False)
class Nest:
    """A leaf is a tensor, or a number that varies."""

    kind: Literal["leaf", "constant", "tuple", "list", "dict", "namedtuple", "class"]
    children: tuple[Nest, ...] = ()
    keys: tuple[Any, ...] = ()  # of a dict, or the fields of a class
    name: str = ""  # of a namedtuple, or that which a class is registered with torch under
    value: Any = None  # a constant, or what torch needs to rebuild a class
    cls: Any = None  # None if this process lacks it

    def flatten(self, given: Any, where: str, leaves: list[Any]) -> None:
        """Adds the leaves of `given`, which must be nested as this is."""
        if self.kind == "leaf":
            leaves.append(given)
        elif self.kind == "constant":
            if type(given) is not type(self.value) or repr(given) != repr(self.value):  # repr, for NaN and -0.0
                hint = " Mark it in dynamic_shapes, or" if type(given) is type(self.value) is int else ""
                raise InputError(
                    f"{where} was compiled as the constant {self.value!r}, and is {describe(given)}."
                    + (f"{hint} compile for this value." if hint else " Compile for this value.")
                )
        elif (items := self._items(given)) is None:
            raise InputError(f"{where} must be {self._expected()}, as it was when compiled, and is {describe(given)}.")
        else:
            for child, item, step in zip(self.children, items, self.steps):
                child.flatten(item, where + step, leaves)

    def _items(self, given: Any) -> Any:
        if self.kind == "class" and self.cls is not None:
            items, context = SUPPORTED_NODES[self.cls].flatten_fn(given) if type(given) is self.cls else (None, None)
            if items is not None and context == self.value and len(items) == len(self.children):
                return items
        if self.kind in ("dict", "class"):
            fits = isinstance(given, Mapping) and given.keys() == set(self.keys)
            return [given[key] for key in self.keys] if fits else None
        return given if isinstance(given, tuple | list) and len(given) == len(self.children) else None

    def _expected(self) -> str:
        if self.kind in ("dict", "class"):
            return f"a {self.name or 'dict'} with the keys {list(self.keys)}"
        return f"a {self.name or self.kind} of {len(self.children)}"

    @cached_property
    def steps(self) -> list[str]:
        return [f"[{key!r}]" for key in self.keys or range(len(self.children))]

    def paths(self, where: str) -> Iterator[str]:
        """Each leaf's, as "batch['mask']"."""
        yield from [where] * (self.kind == "leaf")
        for child, step in zip(self.children, self.steps):
            yield from child.paths(where + step)

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind in ("leaf", "constant"):
            return next(leaves) if self.kind == "leaf" else self.value
        items = [child.build(leaves) for child in self.children]
        if self.kind == "class" and self.cls is not None:
            return SUPPORTED_NODES[self.cls].unflatten_fn(items, self.value)
        if self.kind in ("dict", "class"):
            return (dict if self.kind == "dict" else Fields)(zip(self.keys, items))
        return items if self.kind == "list" else tuple(items) if self.kind == "tuple" else self.cls(*items)

    def to_json(self) -> dict[str, Any]:
        for plain in (*self.keys, self.value if self.kind == "constant" else None):
            if type(plain) not in _SCALARS:
                raise NotStorable(
                    f"its arguments or results hold {plain!r} as a key or a constant, and a file holds only numbers, "
                    "strings and None there"
                )
        name, value = self.name, self.value
        if self.kind == "class" and self.cls is not None:
            name, value = _stored_class(self)
        children = [child.to_json() for child in self.children]
        return {"kind": self.kind, "children": children, "keys": self.keys, "name": name, "value": value}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Nest:
        """A class is looked up among those that are registered by now. Nothing is imported."""
        kind, keys, name, value = data["kind"], tuple(data["keys"]), data["name"], data["value"]
        found: Any = None
        if kind == "namedtuple":
            found = _namedtuple(name, keys, rename=True)
        elif kind == "class" and (found := SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)):
            if found in (defaultdict, namedtuple):  # torch would import the module that the context names
                raise ValueError(f"{name} is stored otherwise")
            read = SUPPORTED_SERIALIZED_TYPES[found].from_dumpable_context
            value = read(value) if read else value
        return cls(kind, tuple(map(cls.from_json, data["children"])), keys, name, value, found)


LEAF = Nest("leaf")


def nest_of(spec: TreeSpec, leaves: Iterator[Nest]) -> Nest:
    if spec.is_leaf():
        return next(leaves)
    children = tuple(nest_of(spec.child(i), leaves) for i in range(spec.num_children))
    kind, context = spec.type, spec.context
    if kind in (tuple, list):
        return Nest(kind.__name__, children)
    if kind in (dict, defaultdict):
        return Nest("dict", children, tuple(context if kind is dict else context[1]))
    if kind is namedtuple:
        return Nest("namedtuple", children, context._fields, context.__name__, cls=context)
    # A mapping's context is its keys, and a dataclass's begins with its fields.
    lists = [context, *context[:1]] if isinstance(context, list) else []
    names = (it for it in lists if isinstance(it, list) and all(type(key) in (str, int) for key in it))
    keys = next((it for it in names if len(it) == len(children)), range(len(children)))
    return Nest("class", children, tuple(keys), kind.__name__, context, kind)


def _stored_class(nest: Nest) -> tuple[str, Any]:
    """A class with no name, or whose context JSON would change, is stored as its fields alone."""
    entry = SUPPORTED_SERIALIZED_TYPES.get(nest.cls)
    if entry and SERIALIZED_TYPE_TO_PYTHON_TYPE.get(entry.serialized_type_name) is nest.cls:
        value = entry.to_dumpable_context(nest.value) if entry.to_dumpable_context else nest.value
        if "." in entry.serialized_type_name and json.loads(json.dumps(value, default=id, skipkeys=True)) == value:
            return entry.serialized_type_name, value
    return "", None


def describe(value: Any) -> str:
    """For an error, which must not print a whole tensor."""
    if type(value) in _SCALARS:
        return repr(value)
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")
