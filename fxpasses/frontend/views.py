"""Strided views that stay right wherever their base starts in its storage.

Dynamo does not guard on an input's storage offset, so an absolute offset seen while tracing may be wrong later.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from fxpasses.frontend import compat
from fxpasses.frontend.nodes import Builder, aten, calls, equal, is_named, is_view, replace, value

if TYPE_CHECKING:
    from fxpasses.partition import CutSet


def strided_view(build: Builder, base: fx.Node, size: Sequence[Any], stride: Sequence[Any], start: Any) -> fx.Node:
    """A view whose first element lies `start` (an int or a SymInt) elements of storage after that of `base`."""
    if not equal([start], [0]) and 0 not in size:
        end = build.size(start + extent(value(size), value(stride)))
        span = build.call(aten.as_strided.default, base, [end], [1])
        base = build.call(aten.slice.Tensor, span, 0, build.size(start), end)
    return build.call(aten.as_strided.default, base, list(size), list(stride))


def clone_with_strides(build: Builder, base: fx.Node) -> fx.Node:
    """A copy that has the strides of `base`, gaps and overlaps included."""
    fake = value(base)
    if compat.is_dense(fake):
        return build.call(aten.clone.default, base)
    span = build.call(aten.as_strided.default, base, [build.size(extent(fake.shape, fake.stride()))], [1])
    size, stride = ([build.size(n) for n in numbers] for numbers in (fake.shape, fake.stride()))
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
            size, stride = value(node).shape, value(node).stride()
            build, start = Builder(node), value(source).storage_offset() - value(roots[source]).storage_offset()
            view = strided_view(build, roots[source], [*map(build.size, size)], [*map(build.size, stride)], start)
            roots[view] = roots[source]
            replace(node, view)


def extent(size: Sequence[Any], stride: Sequence[Any]) -> Any:
    """How many elements of storage lie from a view's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(size, stride))
