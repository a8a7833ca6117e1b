"""How a graph was split. Released pickles name this module for the plan and for each of its parts."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from fxpasses.diagnostics.records import NodeInfo, Partition, PlanData, Reason, ValueInfo
from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.partition.reading import read_plan

__all__ = ["NodeInfo", "Partition", "Plan", "Reason", "ValueInfo"]

JSON_VERSION = 1


@dataclass(frozen=True)
class Plan(PlanData):
    """The partitions of one graph, in run order, cuts included."""

    def to_dict(self) -> dict[str, Any]:
        """What `to_json` writes, as dicts and lists."""
        data: dict[str, Any] = json.loads(self.to_json())
        return data

    def to_json(self) -> str:
        """Versioned JSON. Equal plans give equal text, with one field a line so that it can be diffed."""
        return json.dumps({"version": JSON_VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        """The plan that `to_json` wrote. If it is damaged, a ValueError names the field."""
        return read_plan(cls, text, JSON_VERSION)

    def __str__(self) -> str:
        capturable = [p for p in self.partitions if p.capturable]
        distinct = len({p.fingerprint for p in capturable})
        cuts = sum(p.is_cut for p in self.partitions)
        lines = [
            f"{plural(len(capturable), 'capturable partition')} ({distinct} distinct) "
            f"and {plural(cuts, 'cut')} on {self.device}"
        ]
        rows = [("partition", "nodes", "in", "out", "fingerprint, or why it is not captured")]
        for p in self.partitions:
            first, *others = [p.fingerprint[:8]] if p.capturable else p.reasons or [""]
            sizes = format_bytes(p.bytes_in), format_bytes(p.bytes_out)
            rows.append((visible(p.name), str(len(p.nodes)), *sizes, str(first)))
            rows += [("", "", "", "", str(reason)) for reason in others]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *numbers, why in rows:
            cells = [text.rjust(width) for text, width in zip(numbers, widths[1:], strict=False)]
            lines.append("  ".join([name.ljust(widths[0]), *cells, why]))
        for label, entries in (("unused", self.unused), ("unchecked", self.unchecked), ("note", self.notes)):
            lines += [f"{label}: {entry}" for entry in entries]
        return "\n".join(map(visible, lines))

    def _repr_html_(self) -> str:
        from fxpasses.viz import notebook

        return notebook(self)
