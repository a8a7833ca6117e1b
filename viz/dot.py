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
    SHADES,
    WHITE,
    shade,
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
_STACKED = ("body", "kernel", "library")


def statements(scene: Scene) -> list[str]:
    """The lines between a digraph's braces."""
    font = f'fontname="{typeset.FACE}"'
    lines = [
        f"graph [{font} compound=true newrank=true ranksep=0.2 nodesep=0.2 pad=0.15]",
        f"graph [labelloc=b label={typeset.markup(_legend(scene), spacing=3)}]",
        f'node [{font} shape=box style=filled width=0 height=0 margin="0.11,0.04"]',
        f"edge [{font} arrowsize=0.7]",
    ]
    for graph in scene.graphs:
        lines += _item(scene, graph, _column_width(graph))
    lines += [f"{{rank=same {left} {right}}}" for left, right in scene.level]
    lines += map(_arrow, scene.arrows)
    return [f"\t{line}\n" for line in lines]


def source(scene: Scene, dpi: int | None = None) -> str:
    resolution = f"\tdpi={dpi}\n" if dpi else ""
    return "digraph fxpasses {\n" + resolution + "".join(statements(scene)) + "}\n"


def _item(scene: Scene, item: Box | Cluster, column: int) -> Iterator[str]:
    fill, border = _colours(scene, item.kind)
    look = _LOOKS[item.kind][2]
    if item.share is not None:
        fill = shade(item.share)
    if item.warned:
        border, look = LINE_RED, f"{look} penwidth=3"
    link = f"opens_{item.panel}" if item.panel else "fixed"
    label = typeset.markup(item.label, column if item.kind in _STACKED else 0)
    attributes = f'{look} fillcolor="{fill}" color="{border}" class="{link}" label={label}'
    if isinstance(item, Box):
        if item.kind == "cut":  # given more height than it needs, Graphviz makes an octagon narrower
            attributes += f" height={1.75 * typeset.size(item.label)[1] / 72:.2f}"
        yield f"{item.id} [{attributes}]"
        return
    yield f"subgraph cluster_{item.id} {{"
    yield f"\tgraph [labelloc=t labeljust=l {attributes}]"
    for child in item.children:
        yield from (f"\t{line}" for line in _item(scene, child, column))
    yield "}"


def _column_width(item: Box | Cluster) -> int:
    """One width for the boxes in a graph's partitions, which also spans their titles and so keeps them in line."""
    own = typeset.size(item.label)[0] if item.kind in (*_STACKED, "partition") else 0
    return max([own, *map(_column_width, item.children if isinstance(item, Cluster) else ())])


def _colours(scene: Scene, kind: str) -> tuple[str, str]:
    """The fill and the border. Beside shades, a cut's own fill would be taken for one."""
    fill, border, _ = _LOOKS[kind]
    return WHITE if scene.shaded_by and kind in ("cut", "library") else fill, border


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
    swatches = [Span(name, "small", _colours(scene, kind)) for kind, name in _NAMED.items() if kind in kinds]
    lines: list[Line] = [(Span("Legend", "strong"), *swatches)]
    if scene.shaded_by:
        names = [f"{least:.0%}+" if least else f"under {sorted(SHADES)[1]:.0%}" for least in SHADES]
        shades = [Span(name, "small", (fill, LINE_GREY)) for name, fill in zip(names, SHADES.values())]
        lines.append((Span(f"Share of {scene.shaded_by} time", "strong"), *shades))
    repeats = "repeats, drawn once" + (", with their times summed" if scene.shaded_by else "")
    marks = _term("×N", "strong", repeats)
    if any(arrow.kind == "order" for arrow in scene.arrows):
        marks += _term("dotted", "strong", "runs next")
    mutated = _term("mutated", "mutated", "in place, by the arrow's target")
    return (*lines, mutated + _term("copied", "copied", "on every replay"), marks)


def _term(word: str, style: str, meaning: str) -> Line:
    return Span(word, style), Span(meaning, "muted")
