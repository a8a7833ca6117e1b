"""What each step touches and where it came from. Only reports read this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Index
from fxpasses.codegen.ir.program import ScheduledStep
from fxpasses.codegen.ir.sizes import Size, as_number, product
from fxpasses.codegen.ir.steps import Call, Origin, View
from fxpasses.executable.plans import Footprint, Touch
from fxpasses.ops.nests import leaves


def footprint(step: ScheduledStep) -> Footprint:
    if isinstance(step, Call):
        given = [view for view in leaves((step.args, step.kwargs)) if isinstance(view, View)]
        read = [view for view in given if view is not step.kwargs.get("out")]
        written = [*filter(None, step.results), *(view for view in given if view.buffer in step.mutates)]
        return Footprint(_nodes(step.ops), tuple(map(_whole, read)), tuple(map(_whole, written)), None)
    kernels = [tiled.kernel for tiled in step.members]
    reads = _touches((load.buffer, load.index, load.dtype) for kernel in kernels for load in kernel.loads)
    writes = _touches((it.buffer, it.index, it.value.dtype) for kernel in kernels for it in kernel.stores)
    nodes = _nodes(op for kernel in kernels for op in kernel.ops)
    if any(tiled.lane for tiled in step.members):  # a mask or the data says how many turns its loops take
        return Footprint(nodes, reads, writes, None)
    dots = (product([dot.axis.extent, *(axis.extent for axis in dot.axes)]) for it in kernels for dot in it.dots)
    return Footprint(nodes, reads, writes, tuple(map(as_number, dots)))


def _nodes(ops: Iterable[Origin]) -> tuple[int, ...]:
    return tuple(sorted({node for _, node in ops}))


def _whole(view: View) -> Touch:
    return Touch(view.buffer.name, view.dtype, tuple(map(as_number, view.sizes)), ())


def _touches(accesses: Iterable[tuple[Buffer, Index, torch.dtype]]) -> tuple[Touch, ...]:
    reached: dict[Buffer, list[Size]] = defaultdict(list)
    for buffer, index, dtype in dict.fromkeys(accesses):
        reached[buffer].append(product([dtype.itemsize, *(axis.extent for axis in index.axes)]))
    return tuple(
        Touch(it.name, it.dtype, tuple(map(as_number, it.shape)), tuple(map(as_number, amounts)))
        for it, amounts in reached.items()
    )
