"""How a graph was split, as plain data: no FX nodes, tensors or sympy expressions."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from fxpasses.diagnostics.wording import format_bytes, plural
from fxpasses.partition.reading import read_plan
from fxpasses.viz import notebook
from fxpasses.viz.text import visible

JSON_VERSION = 1


@dataclass(frozen=True)
class NodeInfo:
    """One operation of the original graph."""

    name: str
    op: str  # as "aten::mm.default"
    inputs: tuple[str, ...]  # the names of the values that it reads
    source: str | None = None  # the user's line, as "model.py:12: y = x @ w"
    module: str | None = None  # the path of the innermost nn.Module, as "layers.0.qkv"

    def __str__(self) -> str:
        return visible(self.name)


@dataclass(frozen=True)
class Reason:
    """Why an operation cannot be captured."""

    kind: str  # what to group by, as "named" or "host_read"; docs/partitioning.md lists them
    detail: str  # a sentence that names the op
    source: str | None = None
    hint: str | None = None  # how to remove the cut

    def __str__(self) -> str:
        return visible(f"{self.detail} ({self.source})" if self.source else self.detail)


@dataclass(frozen=True)
class ValueInfo:
    """A value that enters or leaves a partition, or the graph."""

    name: str
    dtype: str | None  # "bfloat16" for a tensor, "SymInt" for a size, None where unknown
    shape: tuple[int | str, ...] | None  # None unless it is a tensor; symbolic sizes are text
    nbytes: int  # of its elements, with symbolic sizes at their example values
    producer: str | None = None  # a partition's name, or None for an input of the graph
    is_weight: bool = False  # a parameter, buffer or constant, or a view of one
    mutated: bool = False  # the partition that lists it as an input writes to it; for an output, a later one does

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return visible(f"{self.name}: {self.dtype or '?'}{shape}")


@dataclass(frozen=True)
class Partition:
    """A run of operations that is either captured as a whole or run eagerly.

    One that is not capturable has `reasons`. It is a cut, unless its only reason is of the kind "no_launch": it holds
    nothing but views, sizes and allocations, so there is nothing to capture.
    """

    name: str
    nodes: tuple[NodeInfo, ...]
    capturable: bool
    reasons: tuple[Reason, ...] = ()
    inputs: tuple[ValueInfo, ...] = ()
    outputs: tuple[ValueInfo, ...] = ()
    bytes_in: int = 0  # each storage counts once, and weights do not count
    bytes_out: int = 0
    fingerprint: str = ""  # equal for partitions that are interchangeable, input by input

    @property
    def is_cut(self) -> bool:
        return any(reason.kind != "no_launch" for reason in self.reasons)


@dataclass(frozen=True)
class Plan:
    """The partitions of one graph, in run order, cuts included."""

    partitions: tuple[Partition, ...]
    unused: tuple[str, ...] = ()  # named ops that the graph never calls
    unchecked: tuple[str, ...] = ()  # checks that could not be made without metadata
    notes: tuple[str, ...] = ()
    inputs: tuple[ValueInfo, ...] = ()
    outputs: tuple[ValueInfo, ...] = ()
    device: str = "cpu"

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
        return notebook(self)
