"""Turns graphs into a scene.

Everything runs from top to bottom in the order in which it runs on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from fxpasses.diagnostics.records import StepInfo, Timing, ValueInfo
from fxpasses.viz import labels
from fxpasses.viz.fold import Folding, Repeat
from fxpasses.viz.graphs import DrawnGraph
from fxpasses.viz.groups import group_partitions
from fxpasses.viz.labels import Crossing
from fxpasses.viz.scene import Arrow, Box, Cluster, Label, Port, Scene, Span, boxes, panel_id
from fxpasses.viz.text import without_numbers
from fxpasses.viz.timing import Profile, read_profile

_Trip = tuple[int, int, Crossing]  # from the position of one partition to that of another


def build_scene(graphs: Sequence[DrawnGraph], detail: str) -> Scene:
    groups: list[Cluster] = []
    arrows: list[Arrow] = []
    rows: list[list[_GraphDrawer]] = []
    profile = read_profile(graphs)
    for number, graph in enumerate(graphs):
        drawer = _GraphDrawer(graph, number, detail, profile)
        groups.append(drawer.draw(labels.graph_title(graph, number + 1 if len(graphs) > 1 else None, profile)))
        arrows += drawer.arrows
        if rows and len(rows[-1]) == 1 and _side_by_side(rows[-1][0].graph, graph):
            rows[-1].append(drawer)
        else:
            rows.append([drawer])
    for upper, lower in pairwise(rows):
        # Each graph hangs below the one in its column, and a graph that has a row to itself below both.
        pairs = zip(upper, lower * 2)
        arrows += [Arrow(above.outputs, below.inputs, "hidden") for above, below in pairs]
    level = tuple((row[0].inputs.box, row[1].inputs.box) for row in rows if len(row) == 2)
    return Scene(detail, tuple(groups), tuple(arrows), level, profile.limit if profile else None)


def _side_by_side(left: DrawnGraph, right: DrawnGraph) -> bool:
    """A backward graph stands beside its forward graph. Others pair up only without cuts, which make them wide."""
    if right.kind != "inference":
        return right.kind == "backward"
    return not any(p.is_cut for graph in (left, right) for p in graph.plan.partitions)


class _Folded:
    """A sequence of partitions, steps or ops, with its repeats drawn once."""

    def __init__(self, name: str, folding: Folding) -> None:
        self.name, self.folding = name, folding
        self._chained: set[int] = set()  # the identities of the repeats whose runs feed each other

    def link(self, tail: int, head: int) -> tuple[int, ...] | None:
        """Notes that `head` reads from `tail`. Returns the runs that both are in, or None if it joins two runs."""
        shared = self.folding.shared_runs(tail, head)
        for repeat, tail_run, head_run in shared:
            if tail_run != head_run:
                self._chained.add(id(repeat))
                return None
        return tuple(run for _, run, _ in shared)

    def drawn(self, position: int) -> int:
        return self.folding.places[position].drawn

    def draw(self, draw_one: Callable[[int, int], Box | Cluster]) -> tuple[Box | Cluster, ...]:
        """Call after every `link`. `draw_one` takes a position, and how many items in a row it stands for."""

        def draw_item(item: int | Repeat) -> Box | Cluster:
            if isinstance(item, int):
                return draw_one(item, 1)
            if item.period == 1 and isinstance(single := draw_one(item.start, item.count), Box):
                return single
            title = labels.repeat_title(item.count, id(item) in self._chained)
            return Cluster(f"{self.name}r{item.start}x{item.period}", "repeat", title, tuple(map(draw_item, item.body)))

        return tuple(map(draw_item, self.folding.tree))


class _GraphDrawer:
    def __init__(self, graph: DrawnGraph, number: int, detail: str, profile: Profile | None) -> None:
        self.graph, self.number, self.detail, self.profile = graph, number, detail, profile
        self.partitions = graph.plan.partitions
        folding, self.groups = group_partitions(graph)
        self.folded = _Folded(f"g{number}", folding)
        self.inputs, self.outputs = Port(f"g{number}in"), Port(f"g{number}out")
        self.arrows: list[Arrow] = []
        # By the position of a drawn partition. The graph's inputs stand before the first, its outputs after the last.
        self._tops = {len(self.partitions): self.outputs}
        self._bottoms = {-1: self.inputs}
        self._notes: dict[int, Label] = {}  # what it says in place of long arrows
        self._op_ports: dict[tuple[int, int], Port] = {}  # by the positions of a partition and of an op in it

    def draw(self, title: Label) -> Cluster:
        crossings = self._note_distant_ends(self._fold_crossings())
        middle = self.folded.draw(self._partition)
        self._connect(crossings)
        first = Box(self.inputs.box, "end", ((Span("inputs"),),))
        last = Box(self.outputs.box, "end", ((Span("outputs"),),))
        return Cluster(f"g{self.number}", "graph", title, (first, *middle, last))

    def _partition(self, position: int, count: int) -> Box | Cluster:
        group, name = self.groups[position], panel_id(self.number, position)
        partition, share, warned = group.first, self._share(group.timing), bool(group.warnings)
        notes = self._notes.get(position, ()) + labels.time(group.timing, self.profile) + labels.warned(group.warnings)
        if not partition.capturable:
            self._tops[position] = self._bottoms[position] = Port(name)
            kind = "cut" if partition.is_cut else "views"
            return Box(name, kind, labels.cut(partition, count) + notes, name, share, warned)
        if self.detail == "ops" and partition.nodes:
            children = self._ops(position)
        elif self.detail == "kernels" and group.code and group.code.steps:
            children = self._steps(position, group.code.steps)
        else:
            children = (Box(f"{name}body", "body", labels.partition_body(partition, group.code), name),)
        inside = list(boxes(children))
        self._tops[position], self._bottoms[position] = Port(inside[0].id, name), Port(inside[-1].id, name)
        if any(box.share is not None for box in inside):
            share = None  # only the smallest things that have a time are shaded
        return Cluster(name, "partition", labels.partition_title(group) + notes, children, name, share, warned)

    def _share(self, timing: Timing | None) -> float | None:
        return self.profile.share(timing) if self.profile and timing else None

    def _steps(self, position: int, steps: Sequence[StepInfo]) -> tuple[Box | Cluster, ...]:
        groups = self.groups[position].steps
        folded = _Folded(panel_id(self.number, position), self.groups[position].folding)
        links = _links(folded, ((earlier, i) for i, step in enumerate(steps) for earlier in step.after))
        neighbours = list(pairwise(groups))

        def port(step: int) -> Port:
            return Port(panel_id(self.number, position, step))

        needed = _without_shortcuts(links)
        self.arrows += [Arrow(port(a), port(b), "flow") for a, b in sorted(needed - set(neighbours))]
        for a, b in neighbours:
            self.arrows.append(Arrow(port(a), port(b), "flow" if (a, b) in needed else "hidden", straight=True))

        def draw_step(i: int, count: int) -> Box:
            kind = "kernel" if steps[i].kernel else "library"
            label = labels.step(groups[i], count) + labels.time(groups[i].timing, self.profile)
            return Box(port(i).box, kind, label, port(i).box, self._share(groups[i].timing))

        return folded.draw(draw_step)

    def _ops(self, position: int) -> tuple[Box | Cluster, ...]:
        nodes, name = self.partitions[position].nodes, panel_id(self.number, position)
        folded = _Folded(name, Folding([(n.op, n.source, without_numbers(n.module)) for n in nodes]))
        ports = [Port(f"{name}n{place.drawn}") for place in folded.folding.places]
        self._op_ports.update({(position, i): port for i, port in enumerate(ports)})
        index = {node.name: i for i, node in enumerate(nodes)}
        reads = ((index[value], i) for i, node in enumerate(nodes) for value in node.inputs if value in index)
        self.arrows += [Arrow(ports[a], ports[b], "flow") for a, b in sorted(_links(folded, reads))]
        return folded.draw(lambda i, count: Box(ports[i].box, "op", labels.op(nodes[i], count), name))

    def _crossings(self) -> Iterator[_Trip]:
        """Every value that enters a partition or leaves the graph, with the positions that it goes between."""
        positions = {p.name: i for i, p in enumerate(self.partitions)}
        writers: dict[str, int] = {}  # a value that was written in place comes from its writer, not from its maker

        def copies(position: int, value: ValueInfo) -> bool:
            if not 0 <= position < len(self.partitions):
                return False
            code = self.graph.code.get(self.partitions[position].name)
            return code is not None and value.name in code.copied

        for head, values in enumerate([*(p.inputs for p in self.partitions), self.graph.plan.outputs]):
            for value in values:
                if value.is_weight:
                    continue
                tail = writers.get(value.name, positions.get(value.producer or "", -1))
                if tail < 0 and head == len(self.partitions):
                    continue  # an input that is only passed on crosses no partition
                mutated = value.mutated and head < len(self.partitions)
                yield tail, head, Crossing(value, mutated, copies(tail, value) or copies(head, value))
                if mutated:
                    writers[value.name] = head

    def _fold_crossings(self) -> list[_Trip]:
        """The crossings that are drawn. Inside a repeat, one run speaks for all."""
        kept = []
        speaker: dict[tuple[int, int], tuple[int, ...]] = {}
        for tail, head, crossing in self._crossings():
            runs = self.folded.link(tail, head) if tail >= 0 and head < len(self.partitions) else ()
            if runs is not None and speaker.setdefault((self._drawn(tail), self._drawn(head)), runs) == runs:
                kept.append((tail, head, crossing))
        return kept

    def _note_distant_ends(self, trips: list[_Trip]) -> list[_Trip]:
        """Where several partitions reach past others to the graph's inputs or outputs, each says so in a line.

        In training every partition saves or loads activations, and those arrows would bury all the rest.
        """
        end = len(self.partitions)
        last = max(self.groups, default=0)
        takes = [(head, crossing) for tail, head, crossing in trips if tail < 0 and self._drawn(head) != 0]
        gives = [(tail, crossing) for tail, head, crossing in trips if head == end and self._drawn(tail) != last]
        noted: set[int] = set()
        for words, distant in (("from inputs:", takes), ("to outputs:", gives)):
            by_position: dict[int, list[Crossing]] = {}
            for position, crossing in distant:
                by_position.setdefault(position, []).append(crossing)
            if len({self._drawn(position) for position in by_position}) > 1:
                noted.update(id(crossing) for _, crossing in distant)
                for position, crossings in by_position.items():
                    self._notes[position] = self._notes.get(position, ()) + labels.note(words, crossings)
        return [trip for trip in trips if id(trip[2]) not in noted]

    def _drawn(self, position: int) -> int:
        return self.folded.drawn(position) if 0 <= position < len(self.partitions) else position

    def _connect(self, crossings: Iterable[_Trip]) -> None:
        bundles: dict[tuple[Port, Port], dict[str, Crossing]] = {}  # one arrow holds all that goes the same way
        for tail, head, crossing in crossings:
            name = crossing.value.name
            start = self._ops_touching(tail, name, reading=False) or [self._bottoms[self._drawn(tail)]]
            for end in self._ops_touching(head, name, reading=True) or [self._tops[self._drawn(head)]]:
                bundles.setdefault((start[0], end), {}).setdefault(name, crossing)
        spine = dict.fromkeys(
            (self._bottoms[a], self._tops[b]) for a, b in pairwise(sorted({*self._bottoms, *self._tops}))
        )
        for ends, bundle in bundles.items():
            kind = "mutation" if any(crossing.mutated for crossing in bundle.values()) else "crossing"
            self.arrows.append(Arrow(*ends, kind, labels.crossings(bundle.values()), straight=ends in spine))
        filler = "hidden" if self.detail == "ops" else "order"
        self.arrows += [Arrow(*ends, filler, straight=True) for ends in spine if ends not in bundles]

    def _ops_touching(self, position: int, value: str, *, reading: bool) -> list[Port]:
        """The drawn ops of a partition that read a value, or that make it. Empty unless its ops are drawn."""
        drawn = self._drawn(position)
        if (drawn, 0) not in self._op_ports:
            return []
        nodes = enumerate(self.partitions[position].nodes)
        found = [(drawn, i) for i, node in nodes if (value in node.inputs if reading else value == node.name)]
        return [self._op_ports[key] for key in found if key in self._op_ports]


def _links(folded: _Folded, reads: Iterable[tuple[int, int]]) -> set[tuple[int, int]]:
    return {(folded.drawn(a), folded.drawn(b)) for a, b in reads if folded.link(a, b) is not None}


def _without_shortcuts(links: set[tuple[int, int]]) -> set[tuple[int, int]]:
    """Drops each link that a longer path implies: a step that waits for another waits for all before that one."""
    ancestors: dict[int, int] = {}  # as bit sets
    kept = set()
    for tail, head in sorted(links, key=lambda link: (link[1], -link[0])):
        if not ancestors.get(head, 0) >> tail & 1:
            kept.add((tail, head))
            ancestors[head] = ancestors.get(head, 0) | ancestors.get(tail, 0) | 1 << tail
    return kept
