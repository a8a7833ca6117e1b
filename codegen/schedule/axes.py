"""Reshapes a kernel's loops without changing what it computes."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from fxpasses.codegen.ir.index import Axis, Index, constant, finer_axes, with_split
from fxpasses.codegen.ir.node import Node
from fxpasses.codegen.ir.sizes import hint, normal, product
from fxpasses.codegen.ir.steps import Kernel, Store
from fxpasses.codegen.ir.values import Load, Substitution


def split_axis(kernel: Kernel, nodes: Iterable[Node]) -> Kernel | None:
    """Splits one axis in two where that removes a division in `nodes`, or returns None."""
    if (found := finer_axes(kernel.axes, nodes)) is None:
        return None
    axis, outer, inner = found
    return kernel.map(Substitution({axis: outer.index * inner.extent + inner.index}), with_split(kernel.axes, *found))


def tidy(kernel: Kernel) -> Kernel:
    """The same kernel on the fewest axes that need no division, named x0, x1, ..."""
    while split := split_axis(kernel, kernel.nodes):
        kernel = split
    strides = [dict(node.terms) for node in kernel.nodes if isinstance(node, Index)]
    runs = [[axis] for axis in kernel.axes[:1]]
    for outer, inner in pairwise(kernel.axes):
        if all(terms.get(outer, 0) == normal(terms.get(inner, 0) * inner.extent) for terms in strides):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    axes = [Axis(f"x{i}", product(axis.extent for axis in run)) for i, run in enumerate(runs)]
    if tuple(axes) == kernel.axes:
        return kernel
    mapping = {axis: constant(0) for axis in kernel.axes} | {
        run[-1]: new.index for run, new in zip(runs, axes, strict=True)
    }
    return kernel.map(Substitution(mapping), axes)


def product_axes(kernel: Kernel) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The batch, row and column axes of a kernel's products."""
    left = frozenset().union(*(dot.left.axes for dot in kernel.dots))
    right = frozenset().union(*(dot.right.axes for dot in kernel.dots))
    rows = [axis for axis in kernel.axes if axis in left and axis not in right]
    columns = [axis for axis in kernel.axes if axis in right and axis not in left]
    return [axis for axis in kernel.axes if axis not in rows + columns], rows, columns


def unit_axes(kernel: Kernel, accesses: Iterable[Load | Store]) -> list[Axis]:
    """For each access that varies along all of the kernel's axes, the one along which it runs through memory."""
    axes = [*kernel.axes, *filter(None, [kernel.row])]
    whole = (access.index for access in accesses if access.index.axes.issuperset(axes))
    return [axis for index in whole for axis in axes if index.stride(axis) == 1]


def reduces_columns(kernel: Kernel) -> bool:
    """Whether neighbours in memory mostly lie in different rows of a reduction."""
    votes = 0
    for load in kernel.loads:
        if kernel.row in load.axes and len(load.axes) > 1:
            weight = hint(product(axis.extent for axis in load.axes))
            unit = [atom for atom, coefficient in load.index.terms if coefficient in (1, -1)]
            votes += sum(-weight if kernel.row in atom.axes else weight for atom in unit if atom.axes)
    return votes > 0
