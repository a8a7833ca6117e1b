"""Strided views that stay right wherever their base starts in its storage.

Dynamo does not guard on an input's storage offset, so an absolute offset seen while tracing may be wrong later.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxpasses.compat.eager_rules import is_dense
from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import aten, equal, value
from fxpasses.ops.spans import extent


def strided_view(build: NodeBuilder, base: fx.Node, size: Sequence[Any], stride: Sequence[Any], start: Any) -> fx.Node:
    """A view whose first element lies `start` (an int or a SymInt) elements of storage after that of `base`."""
    if not equal([start], [0]) and 0 not in size:
        end = build.size(start + extent(value(size), value(stride)))
        span = build.call(aten.as_strided.default, base, [end], [1])
        base = build.call(aten.slice.Tensor, span, 0, build.size(start), end)
    return build.call(aten.as_strided.default, base, list(size), list(stride))


def clone_with_strides(build: NodeBuilder, base: fx.Node) -> fx.Node:
    """A copy that has the strides of `base`, gaps and overlaps included."""
    fake = value(base)
    if is_dense(fake):
        return build.call(aten.clone.default, base)
    span = build.call(aten.as_strided.default, base, [build.size(extent(fake.shape, fake.stride()))], [1])
    size, stride = ([build.size(n) for n in numbers] for numbers in (fake.shape, fake.stride()))
    return build.call(aten.as_strided.default, build.call(aten.clone.default, span), size, stride)
