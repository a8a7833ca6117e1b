"""The figures of a report: as data, which is also its JSON, and as text for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fxpasses.diagnostics.records import PassInfo
from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.viz.graphs import DrawnGraph, distinct_kernels
from fxpasses.viz.sections import Findings, Table, sections
from fxpasses.viz.text import clip
from fxpasses.viz.timing import profile_figures

_MAX_ROWS = 12  # of a list in a terminal; the JSON and the page have them all


def summarize(graphs: Sequence[DrawnGraph]) -> dict[str, Any]:
    """Only dicts, lists, strings and numbers, and no key for a profile, warnings or passes that it lacks."""
    steps = [step for graph in graphs for step in graph.steps]
    launches = Counter(step.kernel.name for step in steps if step.kernel)
    products = Counter(
        (product.product, product.template, tuple(product.parameters.items()), product.origin)
        for graph in graphs
        for code in graph.code.values()
        for product in code.products
    )
    rows = [_graph_figures(graph) for graph in graphs]
    optional = {"profile": profile_figures(graphs), "warnings": _warnings(graphs), "passes": _passes(graphs)}
    return {
        "partitions": sum(row["partitions"] for row in rows),
        "bytes_copied": sum(row["bytes_copied"] for row in rows),
        "graphs": rows,
        "cuts": _cuts_by_reason(graphs),
        "kernels": [
            {"name": k.name, "template": k.template, "ops": list(k.ops), "launches": launches[k.name]}
            for k in distinct_kernels(graphs)
        ],
        "library_calls": dict(Counter(step.name for step in steps if not step.kernel).most_common()),
        "products": [
            {"product": product, "template": template, "parameters": dict(parameters), "origin": origin, "count": count}
            for (product, template, parameters, origin), count in products.items()
        ],
        "notes": _notes(graphs),
        **{key: figures for key, figures in optional.items() if figures},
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
    if "warnings" in summary:
        parts.append(plural(len(summary["warnings"]), "warning"))
    return ", ".join(parts)


def as_text(summary: dict[str, Any]) -> str:
    blocks = [_table_lines(each) if isinstance(each, Table) else _finding_lines(each) for each in sections(summary)]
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


def _warnings(graphs: Sequence[DrawnGraph]) -> list[dict[str, Any]]:
    about: dict[tuple[int, str, str | None], dict[str, None]] = {}
    for number, graph in enumerate(graphs, 1):
        for warning in graph.warnings:
            about.setdefault((number, warning.message, warning.source), {}).update(dict.fromkeys(warning.partitions))
    return [
        {"graph": number, "message": message, "source": source, "partitions": list(names)}
        for (number, message, source), names in about.items()
    ]


def _passes(graphs: Sequence[DrawnGraph]) -> list[dict[str, Any]]:
    """Summed over the graphs. Near misses are alike if their reason and their line are."""
    by_name: dict[str, list[PassInfo]] = {}
    for info in (info for graph in graphs for info in graph.passes):
        by_name.setdefault(info.name, []).append(info)
    figures = []
    for name, runs in by_name.items():
        nodes: dict[tuple[str, str | None], list[str]] = {}
        for miss in (miss for run in runs for miss in run.near_misses):
            nodes.setdefault((miss.reason, miss.source), []).append(miss.node)
        misses = [
            {"reason": reason, "source": source, "count": len(names), "nodes": names}
            for (reason, source), names in sorted(nodes.items(), key=lambda item: -len(item[1]))
        ]
        counts = [run.matches for run in runs if run.matches is not None]
        figures.append({"name": name, "matches": sum(counts) if counts else None, "near_misses": misses})
    return figures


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
    if any(graph.timings for graph in graphs):
        untimed = [(number, graph.kind) for number, graph in enumerate(graphs, 1) if not graph.timings]
        notes += [f"Graph {number} ({kind}) did not run, so it has no times." for number, kind in untimed]
    return list(dict.fromkeys(notes))


def _finding_lines(findings: Findings) -> list[str]:
    lines, shown = [f"{findings.kind}: {findings.subject}"], findings.rows[:_MAX_ROWS]
    for finding in shown:
        lines.append(f"  {finding.text}")
        if finding.source:
            lines.append(f"    at {finding.source}")
    lines += _more(len(findings.rows))
    for hint in dict.fromkeys(finding.hint for finding in shown if finding.hint):
        lines += textwrap.wrap(hint, 110, initial_indent="  hint: ", subsequent_indent=" " * 8)
    return lines


def _table_lines(table: Table) -> list[str]:
    numeric = table.numeric
    rows = [[clip(visible(str(cell)), 70) for cell in row] for row in (table.header, *table.rows[:_MAX_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(cell.rjust(w) if right else cell.ljust(w) for cell, w, right in zip(row, widths, numeric)).rstrip()
        for row in rows
    ]
    return ([table.caption] if table.caption else []) + lines + _more(len(table.rows))


def _more(total: int) -> list[str]:
    return [f"  and {total - _MAX_ROWS} more, which to_json() lists"] if total > _MAX_ROWS else []
