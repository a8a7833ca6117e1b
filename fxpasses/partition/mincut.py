"""Exact minimum cuts by networkx, which is slow, and so is given each distinct small part of a network only once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from fxpasses.partition.unionfind import UnionFind

EARLY, LATE = -1, -2  # the source and the sink; every other vertex is a number from 0 up
FORBIDDEN = 2**200  # more than any sum of real costs
_HUB_EDGES = 32
_MOST_HUBS = 3  # each one doubles the work

Edge = tuple[int, int, int]  # a start, an end, and what it costs if the start is early and the end is late


class Cutter:
    def __init__(self) -> None:
        self._solved: dict[tuple[Edge, ...], tuple[int, set[int]]] = {}  # repeated layers pose the same problem

    def cut(self, edges: Sequence[Edge], hubs: int = _MOST_HUBS) -> tuple[int, set[int]]:
        """The least cost, and the vertices that are early at that cost."""
        connected = UnionFind()
        for start, end, _ in edges:
            if start >= 0 and end >= 0:
                connected.join(start, end)
        total, early = 0, set[int]()
        parts = defaultdict(list)
        for edge in edges:
            start, end, cost = edge
            if start == EARLY and end == LATE:
                total += cost
            elif start != LATE and end != EARLY:
                parts[connected.find(start if start >= 0 else end)].append(edge)
        for part in parts.values():
            cost, vertices = self._cut_connected(part, hubs)
            total += cost
            early |= vertices
        return total, early

    def _cut_connected(self, edges: list[Edge], hubs: int) -> tuple[int, set[int]]:
        number = {EARLY: EARLY, LATE: LATE}
        shape = tuple([(number.setdefault(a, len(number)), number.setdefault(b, len(number)), c) for a, b, c in edges])
        solution = self._solved.get(shape)
        if solution is None:
            solution = self._solved[shape] = self._solve(shape, hubs)
        cost, early = solution
        return cost, {vertex for vertex, local in number.items() if local in early}

    def _solve(self, edges: tuple[Edge, ...], hubs: int) -> tuple[int, set[int]]:
        degrees = Counter(vertex for start, end, _ in edges for vertex in (start, end))
        has_source, has_sink = degrees.pop(EARLY, 0), degrees.pop(LATE, 0)
        if not has_source or not has_sink:
            return 0, set(degrees) if has_source else set()
        hub, degree = degrees.most_common(1)[0]
        if degree < _HUB_EDGES or not hubs:
            return _networkx_cut(edges)
        # A tensor that every layer reads ties them all together. With it on either side, they fall apart again.
        options = []
        for side in (EARLY, LATE):
            cost, early = self.cut(
                [(side if a == hub else a, side if b == hub else b, c) for a, b, c in edges], hubs - 1
            )
            options.append((cost, early | {hub} if side == EARLY else early))
        return min(options, key=lambda option: option[0])


def _networkx_cut(edges: Sequence[Edge]) -> tuple[int, set[int]]:
    import networkx  # takes a while to import, and many graphs never get here

    capacities: Counter[tuple[int, int]] = Counter()
    for start, end, cost in edges:
        capacities[start, end] += cost
    network = networkx.DiGraph()
    network.add_weighted_edges_from(((*pair, cost) for pair, cost in capacities.items()), weight="capacity")
    cost, (early, _) = networkx.minimum_cut(network, EARLY, LATE)
    return cost, set(early) - {EARLY}
