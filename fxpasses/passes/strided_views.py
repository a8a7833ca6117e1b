"""Points each `as_strided` at memory that it may reach."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from fxpasses.graphs.editing import NodeBuilder, calls, replace
from fxpasses.graphs.nodes import aten, is_named, is_view, value
from fxpasses.graphs.views import strided_view
from fxpasses.ops.cuts import CutSet


def rebase_as_strided(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Make each `as_strided` read the root of its view chain: it may reach elements that the view lacks."""
    graph = gm.graph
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
            build, start = NodeBuilder(node), value(source).storage_offset() - value(roots[source]).storage_offset()
            view = strided_view(build, roots[source], [*map(build.size, size)], [*map(build.size, stride)], start)
            roots[view] = roots[source]
            replace(node, view)
