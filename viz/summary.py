"""The figures of a report: once as data, and from that as tables for a terminal or a page."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.viz.graphs import DrawnGraph, distinct_kernels
from fxpasses.viz.text import clip, short_op, tally, times

_MAX_ROWS = 12  # of a list in a terminal; the JSON and the page have them all


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str | int, ...]]


def summarize(graphs: Sequence[DrawnGraph]) -> dict[str, Any]:
    """Only dicts, lists, strings and numbers, so that it is also the report's JSON."""
    steps = [step for graph in graphs for step in graph.steps]
    launches = Counter((step.kernel.name, step.kernel.source) for step in steps if step.kernel)
    products = Counter(
        (product.product, product.template, tuple(product.parameters.items()), product.origin)
        for graph in graphs
        for code in graph.code.values()
        for product in code.products
    )
    rows = [_graph_figures(graph) for graph in graphs]
    return {
        "partitions": sum(row["partitions"] for row in rows),
        "bytes_copied": sum(row["bytes_copied"] for row in rows),
        "graphs": rows,
        "cuts": _cuts_by_reason(graphs),
        "kernels": [
            {"name": k.name, "template": k.template, "ops": list(k.ops), "launches": launches[k.name, k.source]}
            for k in distinct_kernels(graphs)
        ],
        "library_calls": dict(Counter(step.name for step in steps if not step.kernel).most_common()),
        "products": [
            {"product": product, "template": template, "parameters": dict(parameters), "origin": origin, "count": count}
            for (product, template, parameters, origin), count in products.items()
        ],
        "notes": _notes(graphs),
    }


def headline(summary: dict[str, Any]) -> str:
    graphs = summary["graphs"]
    parts = [
        plural(len(graphs), "graph"),
        plural(summary["partitions"], "capturable partition"),
        plural(sum(graph["cuts"] for graph in graphs), "cut"),
    ]
    if any(graph["kind"] for graph in graphs):
        parts += [
            plural(len(summary["kernels"]), "distinct kernel"),
            plural(sum(summary["library_calls"].values()), "library call"),
            f"{format_bytes(summary['bytes_copied'])} copied a call",
        ]
    return ", ".join(parts)


def tables(summary: dict[str, Any]) -> list[Table]:
    """All but the cuts, whose long sentences do not suit columns. Empty tables are left out."""
    counted = ("partitions", "distinct", "cuts", "kernel_launches", "library_calls")
    graphs = [
        (
            f"{number}. {graph['kind']}",
            graph["device"],
            *(graph[key] for key in counted),
            format_bytes(graph["bytes_copied"]),
        )
        for number, graph in enumerate(summary["graphs"], 1)
        if graph["kind"]
    ]
    kernels = [
        (k["name"], k["launches"], k["template"] or "-", tally(map(short_op, k["ops"]), 60)) for k in summary["kernels"]
    ]
    products = [
        (p["product"], p["count"], p["template"], p["origin"], " ".join(f"{k}={v}" for k, v in p["parameters"].items()))
        for p in summary["products"]
    ]
    found = [
        Table("Graphs", ("graph", "device", *(key.replace("_", " ") for key in counted), "copied"), graphs),
        Table("Kernels", ("kernel", "launches", "template", "fused ops"), kernels),
        Table("Products and attention", ("product", "count", "template", "chosen by", "parameters"), products),
        Table("Library calls", ("library call", "count"), list(summary["library_calls"].items())),
    ]
    return [table for table in found if table.rows]


def as_text(summary: dict[str, Any]) -> str:
    blocks = [_table_lines(table) for table in tables(summary)]
    blocks[1:1] = [_cut_lines(group) for group in summary["cuts"]]  # after the graphs: they are what a reader came for
    blocks = [[headline(summary)], *blocks, [f"note: {note}" for note in summary["notes"]]]
    return "\n\n".join("\n".join(map(visible, block)) for block in blocks if block)


def _graph_figures(graph: DrawnGraph) -> dict[str, Any]:
    capturable = [p for p in graph.plan.partitions if p.capturable]
    kernels = sum(step.kernel is not None for step in graph.steps)
    return {
        "kind": graph.kind,
        "device": graph.device,
        "partitions": len(capturable),
        "distinct": len({p.fingerprint or p.name for p in capturable}),
        "cuts": sum(p.is_cut for p in graph.plan.partitions),
        "kernel_launches": kernels,
        "library_calls": len(graph.steps) - kernels,
        "bytes_copied": sum(sum(code.copied.values()) for code in graph.code.values()),
    }


def _cuts_by_reason(graphs: Sequence[DrawnGraph]) -> list[dict[str, Any]]:
    """One site for each source line. Its first reason is the cause, and those in "also" mostly follow from it."""
    kinds: dict[str, dict[str, dict[str, Any]]] = {}
    cuts = (p for graph in graphs for p in graph.plan.partitions if p.is_cut)
    reasons = Counter(reason for cut in cuts for reason in cut.reasons)
    for reason, count in reasons.items():
        sites, line = kinds.setdefault(reason.kind, {}), reason.source or reason.detail
        if line in sites:
            sites[line]["also"].append(reason.detail)
        else:
            sites[line] = {
                "detail": reason.detail,
                "source": reason.source,
                "hint": reason.hint,
                "count": count,
                "also": [],
            }
    return [
        {"reason": kind, "count": sum(site["count"] for site in sites.values()), "sites": list(sites.values())}
        for kind, sites in kinds.items()
    ]


def _notes(graphs: Sequence[DrawnGraph]) -> list[str]:
    if not graphs:
        return ["The call compiled no graph: it ran no tensor op that Dynamo could trace, or a warning says why."]
    plans = [graph.plan for graph in graphs]
    notes = [note for plan in plans for note in plan.notes]
    notes += [f"Not checked: {check}" for plan in plans for check in plan.unchecked]
    # A backward graph, or one side of a graph break, rightly lacks an op that another graph calls.
    notes += [f"{op} is named but never called." for op in plans[0].unused if all(op in p.unused for p in plans)]
    exact = Counter(op for graph in graphs for code in graph.code.values() for op in code.exact)
    notes += [
        f"{op} cannot be padded along a symbolic size, so each size needs a recording of {plural(count, 'partition')}. "
        "As a cut, it would let the rest replay by range."
        for op, count in exact.items()
    ]
    if (pieces := sum(graph.kind != "backward" for graph in graphs)) > 1:
        notes.append(f"Dynamo traced the call as {pieces} graphs. With fullgraph=True it says where it broke, and why.")
    return list(dict.fromkeys(notes))


def _cut_lines(group: dict[str, Any]) -> list[str]:
    lines = [times(f"cut: {group['reason']}", group["count"])]
    sites = group["sites"][:_MAX_ROWS]
    for site in sites:
        also = f" (and {plural(len(site['also']), 'more op')} on that line)" if site["also"] else ""
        lines.append("  " + times(site["detail"], site["count"] if len(sites) > 1 else 1) + also)
        if site["source"]:
            lines.append(f"    at {site['source']}")
    lines += _more(len(group["sites"]))
    for hint in dict.fromkeys(site["hint"] for site in sites if site["hint"]):
        lines += textwrap.wrap(hint, 110, initial_indent="  hint: ", subsequent_indent=" " * 8)
    return lines


def _table_lines(table: Table) -> list[str]:
    numeric = [isinstance(cell, int) for cell in table.rows[0]]
    rows = [[clip(visible(str(cell)), 70) for cell in row] for row in (table.header, *table.rows[:_MAX_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(cell.rjust(w) if right else cell.ljust(w) for cell, w, right in zip(row, widths, numeric)).rstrip()
        for row in rows
    ]
    return lines + _more(len(table.rows))


def _more(total: int) -> list[str]:
    return [f"  and {total - _MAX_ROWS} more, which to_json() lists"] if total > _MAX_ROWS else []
