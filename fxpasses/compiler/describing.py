"""Reads the plain records of a report from an Executable."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fxpasses.devices.base import DeviceBackend
from fxpasses.diagnostics.notices import Notice
from fxpasses.diagnostics.records import (
    KernelInfo,
    Partition,
    PartitionCode,
    ProductInfo,
    SizeInfo,
    StepInfo,
    ValueInfo,
    WarningInfo,
)
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Formula, Symbols, symbols_used, value_at
from fxpasses.executable.plans import Footprint, KernelLaunch, LibraryCall, TensorRef, Touch
from fxpasses.executable.stages import RunPlan
from fxpasses.executable.text import plan_text
from fxpasses.partition.plan import Plan
from fxpasses.runtime.ranges import Ranges, TunedExecutable
from fxpasses.runtime.sizing import staged_at_first


def describe(
    executable: Executable, plan: Plan, capture_sizes: Sequence[int] | None = None
) -> dict[str, PartitionCode]:
    """The code of each captured stage, at the sizes that were traced."""
    partitions = {partition.name: partition for partition in plan.partitions}
    listings = {launches: plan_text(launches) for launches in executable.plans}
    traced = {it.name: it.traced for it in executable.symbols if it.traced is not None}
    sizes = _sizes(executable, traced, capture_sizes)
    described = {}
    for stage in executable.stages:
        if isinstance(run := stage.steps[-1], RunPlan):
            partition, launches = partitions[stage.name], run.plan
            symbols = {**launches.hints, **traced}
            steps = zip(launches.steps, launches.footprints, strict=True)
            used = symbols_used([it.nbytes for it in launches.buffers]) | run.exact
            own = [it for it in sizes if it.symbol in used]
            described[stage.name] = PartitionCode(
                tuple(_step(step, footprint, partition, symbols) for step, footprint in steps),
                tuple(ProductInfo(d.product, d.template, d.parameters, d.origin) for d in launches.decisions),
                listings[launches],
                _copied(executable, run, partition),
                tuple(dict.fromkeys(call.name for call in run.exact_calls)),
                tuple(replace(it, low=it.value, top=it.value) if it.symbol in run.exact else it for it in own),
            )
    return described


def placed(notices: Iterable[Notice], plan: Plan) -> tuple[WarningInfo, ...]:
    """Each warning with the partitions that hold its line. Where cuts hold it, they are the cause."""

    def about(line: str | None) -> tuple[str, ...]:
        holders = [it for it in plan.partitions if line and any(node.source == line for node in it.nodes)]
        return tuple(it.name for it in [it for it in holders if it.is_cut] or holders)

    return tuple(WarningInfo(message, line, about(line)) for message, line in notices)


def _step(step: KernelLaunch | LibraryCall, footprint: Footprint, partition: Partition, symbols: Symbols) -> StepInfo:
    def value(touch: Touch) -> ValueInfo:
        shape = tuple(size.text if isinstance(size, Formula) else size for size in touch.sizes)
        return ValueInfo(touch.name, str(touch.dtype).removeprefix("torch."), shape, touch.nbytes(symbols))

    source = step.source if isinstance(step, KernelLaunch) else None
    kernel = KernelInfo(source.name, source.text, source.template, source.ops) if source else None
    # The copies that give a partition's outputs their memory come after its last node.
    modules = (partition.nodes[i].module for i in footprint.nodes if i < len(partition.nodes))
    reads, writes = (tuple(map(value, touches)) for touches in (footprint.reads, footprint.writes))
    return StepInfo(step.name, kernel, step.after, reads, writes, tuple(dict.fromkeys(filter(None, modules))))


def _copied(executable: Executable, run: RunPlan, partition: Partition) -> dict[str, int]:
    launches = run.plan
    nbytes = [value_at(buffer.nbytes, launches.hints) for buffer in launches.buffers]
    staged = staged_at_first(executable, run, nbytes.__getitem__)
    values = zip((*partition.inputs, *partition.outputs), (*launches.inputs, *launches.outputs), strict=True)
    names = {ref.buffer: value.name for value, ref in reversed(list(values)) if isinstance(ref, TensorRef)}
    return {name: nbytes[b] for b, name in names.items() if b in staged}


def _sizes(executable: Executable, traced: Symbols, capture_sizes: Sequence[int] | None) -> list[SizeInfo]:
    """A size that the forward read from data has no traced value, and then no range is known."""
    symbols = executable.needed_symbols
    if not symbols or not all(it.name in traced for it in symbols):
        return []
    backend = DeviceBackend()
    ranges = Ranges(executable, backend, None, capture_sizes).bounds(TunedExecutable(executable, backend), traced)
    ends = ((it, ranges.get(it.name, (traced[it.name],) * 2)) for it in symbols)
    return [SizeInfo(it.name, traced[it.name], low, top, it.high) for it, (low, top) in ends]
