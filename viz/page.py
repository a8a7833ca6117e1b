"""The offline HTML page and the notebook display. Users' text enters either only through `_text` or `_code`."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import resources
from string import Template
from typing import Any

from fxpasses.diagnostics.records import PartitionCode
from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.viz import layout
from fxpasses.viz.compose import build_scene, fold_partitions
from fxpasses.viz.graphs import DiagramError, DrawnGraph
from fxpasses.viz.scene import Scene, panel_id
from fxpasses.viz.summary import Table, headline, summarize, tables
from fxpasses.viz.text import short_op, tally, times, value_type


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
    def row(tag: str, cells: Iterable[str | int]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    if not table.rows:
        return ""
    rows = row("th", table.header) + "".join(row("td", cells) for cells in table.rows)
    return f"<h3>{_text(table.title)}</h3><table>{rows}</table>"


def _reason(detail: str, source: str | None, hint: str | None) -> str:
    where = f"<br><code>{_text(source)}</code>" if source else ""
    remedy = f"<br><i>{_text(hint)}</i>" if hint else ""
    return f'<p class="reason">{_text(detail)}{where}{remedy}</p>'


def _summary(summary: dict[str, Any]) -> str:
    cuts = [
        f"<h3>Cut: {_text(times(group['reason'], group['count']))}</h3>"
        + "".join(_reason(times(s["detail"], s["count"]), s["source"], s["hint"]) for s in group["sites"])
        for group in summary["cuts"]
    ]
    notes = [f"<p>{_text(note)}</p>" for note in summary["notes"]]
    return "".join([*cuts, *map(_table, tables(summary)), *notes])


def _panels(graph: DrawnGraph, number: int) -> Iterator[str]:
    """What a click opens: a hidden section for each partition that is drawn."""
    partitions = graph.plan.partitions
    members: dict[int, list[str]] = {}
    for partition, place in zip(partitions, fold_partitions(graph).places):
        members.setdefault(place.drawn, []).append(partition.name)
    for position, (name, *others) in members.items():
        partition, code = partitions[position], graph.code.get(name)
        parts = [f"<h2>{_text(name)}</h2>"]
        if others:
            parts.append(
                f"<details><summary>Also stands for {plural(len(others), 'equal partition')}</summary>"
                f"{_text(', '.join(others))}</details>"
            )
        parts += [_reason(r.detail, r.source, r.hint) for r in dict.fromkeys(partition.reasons)]
        if code:
            parts += _launches(code, number, position)
        for title, values in (("Inputs", partition.inputs), ("Outputs", partition.outputs)):
            rows = []
            for value in values:
                copied = code is not None and value.name in code.copied
                flags = {"weight": value.is_weight, "mutated": value.mutated, "copied": copied}
                rows.append(
                    (value.name, value_type(value), format_bytes(value.nbytes), ", ".join(filter(flags.get, flags)))
                )
            parts.append(_table(Table(title, ("name", "type", "size", ""), rows)))
        ops = [(node.name, node.op, node.module or "", node.source or "") for node in partition.nodes]
        parts.append(_table(Table("Ops", ("name", "op", "module", "source"), ops)))
        yield f'<section id="{panel_id(number, position)}" hidden>{"".join(parts)}</section>'


def _launches(code: PartitionCode, graph: int, partition: int) -> Iterator[str]:
    """Each kernel's source once, marked with every step that launches it."""
    steps: dict[str, list[int]] = {}
    for index, step in enumerate(code.steps):
        steps.setdefault(step.name, []).append(index)
    yield f"<details><summary>Launch plan</summary>{_code(code.listing)}</details>"
    for name, indices in steps.items():
        if kernel := code.steps[indices[0]].kernel:
            title = times(name, len(indices)) + (f" ({kernel.template})" if kernel.template else "")
            yield (
                f'<details open data-steps="{" ".join(panel_id(graph, partition, index) for index in indices)}">'
                f"<summary>{_text(title)}</summary><p>{_text(tally(map(short_op, kernel.ops)))}</p>"
                f"{_code(kernel.source)}</details>"
            )
