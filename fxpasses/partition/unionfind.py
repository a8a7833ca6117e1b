"""Disjoint sets."""

from __future__ import annotations

from collections.abc import Hashable


class UnionFind:
    """Each key is in a set of its own until it is joined to another."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def find(self, key: Hashable) -> Hashable:
        """The key that stands for this key's set."""
        root = key
        while root in self._parent:
            root = self._parent[root]
        while key in self._parent:
            self._parent[key], key = root, self._parent[key]
        return root

    def join(self, key: Hashable, other: Hashable) -> None:
        key, other = self.find(key), self.find(other)
        if key != other:
            self._parent[key] = other
