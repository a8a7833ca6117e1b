"""Writes a scene in the DOT language. All colours, shapes and fonts are here.

Users' text appears only inside HTML-like labels, through `_escape`. Names and other attributes are ours.
"""

from __future__ import annotations

import html
from collections.abc import Iterator

from fxpasses.diagnostics.wording import visible
from fxpasses.viz.scene import Arrow, Box, Cluster, Label, Scene, Span, boxes

_INK, _GREY, _BLUE, _ORANGE, _RED, _PURPLE = "#1f2933", "#5f6b7a", "#3b73b9", "#c2570c", "#b4232c", "#7440b8"
_PALE_BLUE, _PALE_ORANGE, _PALE_GREY = "#e9f1fb", "#ffe9d2", "#eef0f3"

_SPANS = {
    "plain": "{}",
    "strong": "<b>{}</b>",
    "small": '<font point-size="10">{}</font>',
    "heading": '<font point-size="15"><b>{}</b></font>',
    "name": '<font point-size="12"><b>{}</b></font>',
    "count": '<font point-size="14"><b>{}</b></font>',
    "muted": f'<font point-size="10" color="{_GREY}">{{}}</font>',
    "code": '<font point-size="10" face="Courier New,Courier,monospace">{}</font>',
    "template": f'<font color="{_BLUE}"><b>{{}}</b></font>',
    "mutated": f'<font point-size="10" color="{_RED}"><b>{{}}</b></font>',
    "copied": f'<font point-size="10" color="{_PURPLE}"><b>{{}}</b></font>',
}
_BOXES = {
    "end": f'shape=ellipse fillcolor=white color="{_GREY}" margin="0.06,0.01"',
    "cut": f'shape=octagon fillcolor="{_PALE_ORANGE}" color="{_ORANGE}" penwidth=2 margin="0,0"',
    "views": f'style="filled,dashed" fillcolor=white color="{_GREY}"',
    "body": f'style="filled,rounded" fillcolor=white color="{_PALE_BLUE}" width=4',
    "kernel": f'style="filled,rounded" fillcolor=white color="{_BLUE}" width=4',
    "library": f'fillcolor="{_PALE_GREY}" color="{_GREY}" width=2',
    "op": f'style="filled,rounded" fillcolor=white color="{_BLUE}"',
}
_GROUPS = {
    "graph": "style=solid color=white margin=8",
    "partition": f'style="filled,rounded" fillcolor="{_PALE_BLUE}" color="{_BLUE}" penwidth=1.5 margin=8',
    "repeat": f'style="dashed,rounded" color="{_INK}" penwidth=1.2 margin=10',
}
_ARROWS = {
    "crossing": f'color="{_INK}" penwidth=1.3',
    "mutation": f'color="{_RED}" penwidth=2.2',
    "flow": f'color="{_GREY}" arrowsize=0.5',
    "order": f'color="{_GREY}" style=dotted arrowhead=empty',
    "hidden": "style=invis",
}


def statements(scene: Scene) -> list[str]:
    """The lines between a digraph's braces."""
    font = f'fontname="Arial,Helvetica,sans-serif" fontsize=11 fontcolor="{_INK}"'
    lines = [
        f"graph [{font} compound=true newrank=true ranksep=0.2 nodesep=0.2 pad=0.15 bgcolor=white]",
        f"graph [labelloc=b label={_legend(scene)}]",
        f'node [{font} shape=box style=filled width=0 height=0 margin="0.1,0.03"]',
        f"edge [{font} arrowsize=0.7]",
    ]
    for graph in scene.graphs:
        lines += _item(graph)
    lines += [f"{{rank=same {left} {right}}}" for left, right in scene.level]
    lines += map(_arrow, scene.arrows)
    return [f"\t{line}\n" for line in lines]


def source(scene: Scene, dpi: int | None = None) -> str:
    resolution = f"\tdpi={dpi}\n" if dpi else ""
    return "digraph fxpasses {\n" + resolution + "".join(statements(scene)) + "}\n"


def _item(item: Box | Cluster) -> Iterator[str]:
    link = f' class="opens_{item.panel}"' if item.panel else ' class="fixed"'
    if isinstance(item, Box):
        yield f"{item.id} [{_BOXES[item.kind]}{link} label={_label(item.label, 'center')}]"
        return
    yield f"subgraph cluster_{item.id} {{"
    yield f"\tgraph [{_GROUPS[item.kind]}{link} labelloc=t labeljust=l label={_label(item.label, 'left')}]"
    for child in item.children:
        yield from (f"\t{line}" for line in _item(child))
    yield "}"


def _arrow(arrow: Arrow) -> str:
    attributes = [_ARROWS[arrow.kind]]
    if arrow.straight:
        attributes.append("weight=50")
    if arrow.tail.border:
        attributes.append(f"ltail=cluster_{arrow.tail.border}")
    if arrow.head.border:
        attributes.append(f"lhead=cluster_{arrow.head.border}")
    if arrow.label:
        attributes.append(f"label={_label(arrow.label, 'left', indent=4)}")
    return f"{arrow.tail.box} -> {arrow.head.box} [{' '.join(attributes)}]"


def _label(label: Label, align: str, indent: int = 0) -> str:
    margin = f'<td width="{indent}"></td>' if indent else ""
    rows = [f'{margin}<td align="{align}">{text}</td>' for line in label if (text := _line(*line))]
    return f"<{_table(rows)}>" if rows else '""'


def _table(rows: list[str], spacing: int = 0) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="{spacing}" cellpadding="0">{body}</table>'


def _line(*spans: Span) -> str:
    # Graphviz rejects an empty tag, and SVG would drop ordinary spaces at a span's end.
    return "&#160;&#160;".join(_SPANS[span.style].format(_escape(span.text)) for span in spans if span.text.strip())


def _escape(text: str) -> str:
    # Even in an HTML-like label, Graphviz would put the node's name in place of \N, and fails on a lone bracket.
    return html.escape(visible(text)).replace("\\", "\\\\").replace("]", "&#93;")


def _legend(scene: Scene) -> str:
    """The graph's own label, which unlike a cluster always lands under the picture."""

    def swatch(fill: str, border: str, text: str) -> str:
        return f'<td border="1" cellpadding="3" bgcolor="{fill}" color="{border}">{_line(Span(text, "small"))}</td>'

    kinds = {box.kind for box in boxes(scene.graphs)}
    shapes = f"<td>{_line(Span('Legend', 'strong'))}</td>"
    shapes += swatch(_PALE_BLUE, _BLUE, "captured partition")
    shapes += swatch(_PALE_ORANGE, _ORANGE, "cut (octagon), run eagerly")
    shapes += swatch("white", _BLUE, "generated kernel") if "kernel" in kinds else ""
    shapes += swatch(_PALE_GREY, _GREY, "library call") if "library" in kinds else ""
    terms = [
        ("mutated", "mutated", "in place, by the arrow's target"),
        ("copied", "copied", "on every replay"),
        ("×N", "strong", "repeats, drawn once"),
    ]
    if any(arrow.kind == "order" for arrow in scene.arrows):
        terms.append(("dotted", "strong", "runs next"))
    words = "".join(f"<td>{_line(Span(word, style), Span(meaning, 'muted'))}</td>" for word, style, meaning in terms)
    return f"<{_table([f'<td>{_table([row], spacing=5)}</td>' for row in (shapes, words)])}>"
