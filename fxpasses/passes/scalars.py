"""Keeps 0-d CPU tensors from being frozen into an accelerator's graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, calls, replace
from fxpasses.graphs.nodes import CASTS, aten, value
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.scalar_to_device import scalar_to_device

_TAKE_SCALARS = (aten.copy.default, aten.fill.Tensor, aten.index_put.default, aten.masked_fill.Tensor)
_HALF = (torch.float16, torch.bfloat16)


def move_scalars(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Give the accelerator's ops their 0-d CPU operands on the device. A recording would freeze a CPU value."""
    graph = gm.graph
    moved: dict[tuple[fx.Node, torch.dtype, torch.device], fx.Node] = {}
    inputs = graph.find_nodes(op="placeholder")
    for node in calls(graph):
        result = value(node)
        if not isinstance(result, Tensor) or result.device.type == "cpu" or not nodes.is_pure(node, cuts):
            continue
        if node.target not in _TAKE_SCALARS and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        scalars = [operand for operand in node.all_input_nodes if operand in node.args and _is_cpu_scalar(operand)]
        for scalar in scalars:
            is_cast = scalar.target in CASTS and _is_cpu_scalar(scalar.args[0]) and nodes.is_pure(scalar, cuts)
            key = (scalar.all_input_nodes[0] if is_cast else scalar, value(scalar).dtype, result.device)
            if key not in moved:
                moved[key] = _move(*key, node, inputs, cuts)
            node.replace_input_with(scalar, moved[key])
        if result.dtype in _HALF and node.target not in _TAKE_SCALARS:
            if any(value(scalar).dtype not in _HALF for scalar in scalars):
                _compute_in_float(node)


def _is_cpu_scalar(operand: Any) -> bool:
    fake = value(operand) if isinstance(operand, fx.Node) else None
    return isinstance(fake, Tensor) and fake.dim() == 0 and fake.device.type == "cpu"


def _move(
    scalar: Any, dtype: torch.dtype, device: torch.device, user: fx.Node, inputs: list[fx.Node], cuts: CutSet
) -> fx.Node:
    build = NodeBuilder((inputs[-1] if scalar.op == "placeholder" else scalar).next, user)
    if scalar.target in (aten.full.default, aten.scalar_tensor.default) and nodes.is_pure(scalar, cuts):
        made = build.call(scalar.target, *scalar.args, dtype=value(scalar).dtype, device=device)
        return made if value(made).dtype == dtype else build.call(aten._to_copy.default, made, dtype=dtype)
    # The op has no fake implementation, since registering one inspects every loaded module and so slows each start.
    fake = nodes.run_fake(aten.new_empty.default, (value(scalar), []), {"dtype": dtype, "device": device})
    return build.add(scalar_to_device, (scalar, dtype, device), {}, fake)


def _compute_in_float(node: fx.Node) -> None:
    """Eager keeps a CPU operand in float32, but would round one on the device to the result's 16 bits."""
    build, result = NodeBuilder(node), value(node)

    def widen(operand: fx.Node) -> fx.Node:
        narrow = isinstance(value(operand), Tensor) and value(operand).dtype in _HALF
        return build.call(aten._to_copy.default, operand, dtype=torch.float32) if narrow else operand

    wide = build.call(node.target, *fx.map_arg(node.args, widen), **node.kwargs)  # type: ignore[arg-type, misc]
    replace(node, build.add(aten._to_copy.default, (wide,), {"dtype": result.dtype}, result))
