"""Writes a scene in the DOT language. Users' text is only in labels: names and other attributes are ours."""

from __future__ import annotations

from collections.abc import Iterator

from fxpasses.viz import typeset
from fxpasses.viz.palette import (
    INK,
    LINE_BLUE,
    LINE_GREY,
    LINE_ORANGE,
    LINE_RED,
    PALE_BLUE,
    PALE_GREY,
    PALE_ORANGE,
    WHITE,
)
from fxpasses.viz.scene import Arrow, Box, Cluster, Label, Line, Scene, Span, boxes

# The fill, the border and the other attributes of each kind of box and of group.
_LOOKS = {
    "end": (WHITE, LINE_GREY, 'shape=ellipse margin="0.06,0.01"'),
    "cut": (PALE_ORANGE, LINE_ORANGE, "shape=octagon penwidth=2.5 margin=0"),
    "views": (WHITE, LINE_GREY, 'style="filled,dashed"'),
    "body": (WHITE, PALE_BLUE, 'style="filled,rounded"'),
    "kernel": (WHITE, LINE_BLUE, 'style="filled,rounded"'),
    "library": (PALE_GREY, LINE_GREY, "style=filled"),
    "op": (WHITE, LINE_BLUE, 'style="filled,rounded"'),
    "graph": (WHITE, WHITE, "style=solid margin=8"),
    "partition": (PALE_BLUE, LINE_BLUE, 'style="filled,rounded" penwidth=1.5 margin=8'),
    "repeat": (WHITE, INK, 'style="dashed,rounded" penwidth=1.2 margin=10'),
}
_ARROWS = {
    "crossing": f'color="{INK}" penwidth=1.3',
    "mutation": f'color="{LINE_RED}" penwidth=2.2',
    "flow": f'color="{LINE_GREY}" arrowsize=0.5',
    "order": f'color="{LINE_GREY}" style=dotted arrowhead=empty',
    "hidden": "style=invis",
}
_NAMED = {"partition": "captured partition", "cut": "cut (octagon)", "kernel": "kernel", "library": "library call"}
_STACKED = ("body", "kernel", "library")  # these stand in a column, so all get one width


def statements(scene: Scene) -> list[str]:
    """The lines between a digraph's braces."""
    font = f'fontname="{typeset.FACE}"'
    lines = [
        f"graph [{font} compound=true newrank=true ranksep=0.2 nodesep=0.2 pad=0.15 bgcolor=white]",
        f"graph [labelloc=b label={typeset.markup(_legend(scene))}]",
        f'node [{font} shape=box style=filled width=0 height=0 margin="0.11,0.04"]',
        f"edge [{font} arrowsize=0.7]",
    ]
    for graph in scene.graphs:
        column = max((typeset.size(box.label)[0] for box in boxes([graph]) if box.kind in _STACKED), default=0)
        lines += _item(graph, column)
    lines += [f"{{rank=same {left} {right}}}" for left, right in scene.level]
    lines += map(_arrow, scene.arrows)
    return [f"\t{line}\n" for line in lines]


def source(scene: Scene, dpi: int | None = None) -> str:
    resolution = f"\tdpi={dpi}\n" if dpi else ""
    return "digraph fxpasses {\n" + resolution + "".join(statements(scene)) + "}\n"


def _item(item: Box | Cluster, column: int) -> Iterator[str]:
    fill, border, look = _LOOKS[item.kind]
    link = f"opens_{item.panel}" if item.panel else "fixed"
    label = typeset.markup(item.label, column if item.kind in _STACKED else 0)
    attributes = f'{look} fillcolor="{fill}" color="{border}" class="{link}" label={label}'
    if isinstance(item, Box):
        yield f"{item.id} [{_octagon_size(item.label) if item.kind == 'cut' else ''}{attributes}]"
        return
    yield f"subgraph cluster_{item.id} {{"
    yield f"\tgraph [labelloc=t labeljust=l {attributes}]"
    for child in item.children:
        yield from (f"\t{line}" for line in _item(child, column))
    yield "}"


def _octagon_size(label: Label) -> str:
    """Narrower than Graphviz would make it. A label fits if its shares of the width and the height add up to √2."""
    width, height = typeset.size(label)
    return f"fixedsize=shape width={(width + 4) / 0.82 / 72:.2f} height={(height + 2) / 0.58 / 72:.2f} "


def _arrow(arrow: Arrow) -> str:
    attributes = [_ARROWS[arrow.kind]]
    if arrow.straight:
        attributes.append("weight=50")
    if arrow.tail.border:
        attributes.append(f"ltail=cluster_{arrow.tail.border}")
    if arrow.head.border:
        attributes.append(f"lhead=cluster_{arrow.head.border}")
    if arrow.label:
        attributes.append(f"label={typeset.markup(arrow.label, indent=4)}")
    return f"{arrow.tail.box} -> {arrow.head.box} [{' '.join(attributes)}]"


def _legend(scene: Scene) -> Label:
    """The graph's own label, which unlike a cluster always lands under the picture."""
    kinds = {"partition", *(box.kind for box in boxes(scene.graphs))}
    swatches = [Span(name, "small", _LOOKS[kind][:2]) for kind, name in _NAMED.items() if kind in kinds]
    lines: list[Line] = [
        (Span("Legend", "strong"), *swatches),
        (Span("mutated", "mutated"), Span("in place, by the arrow's target", "muted")),
        (Span("copied", "copied"), Span("on every replay", "muted")),
        (Span("×N", "strong"), Span("repeats, drawn once", "muted")),
    ]
    if any(arrow.kind == "order" for arrow in scene.arrows):
        lines.append((Span("dotted", "strong"), Span("runs next", "muted")))
    return (lines[0], lines[1] + lines[2], sum(lines[3:], ()))
