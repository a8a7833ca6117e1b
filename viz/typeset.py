"""Sets a label as one of Graphviz's HTML-like tables. Users' text enters DOT only here, through `_escape`.

Graphviz measures text in a font of its own machine, and an SVG is shown in one of the viewer's. So each span gets a
cell that would hold it in DejaVu Sans or Verdana, and starts at that cell's left edge. A narrower font leaves a gap.
"""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from dataclasses import dataclass

from fxpasses.diagnostics.wording import visible
from fxpasses.viz.palette import BLUE, GREY, INK, PURPLE, RED
from fxpasses.viz.scene import Label, Line, Span

FACE = "Arial,Helvetica,sans-serif"
_CODE_FACE = "Courier New,Courier,monospace"

# Widths in ems: the greater of the two fonts', rounded up. Any other character may be as wide as an ideograph.
_EMS = {
    character: ems
    for characters, ems in (
        ("il'", 0.28),
        (" .,j·f", 0.36),
        ('tr!I"', 0.43),
        ("()[]/\\|:;-J", 0.46),
        ("csz?L", 0.56),
        ("aekovxyFP", 0.62),
        ("0123456789bdghnpquµ_*${}`ETY", 0.64),
        ("ABCKRSVXZ", 0.70),
        ("DGHNOQU&", 0.79),
        ("wM#+<=>^~×→", 0.87),
    )
    for character in characters
}
_OTHER_EMS, _CODE_EMS, _LINE_EMS = 1.08, 0.61, 1.3
_BOLD = 1.14  # times as wide
_GAP = 6  # points between spans


@dataclass(frozen=True)
class Style:
    points: int
    color: str = INK
    bold: bool = False
    code: bool = False


STYLES = {
    "plain": Style(11),
    "strong": Style(11, bold=True),
    "small": Style(10),
    "heading": Style(15, bold=True),
    "name": Style(12, bold=True),
    "count": Style(13, bold=True),
    "muted": Style(10, GREY),
    "code": Style(10, code=True),
    "template": Style(10, BLUE, bold=True),
    "module": Style(10, BLUE),
    "time": Style(10, bold=True),
    "warning": Style(10, RED),
    "mutated": Style(10, RED, bold=True),
    "copied": Style(10, PURPLE, bold=True),
}


def size(label: Label) -> tuple[int, int]:
    """Its width and height in points."""
    lines = _printed(label)
    return max(map(_line_width, lines), default=0), sum(map(_line_height, lines))


def markup(label: Label, column: int = 0, indent: int = 0, spacing: int = 0) -> str:
    """The value of a `label` attribute. Given the width of a column, each line's later spans stand at its right."""
    width = max(column, size(label)[0])
    rows = [_space(indent) + _line(line, width, spread=bool(column)) for line in _printed(label)]
    return f"<{_table(rows, spacing)}>" if rows else '""'


def _printed(label: Label) -> list[Line]:
    """Without blank spans, since Graphviz rejects an empty tag."""
    return [spans for line in label if (spans := tuple(span for span in line if span.text.strip()))]


def _line(line: Line, width: int, *, spread: bool) -> str:
    if len(line) == 1 and not line[0].swatch:
        return _cell(line[0], width)
    cells = [_cell(span, _span_width(span)) for span in line]
    cells[0 if spread else -1] += _space(width - _line_width(line))  # or Graphviz would share it out among the cells
    return f"<td>{_table([_space(_GAP).join(cells)])}</td>"


def _space(width: int) -> str:
    return f'<td width="{width}"></td>' if width else ""


def _cell(span: Span, width: int) -> str:
    style = STYLES[span.style]
    face = f' face="{_CODE_FACE}"' if style.code else ""
    text = f"<b>{_escape(span.text)}</b>" if style.bold else _escape(span.text)
    frame = ' border="1" cellpadding="3" bgcolor="{}" color="{}"'.format(*span.swatch) if span.swatch else ""
    return (
        f'<td align="left" width="{width}" height="{_span_height(span)}"{frame}>'
        f'<font point-size="{style.points}" color="{style.color}"{face}>{text}</font></td>'
    )


def _table(rows: Iterable[str], spacing: int = 0) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="{spacing}" cellpadding="0">{body}</table>'


def _escape(text: str) -> str:
    # Even in an HTML-like label, Graphviz would put the node's name in place of \N, and fails on a lone bracket.
    return html.escape(visible(text)).replace("\\", "\\\\").replace("]", "&#93;")


def _span_width(span: Span) -> int:
    style = STYLES[span.style]
    ems = sum(_CODE_EMS if style.code and c.isascii() else _EMS.get(c, _OTHER_EMS) for c in visible(span.text))
    return math.ceil(ems * style.points * (_BOLD if style.bold else 1)) + _padding(span)


def _span_height(span: Span) -> int:
    return math.ceil(STYLES[span.style].points * _LINE_EMS) + _padding(span)


def _padding(span: Span) -> int:
    return 8 if span.swatch else 0


def _line_width(line: Line) -> int:
    return sum(map(_span_width, line)) + _GAP * (len(line) - 1)


def _line_height(line: Line) -> int:
    return max(map(_span_height, line))
