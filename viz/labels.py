"""What each box and arrow says."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fxpasses.diagnostics.records import NodeInfo, Partition, PartitionCode, Reason, StepInfo, ValueInfo
from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.viz.graphs import DrawnGraph
from fxpasses.viz.scene import Label, Line, Span
from fxpasses.viz.text import clip, short_op, tally, times, value_type

# These bounds keep a diagram as narrow as a page. The HTML page has the whole text.
_WIDTH = 60
_CODE_WIDTH = 48  # its letters are wider
_MAX_REASONS = 3
_MAX_TENSORS = 4

# So common that in a count of a partition's ops they would crowd out those that do the work.
_PLUMBING = frozenset(
    "alias detach expand getitem permute select slice split split_with_sizes squeeze t transpose unsqueeze view "
    "_unsafe_view".split()
)


@dataclass(frozen=True)
class Crossing:
    """A value on its way from one partition to another."""

    value: ValueInfo
    mutated: bool
    copied: bool


def graph_title(graph: DrawnGraph, number: int | None) -> Label:
    partitions = graph.plan.partitions
    name = f"{graph.kind} graph".capitalize() if graph.kind else "Plan"
    captured = plural(sum(p.capturable for p in partitions), "capturable partition")
    facts = f"{captured} and {plural(sum(p.is_cut for p in partitions), 'cut')} on {graph.device}"
    if number is None:
        return ((Span(name, "heading"),), (Span(facts, "muted"),))
    # Among the graphs that Dynamo broke a model into, only the source tells one from another.
    start = next((node.source for p in partitions for node in p.nodes if node.source), None)
    origin = _wrap(f"from {start}", "muted", lines=1) if start and graph.kind != "backward" else ()
    return ((Span(f"{number}. {name}", "heading"),), (Span(facts, "muted"),), *origin)


def repeat_title(count: int, chained: bool) -> Label:
    return ((Span(f"×{count}", "count"), Span("each feeds the next" if chained else "independent", "muted")),)


def partition_title(partition: Partition) -> Label:
    facts = [plural(len(partition.nodes), "op"), *_weights(partition)]
    title = (Span(clip(partition.name, _WIDTH), "name"), Span(" · ".join(facts), "muted"))
    return (title, *_wrap(_module_range(partition.nodes), "muted", lines=1))


def partition_body(partition: Partition, code: PartitionCode | None) -> Label:
    """What a partition does, in a few lines."""
    if code is None or not code.steps:
        ops = [short_op(node.op) for node in partition.nodes]
        return _wrap(tally([op for op in ops if op not in _PLUMBING] or ops, 100), "plain", lines=3)
    kernels = [step.kernel for step in code.steps if step.kernel]
    calls = [short_op(step.name) for step in code.steps if not step.kernel]
    templates = tally(kernel.template for kernel in kernels if kernel.template)
    label: Label = ((Span(plural(len(kernels), "generated kernel")), Span(templates, "template")),)
    if calls:
        label += _wrap(f"{plural(len(calls), 'library call')}: {tally(calls, _WIDTH)}", "plain")
    return label


def cut(partition: Partition, count: int) -> Label:
    ops = [short_op(node.op) for node in partition.nodes]
    ops = list(dict.fromkeys(op for op in ops if op != "getitem")) or ops
    label: Label = ((Span(clip(tally(ops, _CODE_WIDTH), _WIDTH), "name"), _count(count)),)
    if not partition.is_cut:
        return (*label, (Span("launches nothing, so it is not captured", "muted"),))
    causes: dict[str, Reason] = {}  # the first reason on a line is the cause, and the others follow from it
    for reason in partition.reasons:
        causes.setdefault(reason.source or reason.detail, reason)
    shown = list(causes.values())[:_MAX_REASONS]
    for reason in shown:
        label += _wrap(reason.detail, "plain") + _wrap(reason.source or "", "code", lines=3, width=_CODE_WIDTH)
    hidden = len(partition.reasons) - len(shown)
    notes = [f"and {plural(hidden, 'more reason')}"] if hidden else []
    return label + _wrap(" · ".join(notes + _weights(partition)), "muted")


def step(info: StepInfo, count: int) -> Label:
    if info.kernel is None:
        return ((Span(clip(info.name.removesuffix(".default"), _WIDTH)), _count(count)),)
    title = (Span(clip(info.name, 44), "strong"), Span(info.kernel.template or "", "template"), _count(count))
    return (title, *_wrap(tally(map(short_op, info.kernel.ops), _WIDTH), "muted", lines=1))


def op(node: NodeInfo, count: int) -> Label:
    return ((Span(clip(short_op(node.op), 40)), _count(count)),)


def crossings(items: Iterable[Crossing]) -> Label:
    """One line for each kind of tensor, with the bytes of all of that kind."""
    counts: Counter[tuple[str, bool, bool]] = Counter()
    nbytes: Counter[tuple[str, bool, bool]] = Counter()
    for item in items:
        kind = (value_type(item.value), item.mutated, item.copied)
        counts[kind] += 1
        nbytes[kind] += item.value.nbytes
    kinds = sorted(counts, key=lambda kind: (not kind[1], -nbytes[kind]))  # a write must never be among those left out
    shown = kinds if len(kinds) <= _MAX_TENSORS else kinds[: _MAX_TENSORS - 1]
    lines: list[Line] = []
    for kind in shown:
        text, mutated, copied = kind
        lines.append(
            (
                Span(times(clip(text, 40), counts[kind]), "small"),
                Span(format_bytes(nbytes[kind]) if nbytes[kind] else "", "muted"),
                Span("mutated" if mutated else "", "mutated"),
                Span("copied" if copied else "", "copied"),
            )
        )
    if rest := kinds[len(shown) :]:
        more = f"and {sum(counts[kind] for kind in rest)} more, {format_bytes(sum(nbytes[kind] for kind in rest))}"
        copies = sum(counts[kind] for kind in rest if kind[2])
        lines.append((Span(more, "muted"), Span(f"{copies} copied" if copies else "", "copied")))
    return tuple(lines)


def note(words: str, items: Sequence[Crossing]) -> Label:
    """Crossings in one line."""
    types = tally((value_type(item.value) for item in items), 32)
    flags = [Span(flag, flag) for flag in ("mutated", "copied") if any(getattr(item, flag) for item in items)]
    total = format_bytes(sum(item.value.nbytes for item in items))
    return ((Span(words, "muted"), Span(clip(types, 40), "small"), Span(total, "muted"), *flags),)


def without_indices(module: str | None) -> str:
    """Makes "layers.3.mlp" and "layers.4.mlp" equal."""
    return re.sub(r"\d+", "*", module or "")


def _count(count: int) -> Span:
    return Span(f"×{count}" if count > 1 else "", "count")


def _weights(partition: Partition) -> list[str]:
    weights = [value for value in partition.inputs if value.is_weight]
    read, written = [v for v in weights if not v.mutated], [v for v in weights if v.mutated]
    return [
        f"{verb}{plural(len(values), noun)}, {format_bytes(sum(v.nbytes for v in values))}"
        for verb, noun, values in (("", "weight", read), ("mutates ", "buffer", written))
        if values
    ]


def _module_range(nodes: Sequence[NodeInfo]) -> str:
    modules = [node.module for node in nodes if node.module]
    if not modules:
        return ""
    room = _WIDTH // 2 - 2
    ends = dict.fromkeys((modules[0], modules[-1]))
    return " → ".join(path if len(path) <= room else "…" + path[1 - room :] for path in ends)


def _wrap(text: str, style: str, lines: int = 2, width: int = _WIDTH) -> Label:
    glued = visible(text).replace(" ×", "\N{NO-BREAK SPACE}×")  # a count stays on the line of what it counts
    wrapped = [line.replace("\N{NO-BREAK SPACE}", " ") for line in textwrap.wrap(glued, width, break_on_hyphens=False)]
    if len(wrapped) > lines:
        wrapped[lines - 1 :] = [clip(" ".join(wrapped[lines - 1 :]), width)]
    return tuple((Span(line, style),) for line in wrapped)
