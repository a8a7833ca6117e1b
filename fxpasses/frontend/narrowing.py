"""Saves in fewer bits what the backward only needs a few of: dropout's masks, and where a maximum was pooled from."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from fxpasses.compat.eager_rules import is_dense
from fxpasses.compat.joint_graph import is_saved_unchecked
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.frontend.saved import SAVED_AS
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import aten, value
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import OpCall, per_dimension

# Kernels read it as they do half-precision floats, eight to a thread. Bytes would be laid out otherwise than those.
_WORD, _BITS = torch.int16, 16
_FEW_ELEMENTS = 1 << 16  # up to here, the memory is not worth a kernel
_POOLS: dict[Any, int] = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}

Step = Callable[[NodeBuilder, fx.Node], fx.Node]


class _Form(NamedTuple):
    narrow: Step
    widen: Step


def narrow_saved(forward: fx.GraphModule, backward: fx.GraphModule, user_outputs: int, cuts: CutSet) -> None:
    output, inputs = forward.graph.output_node(), backward.graph.find_nodes(op="placeholder")
    by_name, results = {node.name: node for node in inputs}, list(tree_leaves(output.args[0]))
    for i, saved in enumerate(results):
        form = _form_of(saved, cuts) if i >= user_outputs and saved.name in by_name else None
        if form is None or not by_name[saved.name].users:
            continue
        results[i] = form.narrow(NodeBuilder(saved.next, saved), saved)
        results[i].meta[SAVED_AS] = saved.name
        given = by_name[saved.name]
        users = sorted(given.users)
        build, given.meta = NodeBuilder(users[0], given), {**given.meta, "val": value(results[i])}
        wide = form.widen(build, given)
        for user in users:
            user.replace_input_with(given, wide)
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def _form_of(saved: fx.Node, cuts: CutSet) -> _Form | None:
    if saved.target is not operator.getitem or saved.args[1] != 1 or is_saved_unchecked(saved):
        return None
    call, fake = saved.all_input_nodes[0], value(saved)
    if call.target not in (aten.native_dropout.default, *_POOLS) or nodes.is_named(call, cuts):
        return None
    if not is_dense(fake) or (type(fake.numel()) is int and fake.numel() <= _FEW_ELEMENTS):
        return None
    return _within_windows(call) if call.target in _POOLS else _in_bits(fake)


def _in_bits(mask: torch.Tensor) -> _Form | None:
    """One dimension is cut into 16 parts, a bit for each. So neighbouring elements lie in neighbouring words."""
    order = list(mask.dim_order())
    sizes = [mask.shape[dim] for dim in order]
    at = next((i for i, size in enumerate(sizes) if type(size) is int and size % _BITS == 0), None)
    if at is None:
        return None

    def shifts(build: NodeBuilder) -> fx.Node:
        ramp = build.call(aten.arange.default, _BITS, dtype=_WORD, device=mask.device)
        return build.call(aten.view.default, ramp, [4, 4] + [1] * (len(sizes) - at))

    def narrow(build: NodeBuilder, x: fx.Node) -> fx.Node:
        parts = [*map(build.size, (*sizes[:at], 4, 4, sizes[at] // _BITS, *sizes[at + 1 :]))]
        x = build.call(aten.view.default, build.call(aten.permute.default, x, order), parts)
        x = build.call(aten.bitwise_left_shift.Tensor, build.call(aten._to_copy.default, x, dtype=_WORD), shifts(build))
        for dim in (at, at + 1):  # short sums are unrolled, so this is pointwise
            x = build.call(aten.sum.dim_IntList, x, [dim], True, dtype=_WORD)
        return x

    def widen(build: NodeBuilder, x: fx.Node) -> fx.Node:
        x = build.call(aten.bitwise_and.Scalar, build.call(aten.bitwise_right_shift.Tensor, x, shifts(build)), 1)
        x = build.call(aten.view.default, build.call(aten.ne.Scalar, x, 0), [*map(build.size, sizes)])
        return build.call(aten.permute.default, x, [order.index(dim) for dim in range(len(order))])

    return _Form(narrow, widen)


def _within_windows(pool: fx.Node) -> _Form | None:
    """Each index is counted from its own window, and not from the image's corner."""
    rank, named = _POOLS[pool.target], OpCall(pool.target, pool.args, pool.kwargs).by_name()  # type: ignore[arg-type]
    image, indices = value(named["self"]).shape[-rank:], value(pool)[1]
    lengths, gaps = per_dimension(named["kernel_size"], rank), per_dimension(named["dilation"], rank)
    steps = per_dimension(named["stride"] or lengths, rank)
    if not all(type(number) is int for number in (*image, *lengths, *gaps, *steps)):
        return None
    strides = [math.prod(image[dim + 1 :]) for dim in range(rank)]
    if sum(map(math.prod, zip(lengths, gaps, strides))) > torch.iinfo(_WORD).max:
        return None

    def moved(op: Any, build: NodeBuilder, x: fx.Node) -> fx.Node:
        for dim, (count, step, stride) in enumerate(zip(indices.shape[-rank:], steps, strides)):
            end = count * step * stride
            starts = build.call(aten.arange.start_step, 0, end, step * stride, device=indices.device)
            x = build.call(op, x, build.call(aten.view.default, starts, [count] + [1] * (rank - 1 - dim)))
        return x

    return _Form(
        lambda build, x: build.call(aten._to_copy.default, moved(aten.sub.Tensor, build, x), dtype=_WORD),
        lambda build, x: moved(aten.add.Tensor, build, build.call(aten._to_copy.default, x, dtype=torch.int64)),
    )
