"""Arranges a summary as tables and lists of findings, which a terminal and the page both show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxpasses.diagnostics.wording import format_bytes, plural
from fxpasses.viz.text import format_bandwidth, format_share, format_time, module_list, short_op, tally, times


class Figure(str):
    """A number as text, which like an int stands at the right of its column."""


Row = tuple[str | int, ...]


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[Row]
    caption: str = ""
    shares: Sequence[float] = ()  # of the time, for each row

    @property
    def numeric(self) -> list[bool]:
        return [isinstance(cell, int | Figure) for cell in self.rows[0]]


@dataclass(frozen=True)
class Finding:
    text: str
    source: str | None = None
    hint: str | None = None


@dataclass(frozen=True)
class Findings:
    """Sentences, which do not suit columns."""

    kind: str  # "warning", "cut" or "near miss"
    subject: str
    rows: Sequence[Finding]


def sections(summary: dict[str, Any]) -> list[Table | Findings]:
    """What a reader came for is first. Empty ones are left out."""
    kernels = [
        (k["name"], k["launches"], k["template"] or "-", tally(map(short_op, k["ops"]), 60)) for k in summary["kernels"]
    ]
    products = [
        (p["product"], p["count"], p["template"], p["origin"], " ".join(f"{k}={v}" for k, v in p["parameters"].items()))
        for p in summary["products"]
    ]
    passes = summary.get("passes", [])
    matches = [
        (p["name"], Figure("-") if p["matches"] is None else p["matches"], sum(m["count"] for m in p["near_misses"]))
        for p in passes
    ]
    found: list[Table | Findings] = [
        *([_times(summary["profile"])] if "profile" in summary else []),
        *map(_warning, summary.get("warnings", [])),
        _graphs(summary["graphs"]),
        *map(_cuts, summary["cuts"]),
        Table("Passes", ("pass", "matches", "near misses"), matches),
        *map(_near_misses, passes),
        Table("Kernels", ("kernel", "launches", "template", "fused ops"), kernels),
        Table("Products and attention", ("product", "count", "template", "chosen by", "parameters"), products),
        Table("Library calls", ("library call", "count"), list(summary["library_calls"].items())),
    ]
    return [section for section in found if section.rows]


def _verdict(gpu_us: float | None, host_us: float, limit: str) -> str:
    host = f"{format_time(host_us)} on the host"
    if gpu_us is None:
        return f"A call takes {host}, which does all the work."
    return f"A call takes {format_time(gpu_us)} on the GPU and {host}: the {limit} is the limit."


def _times(profile: dict[str, Any]) -> Table:
    def name(row: dict[str, Any]) -> str:
        if row["kind"] == "library":
            return f"{row['name'].removesuffix('.default')} {row['shapes'] or ''}".rstrip()
        return f"cut: {row['name']}" if row["kind"] == "cut" else str(row["name"])

    rows = [
        (
            name(row),
            row["count"],
            *(Figure("-" if row[key] is None else f"{row[key]:.1f}") for key in ("gpu_us", "host_us")),
            Figure(format_share(row["share"])),
            Figure(format_bandwidth(row["bytes_per_second"])),
            row["source"] or module_list(row["modules"], 40),
        )
        for row in profile["rows"]
    ]
    header = ("time of", "count", "GPU µs", "host µs", f"{profile['limit']} share", "bandwidth", "from")
    caption = _verdict(profile["gpu_us"], profile["host_us"], profile["limit"])
    return Table("Time", header, rows, caption, [row["share"] for row in profile["rows"]])


def _graphs(graphs: list[dict[str, Any]]) -> Table:
    counted = ("partitions", "distinct", "cuts", "kernel_launches", "library_calls")
    rows = [
        (f"{number}. {g['kind']}", g["device"], *(g[key] for key in counted), format_bytes(g["bytes_copied"]))
        for number, g in enumerate(graphs, 1)
        if g["kind"]
    ]
    return Table("Graphs", ("graph", "device", *(key.replace("_", " ") for key in counted), "copied"), rows)


def _warning(warning: dict[str, Any]) -> Findings:
    subject = f"graph {warning['graph']}" + (f", {tally(warning['partitions'], 60)}" if warning["partitions"] else "")
    return Findings("warning", subject, [Finding(warning["message"], warning["source"])])


def _cuts(group: dict[str, Any]) -> Findings:
    rows = []
    for site in group["sites"]:
        also = f" (and {plural(len(site['also']), 'more op')} on that line)" if site["also"] else ""
        text = times(site["detail"], site["count"] if len(group["sites"]) > 1 else 1) + also
        rows.append(Finding(text, site["source"], site["hint"]))
    return Findings("cut", times(group["reason"], group["count"]), rows)


def _near_misses(figures: dict[str, Any]) -> Findings:
    rows = [Finding(f"{_nodes(m['nodes'])}: {m['reason']}", m["source"]) for m in figures["near_misses"]]
    return Findings("near miss", times(figures["name"], sum(m["count"] for m in figures["near_misses"])), rows)


def _nodes(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} alike"
