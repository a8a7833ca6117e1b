"""Keep small CPU tensors from cutting an accelerator's graph."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from fxpasses.frontend import compat, nodes
from fxpasses.frontend.nodes import Builder, aten, value

if TYPE_CHECKING:
    from fxpasses.partition import CutSet

_LITERAL_LIMIT = 4096  # elements
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_TAKE_SCALARS = (aten.copy.default, aten.fill.Tensor, aten.index_put.default, aten.masked_fill.Tensor)
_HALF = (torch.float16, torch.bfloat16)

# One node, so that it is one cut. A fill takes the number as a kernel argument, where a copy would wait for the stream.
_library = torch.library.Library("fxpasses", "FRAGMENT")
_library.define(
    "scalar_to_device(Tensor scalar, ScalarType dtype, Device device) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)


def _fill(scalar: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), scalar.to(dtype).item(), dtype=dtype, device=device)


_library.impl("scalar_to_device", _fill, "CompositeExplicitAutograd")
scalar_to_device = torch.ops.fxpasses.scalar_to_device.default


def fold_literals(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Make what `torch.tensor(...)` spells out in its final type and place. Weights never pass through that."""
    known: dict[Any, Tensor] = {}
    for node in nodes.calls(gm.graph):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.lift_fresh_copy.default and source.op == "get_attr":
            literal = operator.attrgetter(source.target)(gm)
        elif node.target in _CASTS and source in known:
            literal = known[source]
        else:
            continue
        fake = value(node)
        if nodes.is_named(node, cuts) or type(literal) is not Tensor or literal.is_meta:
            continue
        if not (0 < literal.numel() <= _LITERAL_LIMIT and fake.layout == torch.strided and fake.is_contiguous()):
            continue
        with compat.real_tensors():
            literal = literal.to("cpu", fake.dtype).contiguous()
            elements = literal.flatten().tolist()
        build = Builder(node)
        if len(set(map(repr, elements))) == 1:  # repr tells -0.0 from 0.0
            folded = build.call(aten.full.default, list(fake.shape), elements[0], dtype=fake.dtype, device=fake.device)
        elif fake.device != value(source).device and _is_present(fake.device):
            folded = build.call(aten.clone.default, _constant(gm, build, literal, fake))
        else:
            known[node] = literal
            continue
        known[folded] = literal
        folded.meta["val"] = fake  # its views point at this storage
        nodes.replace(node, folded)


def _is_present(device: torch.device) -> bool:
    """False when a graph is traced with fake tensors for a device that this machine lacks."""
    return device.type != "meta" and torch.get_device_module(device).is_available()


def _constant(gm: fx.GraphModule, build: Builder, literal: Tensor, like: Tensor) -> fx.Node:
    name = f"_literal_{build.anchor.name}"
    with compat.real_tensors():
        gm.register_buffer(name, literal.to(like.device))
    with gm.graph.inserting_before(build.anchor):
        node = gm.graph.get_attr(name)
    node.meta["val"] = nodes.run_fake(aten.clone.default, (like,), {})
    return node


def move_scalars(graph: fx.Graph, cuts: CutSet) -> None:
    """Give the accelerator's ops their 0-d CPU operands on the device. A recording would freeze a CPU value."""
    moved: dict[tuple[fx.Node, torch.dtype, torch.device], fx.Node] = {}
    inputs = graph.find_nodes(op="placeholder")
    for node in nodes.calls(graph):
        result = value(node)
        if not isinstance(result, Tensor) or result.device.type == "cpu" or not nodes.is_pure(node, cuts):
            continue
        if node.target not in _TAKE_SCALARS and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        scalars = [operand for operand in node.all_input_nodes if operand in node.args and _is_cpu_scalar(operand)]
        for scalar in scalars:
            is_cast = scalar.target in _CASTS and _is_cpu_scalar(scalar.args[0]) and nodes.is_pure(scalar, cuts)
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
    build = Builder((inputs[-1] if scalar.op == "placeholder" else scalar).next, user)
    if scalar.target in (aten.full.default, aten.scalar_tensor.default) and nodes.is_pure(scalar, cuts):
        made = build.call(scalar.target, *scalar.args, dtype=value(scalar).dtype, device=device)
        return made if value(made).dtype == dtype else build.call(aten._to_copy.default, made, dtype=dtype)
    # The op has no fake implementation, since registering one inspects every loaded module and so slows each start.
    fake = nodes.run_fake(aten.new_empty.default, (value(scalar), []), {"dtype": dtype, "device": device})
    return build.add(scalar_to_device, (scalar, dtype, device), {}, fake)


def _compute_in_float(node: fx.Node) -> None:
    """Eager keeps a CPU operand in float32, but would round one on the device to the result's 16 bits."""
    build, result = Builder(node), value(node)

    def widen(operand: fx.Node) -> fx.Node:
        narrow = isinstance(value(operand), Tensor) and value(operand).dtype in _HALF
        return build.call(aten._to_copy.default, operand, dtype=torch.float32) if narrow else operand

    wide = build.call(node.target, *fx.map_arg(node.args, widen), **node.kwargs)  # type: ignore[arg-type, misc]
    nodes.replace(node, build.add(aten._to_copy.default, (wide,), {"dtype": result.dtype}, result))
