"""What each box and arrow says."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fxpasses.diagnostics.records import NodeInfo, Partition, PartitionCode, Reason, Timing, ValueInfo, WarningInfo
from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.viz.graphs import DrawnGraph
from fxpasses.viz.groups import PartitionGroup, StepGroup
from fxpasses.viz.scene import Label, Line, Span
from fxpasses.viz.text import (
    clip,
    clip_path,
    cut_name,
    format_share,
    format_timing,
    module_list,
    short_op,
    signature,
    size_range,
    tally,
    times,
    value_type,
)
from fxpasses.viz.timing import Profile, graph_time

# These bounds keep a diagram as narrow as a page. The HTML page has the whole text.
_WIDTH = 60
_CODE_WIDTH = 48  # its letters are wider
_MAX_REASONS = 3
_MAX_SIZES = 3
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


def graph_title(graph: DrawnGraph, number: int | None, profile: Profile | None) -> Label:
    partitions = graph.plan.partitions
    name = f"{graph.kind} graph".capitalize() if graph.kind else "Plan"
    captured = plural(sum(p.capturable for p in partitions), "capturable partition")
    facts = f"{captured} and {plural(sum(p.is_cut for p in partitions), 'cut')} on {graph.device}"
    label: Label = ((Span(f"{number}. {name}" if number else name, "heading"),), (Span(facts, "muted"),))
    # Among the graphs that Dynamo broke a model into, only the source tells one from another.
    start = next((node.source for p in partitions for node in p.nodes if node.source), None)
    if number and start and graph.kind != "backward":
        label += _wrap(f"from {start}", "muted", lines=1)
    if profile and not graph.timings:
        label += ((Span("did not run, so it has no times", "muted"),),)
    elif profile and number:
        label += time(graph_time(graph), profile)
    elif profile:
        limit = "" if profile.total.gpu_us is None else f" · the {profile.limit} is the limit"
        label += ((Span(format_timing(profile.total) + limit, "time"),),)
    return label + warned([warning for warning in graph.warnings if not warning.partitions])


def repeat_title(count: int, chained: bool) -> Label:
    return ((Span(f"×{count}", "count"), Span("each feeds the next" if chained else "independent", "muted")),)


def partition_title(group: PartitionGroup) -> Label:
    partition = group.first
    facts = [plural(len(partition.nodes), "op"), *_weights(partition)]
    title = (Span(clip(partition.name, _WIDTH), "name"), Span(" · ".join(facts), "muted"))
    sizes = [size_range(size) for size in group.code.sizes] if group.code else []
    if len(sizes) > _MAX_SIZES:
        sizes[_MAX_SIZES - 1 :] = [f"and {len(sizes) - _MAX_SIZES + 1} more sizes"]
    ranges = [(Span(clip(size, _WIDTH), "small"),) for size in sizes]
    return (title, *_wrap(_module_range(partition.nodes), "module", lines=1), *ranges)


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
    label: Label = ((Span(clip(cut_name(partition, _CODE_WIDTH), _WIDTH), "name"), _count(count)),)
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


def step(group: StepGroup, count: int) -> Label:
    info, kernel = group.first, group.first.kernel
    if kernel:
        name = clip(info.name, 40, end=9)  # the hash at its end tells it from others
        title = (Span(name, "strong"), Span(clip(kernel.template or "", 20), "template"), _count(count))
    else:
        title = (Span(clip(info.name.removesuffix(".default"), 48, end=9)), Span("library", "muted"), _count(count))
    modules = module_list(group.modules, _WIDTH - 14 if kernel else _WIDTH)
    room = _WIDTH - len(modules)
    ops = clip(tally(map(short_op, kernel.ops), room, "+{}"), room) if kernel else ""
    shapes = (Span(clip(signature(info, _WIDTH), _WIDTH), "small"),)
    return (title, shapes, (Span(modules, "module"), Span(ops, "muted")))


def time(timing: Timing | None, profile: Profile | None) -> Label:
    """Its share of the call, and its times."""
    if timing is None or profile is None:
        return ()
    return ((Span(f"{format_share(profile.share(timing))} · {format_timing(timing)}", "time"),),)


def warned(warnings: Sequence[WarningInfo]) -> Label:
    """The start of the first message."""
    if not warnings:
        return ()
    word = "Warning" if len(warnings) == 1 else f"{len(warnings)} warnings"
    return _wrap(f"{word}: {warnings[0].message}", "warning", lines=3)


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
                _bytes(nbytes[kind]),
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
    return ((Span(words, "muted"), Span(clip(types, 40), "small"), _bytes(sum(i.value.nbytes for i in items)), *flags),)


def _count(count: int) -> Span:
    return Span(f"×{count}" if count > 1 else "", "count")


def _bytes(count: int) -> Span:
    return Span(format_bytes(count) if count else "", "muted")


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
    return " → ".join(clip_path(path, _WIDTH // 2 - 2) for path in dict.fromkeys((modules[0], modules[-1])))


def _wrap(text: str, style: str, lines: int = 2, width: int = _WIDTH) -> Label:
    glued = visible(text).replace(" ×", "\N{NO-BREAK SPACE}×")  # a count stays on the line of what it counts
    wrapped = [line.replace("\N{NO-BREAK SPACE}", " ") for line in textwrap.wrap(glued, width, break_on_hyphens=False)]
    if len(wrapped) > lines:
        wrapped[lines - 1 :] = [clip(" ".join(wrapped[lines - 1 :]), width)]
    return tuple((Span(line, style),) for line in wrapped)
