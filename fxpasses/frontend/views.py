"""Strided views that stay right wherever their base starts in its storage.

Dynamo does not guard on an input's storage offset, so an absolute offset seen while tracing may be wrong later.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from fxpasses.frontend import compat
from fxpasses.frontend.nodes import Builder, aten, calls, equal, is_named, is_view, replace, value

if TYPE_CHECKING:
    from fxpasses.partition import CutSet


def strided_view(build: Builder, base: fx.Node, size: Sequence[Any], stride: Sequence[Any], start: Any) -> fx.Node:
    """A view whose first element lies `start` elements of storage after that of `base`."""
    if start != 0 and 0 not in size:
        end = build.size(operator.add, start, _extent(build, size, stride))
        base = build.call(aten.slice.Tensor, build.call(aten.as_strided.default, base, [end], [1]), 0, start, end)
    return build.call(aten.as_strided.default, base, list(size), list(stride))


def storage_offset(build: Builder, tensor: fx.Node) -> Any:
    """The offset that `tensor` was traced with. Only the difference of two in one storage means anything."""
    offset = value(tensor).storage_offset()
    if isinstance(offset, torch.SymInt):
        for node in tensor.graph.find_nodes(op="placeholder"):
            if isinstance(value(node), torch.SymInt) and equal([value(node)], [offset]):
                return node
    return build.size(aten.sym_storage_offset.default, tensor)


def clone_with_strides(build: Builder, base: fx.Node) -> fx.Node:
    """A copy that has the strides of `base`, gaps and overlaps included."""
    fake = value(base)
    if compat.is_dense(fake):
        return build.call(aten.clone.default, base)
    size = [build.size(aten.sym_size.int, base, dim) for dim in range(fake.dim())]
    stride = [build.size(aten.sym_stride.int, base, dim) for dim in range(fake.dim())]
    span = build.call(aten.as_strided.default, base, [_extent(build, size, stride)], [1])
    return build.call(aten.as_strided.default, build.call(aten.clone.default, span), size, stride)


def rebase_as_strided(graph: fx.Graph, cuts: CutSet) -> None:
    """Make each `as_strided` read the root of its view chain: it may reach elements that the view lacks."""
    roots: dict[Any, fx.Node] = {}
    for node in calls(graph):
        source: Any = node.args[0] if node.args else None
        if not is_view(node) or is_named(node, cuts):
            continue
        fakes = [fake for fake in (value(source), value(node)) if isinstance(fake, Tensor)]
        if len({(fake.dtype, fake.is_conj(), fake.is_neg()) for fake in fakes}) > 1:
            continue  # strides count other elements on each side of this view
        if source in roots or isinstance(value(source), Tensor):
            roots[node] = roots.get(source, source)
        if node.target is not aten.as_strided.default or source not in roots:
            continue
        if (node.args[3] if len(node.args) > 3 else node.kwargs.get("storage_offset")) is not None:
            node.update_arg(0, roots[source])
        else:
            build = Builder(node)
            start = build.size(operator.sub, storage_offset(build, source), storage_offset(build, roots[source]))
            view = strided_view(build, roots[source], node.args[1], node.args[2], start)  # type: ignore[arg-type]
            roots[view] = roots[source]
            replace(node, view)


def _extent(build: Builder, size: Sequence[Any], stride: Sequence[Any]) -> Any:
    """How many elements of storage lie from a view's first to its last."""
    extent = 1
    for length, step in zip(size, stride):
        reach = build.size(operator.mul, build.size(operator.sub, length, 1), step)
        extent = build.size(operator.add, extent, reach)
    return extent
