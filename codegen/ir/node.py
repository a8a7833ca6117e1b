"""The base of indices and values: immutable and interned, so that equal expressions are one object."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

_INTERNED: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_SERIALS = itertools.count()

N = TypeVar("N", bound="Node")


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _INTERNED.get(key)
        if node is None:
            node = super().__call__(*fields)
            children = node.children
            node.__dict__.update(
                axes=node.free_axes(),
                depth=1 + max([child.depth for child in children], default=0),
                serial=next(_SERIALS),
            )
            node = _INTERNED.setdefault(key, node)
        return node


class Node(metaclass=_Interning):
    axes: frozenset[Any]  # the Axis nodes that the expression varies along
    depth: int
    serial: int

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def free_axes(self) -> frozenset[Any]:
        return frozenset().union(*[child.axes for child in self.children])

    def rebuild(self, *children: Any) -> Any:
        """The same operation on other children, simplified."""
        return self


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Every distinct node under the roots, parents first. `enter` says whose children to visit."""
    stack = list(roots)[::-1]
    seen = set()
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if enter is None or enter(node):
                stack.extend(node.children[::-1])


def find(kind: type[N], roots: Iterable[Node]) -> list[N]:
    return [node for node in walk(roots) if isinstance(node, kind)]


class Rewriter:
    """Rebuilds expressions from the leaves up, visiting each shared node once."""

    def __init__(self, after: Callable[[Any], Any] = lambda node: node, known: dict[Any, Any] | None = None) -> None:
        self.after = after
        self.done: dict[Node, Any] = dict(known or {})

    def __call__(self, node: Any) -> Any:
        result = self.done.get(node)
        if result is None:
            result = self.done[node] = self.visit(node)
        return result

    def visit(self, node: Node) -> Any:
        before = node.children
        children = tuple(map(self, before))
        return self.after(node if children == before else node.rebuild(*children))
