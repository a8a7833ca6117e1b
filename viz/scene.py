"""What a diagram holds: boxes, the groups around them and the arrows between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

DETAILS = ("partitions", "kernels", "ops")  # from coarse to fine


@dataclass(frozen=True)
class Span:
    """Plain text, and the name of the style that it is set in."""

    text: str
    style: str = "plain"
    swatch: tuple[str, str] | None = None  # the fill and the border of a frame around it, in a legend


Line = tuple[Span, ...]
Label = tuple[Line, ...]


@dataclass(frozen=True)
class Box:
    id: str
    kind: str  # "end", "cut", "views", "body", "kernel", "library" or "op"
    label: Label
    panel: str | None = None  # the part of the HTML page that a click on it opens
    share: float | None = None  # of a call's time, if it is shaded by that
    warned: bool = False


@dataclass(frozen=True)
class Cluster:
    id: str
    kind: str  # "graph", "partition" or "repeat"
    label: Label
    children: tuple[Box | Cluster, ...]
    panel: str | None = None
    share: float | None = None
    warned: bool = False


@dataclass(frozen=True)
class Port:
    """An end of an arrow: a box, or the border of a group around that box."""

    box: str
    border: str | None = None


@dataclass(frozen=True)
class Arrow:
    tail: Port
    head: Port
    kind: str  # "crossing" or "mutation" between partitions, "flow" within one; "order" and "hidden" carry nothing
    label: Label = ()
    straight: bool = False  # joins neighbours in run order, and so forms the diagram's spine


@dataclass(frozen=True)
class Scene:
    detail: str
    graphs: tuple[Cluster, ...]
    arrows: tuple[Arrow, ...]
    level: tuple[tuple[str, str], ...]  # pairs of boxes that stand at one height
    shaded_by: str | None = None  # whose time: "GPU" or "host"


def boxes(items: Iterable[Box | Cluster]) -> Iterator[Box]:
    """Every box, from top to bottom."""
    for item in items:
        if isinstance(item, Box):
            yield item
        else:
            yield from boxes(item.children)


def panel_id(graph: int, partition: int, step: int | None = None) -> str:
    return f"g{graph}p{partition}" + ("" if step is None else f"s{step}")
