"""The offline HTML page and the notebook display. Users' text enters either only through `_text` or `_code`."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import resources
from itertools import repeat
from string import Template
from typing import Any

from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.viz import layout
from fxpasses.viz.compose import build_scene
from fxpasses.viz.graphs import DiagramError, DrawnGraph
from fxpasses.viz.groups import PartitionGroup, StepGroup, group_partitions
from fxpasses.viz.palette import INK, shade
from fxpasses.viz.scene import Scene, panel_id
from fxpasses.viz.sections import Finding, Findings, Table, sections
from fxpasses.viz.summary import headline, summarize
from fxpasses.viz.text import format_timing, short_op, signature, size_range, tally, times, value_type


def page(graphs: Sequence[DrawnGraph], scene: Scene) -> str:
    """Opens at `scene`, and also holds each other level of detail that is quick to lay out."""
    pictures = {}
    for detail in layout.available_details(graphs):
        if detail == scene.detail:
            pictures[detail] = _svg(graphs, scene)
        elif layout.effort(other := build_scene(graphs, detail)) <= layout.QUICK_EFFORT:
            with suppress(DiagramError):  # an extra must not cost the page that was asked for
                pictures[detail] = _svg(graphs, other)
    summary = summarize(graphs)
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        headline=_text(headline(summary)),
        detail=scene.detail,
        buttons="".join(f'<button data-detail="{detail}">{detail}</button>' for detail in pictures),
        pictures="\n".join(f'<div data-detail="{detail}" hidden>{svg}</div>' for detail, svg in pictures.items()),
        summary=_summary(summary),
        panels="\n".join(panel for number, graph in enumerate(graphs) for panel in _panels(graph, number)),
    )


def fragment(graphs: Sequence[DrawnGraph]) -> str:
    """With no script and no style sheet, since a notebook would strip the one and leak the other."""
    try:
        picture = _svg(graphs, layout.choose_scene(graphs, None))
        picture = picture.replace("<svg ", '<svg style="max-width:100%;height:auto" ', 1)
    except DiagramError as error:
        picture = f"<p><i>{_text(str(error))}</i></p>"
    summary = summarize(graphs)
    title = f"<p><b>{_text(headline(summary))}</b></p>"
    return f"<div>{title}{picture}<details><summary>Summary</summary>{_summary(summary)}</details></div>"


def _asset(name: str) -> str:
    return resources.files("fxpasses.viz").joinpath(name).read_text(encoding="utf-8")


def _svg(graphs: Sequence[DrawnGraph], scene: Scene) -> str:
    """Without the XML prologue, and without Graphviz's tooltips and ids, which mean nothing and would collide."""
    svg = layout.draw(graphs, scene, "svg").decode()
    return re.sub(r'<title>[^<]*</title>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg ") :])


def _text(text: str | int) -> str:
    return html.escape(visible(str(text)))


def _code(source: str) -> str:
    return "<pre>" + "\n".join(map(_text, source.expandtabs(4).split("\n"))) + "</pre>"


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[str | int], style: str = "") -> str:
        aligned = (' class="number"' if right else "" for right in table.numeric)
        return f"<tr{style}>" + "".join(f"<{tag}{a}>{_text(cell)}</{tag}>" for cell, a in zip(cells, aligned)) + "</tr>"

    if not table.rows:
        return ""
    shades = [f' style="background:{shade(share)};color:{INK}"' for share in table.shares] or repeat("")
    rows = row("th", table.header) + "".join(row("td", cells, style) for cells, style in zip(table.rows, shades))
    caption = f"<p><b>{_text(table.caption)}</b></p>" if table.caption else ""
    timed = ' class="times"' if table.shares else ""
    return f"<h3>{_text(table.title)}</h3>{caption}<table{timed}>{rows}</table>"


def _finding(kind: str, finding: Finding) -> str:
    where = f"<br><code>{_text(finding.source)}</code>" if finding.source else ""
    remedy = f"<br><i>{_text(finding.hint)}</i>" if finding.hint else ""
    return f'<p class="finding {kind.replace(" ", "-")}">{_text(finding.text)}{where}{remedy}</p>'


def _findings(findings: Findings) -> str:
    title = f"<h3>{findings.kind.capitalize()}: {_text(findings.subject)}</h3>"
    return title + "".join(_finding(findings.kind, finding) for finding in findings.rows)


def _summary(summary: dict[str, Any]) -> str:
    parts = [_table(each) if isinstance(each, Table) else _findings(each) for each in sections(summary)]
    return "".join(parts + [f"<p>{_text(note)}</p>" for note in summary["notes"]])


def _panels(graph: DrawnGraph, number: int) -> Iterator[str]:
    """What a click opens: a hidden section for each partition that is drawn."""
    for position, group in group_partitions(graph)[1].items():
        parts = [*_about(group), *_launches(group, number, position), *_contents(group)]
        yield f'<section id="{panel_id(number, position)}" hidden>{"".join(parts)}</section>'


def _about(group: PartitionGroup) -> Iterator[str]:
    name, *others = (partition.name for partition in group.members)
    yield f"<h2>{_text(name)}</h2>"
    if others:
        yield (
            f"<details><summary>Also stands for {plural(len(others), 'equal partition')}</summary>"
            f"{_text(', '.join(others))}</details>"
        )
    if group.timing:
        yield f"<p><b>{format_timing(group.timing)}</b>{f', for all {len(group.members)}' if others else ''}</p>"
    yield from (f"<p>{_text(size_range(size))}</p>" for size in (group.code.sizes if group.code else ()))
    yield from (_finding("warning", Finding(f"Warning: {w.message}", w.source)) for w in group.warnings)
    yield from (_finding("cut", Finding(r.detail, r.source, r.hint)) for r in dict.fromkeys(group.first.reasons))


def _launches(group: PartitionGroup, graph: int, partition: int) -> Iterator[str]:
    """Each kernel and library op once, marked with every box that is drawn for it."""
    if group.code is None:
        return
    yield f"<details><summary>Launch plan</summary>{_code(group.code.listing)}</details>"
    by_name: dict[str, dict[str, StepGroup]] = {}
    for index, step in group.steps.items():
        by_name.setdefault(step.first.name, {})[panel_id(graph, partition, index)] = step
    for name, steps in by_name.items():
        kernel = next(iter(steps.values())).first.kernel
        title = times(name, sum(step.count for step in steps.values()))
        title += f" ({kernel.template})" if kernel and kernel.template else ""
        source = f"<p>{_text(tally(map(short_op, kernel.ops)))}</p>{_code(kernel.source)}" if kernel else ""
        uses = "".join(_use(box, step) for box, step in steps.items())
        yield f"<details open><summary>{_text(title)}</summary>{uses}{source}</details>"


def _use(box: str, step: StepGroup) -> str:
    time = f"{format_timing(step.timing)}, for {plural(step.count, 'call')}" if step.timing else ""
    lines = filter(None, (signature(step.first), ", ".join(step.modules), time))
    return f'<div class="use" data-step="{box}">{"<br>".join(map(_text, lines))}</div>'


def _contents(group: PartitionGroup) -> Iterator[str]:
    partition, copied = group.first, group.code.copied if group.code else {}
    for title, values in (("Inputs", partition.inputs), ("Outputs", partition.outputs)):
        rows = []
        for value in values:
            flags = {"weight": value.is_weight, "mutated": value.mutated, "copied": value.name in copied}
            marks = ", ".join(filter(flags.get, flags))
            rows.append((value.name, value_type(value), format_bytes(value.nbytes), marks))
        yield _table(Table(title, ("name", "type", "size", ""), rows))
    ops = [(node.name, node.op, node.module or "", node.source or "") for node in partition.nodes]
    yield _table(Table("Ops", ("name", "op", "module", "source"), ops))
