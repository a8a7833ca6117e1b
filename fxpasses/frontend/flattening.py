"""An exported program as one flat graph, whose weights are inputs, and the Interface that says how to call it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from fxpasses.compat.exported import outside_any_trace, wrap_with_autocast, wrap_with_set_grad_enabled
from fxpasses.compat.fx_modules import is_static_tensor
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.compat.symbolic_sizes import is_symbolic
from fxpasses.compat.tensor_internals import is_wrapper, storage_id
from fxpasses.errors import InputError
from fxpasses.executable.definition import TensorType
from fxpasses.executable.interface import Interface, Weight
from fxpasses.executable.layouts import Layout
from fxpasses.executable.structure import LEAF, Nest, nest_of
from fxpasses.frontend.dimensions import conditions_of, dimensions_of, operand_type, varies
from fxpasses.graphs.nodes import aten, value


@dataclass(frozen=True)
class FlatProgram:
    gm: fx.GraphModule
    interface: Interface
    weights: list[Tensor]
    ranges: Mapping[Any, Any]  # of the symbols in the graph's fake values


def flatten(program: ExportedProgram, parameters: Sequence[str] = (), from_two: bool = False) -> FlatProgram:
    """`parameters` may be given by position, even if the example named them. See `dimensions_of` for `from_two`."""
    with outside_any_trace():
        if any(isinstance(x, Tensor) and x.layout is torch.strided and is_wrapper(x) for x in program.parameters()):
            program = program.run_decompositions({})  # which takes torchao's weights apart into plain tensors
        module = program.module(check_guards=False)
    given = module.graph.find_nodes(op="placeholder")
    operands = [node for node in given if _is_operand(node)]
    weights = _weights_of(module)

    inputs, outputs = program.call_spec
    leaves = (LEAF if node in operands else Nest("constant", value=_constant(node)) for node in given)
    by_position, by_name = nest_of(inputs, leaves).children
    signature: Any = program.module_call_graph[0].signature
    count = len(by_position.children)
    names = (signature.forward_arg_names or [f"arg_{i}" for i in range(count)])[:count]
    arguments = dict(zip([*names, *by_name.keys], [*by_position.children, *by_name.children], strict=True))
    leading = list(takewhile(arguments.__contains__, parameters))
    positional = leading if leading[:count] == names else names
    # The graph's operands follow the arguments' order.
    leaves_in = {name: len(list(nest.paths(name))) for name, nest in arguments.items()}
    owners = dict(zip(operands, (name for name, n in leaves_in.items() for _ in range(n)), strict=True))
    arguments = {name: arguments[name] for name in (*positional, *arguments)}
    ordered = sorted(operands, key=lambda node: list(arguments).index(owners[node]))
    gm, returned = _flat_graph(module, ordered, weights)

    dimensions = dimensions_of(value(ordered), program.range_constraints, from_two)
    types = tuple(operand_type(value(node)) for node in ordered)
    tensors = [operator.attrgetter(str(nodes[0].target))(module) for nodes in weights]
    kept = set(program.state_dict)
    aliases = [tuple(str(node.target) for node in nodes) for nodes in weights]
    described = tuple(Weight(it, _type_of(x), not kept.isdisjoint(it)) for it, x in zip(aliases, tensors))
    devices = [it.device for it in (*types, *(it.type for it in described)) if isinstance(it, TensorType)]
    devices += [fake.device for node in gm.graph.nodes if isinstance(fake := value(node), Tensor)]
    examples = dict(zip(given, tree_leaves(program.example_inputs)))
    interface = Interface(
        device=max(set(devices) or {torch.device("cpu")}, key=lambda it: (it.type != "cpu", devices.count(it))),
        arguments=arguments,
        positional=len(positional),
        operands=types,
        steady=tuple(i for i, node in enumerate(ordered) if is_static_tensor(examples.get(node))),
        weights=described,
        dimensions=dimensions,
        conditions=conditions_of(program, value(given), [*names, *by_name.keys]),
        result=nest_of(outputs, (LEAF if isinstance(x, fx.Node) else Nest("constant", value=x) for x in returned)),
    )
    return FlatProgram(gm, interface, tensors, program.range_constraints)


def _is_operand(node: fx.Node) -> bool:
    fake = value(node)
    if isinstance(fake, Tensor):
        _require_plain(fake, f"The argument {node.name}")
    elif not isinstance(fake, torch.SymInt | None | int | float | str):
        raise InputError(f"The argument {node.name} is a {type(fake).__name__}. Pass tensors, or use torch.compile.")
    return isinstance(fake, Tensor) or varies(fake)


def _constant(node: fx.Node) -> Any:
    return int(fake) if is_symbolic(fake := value(node)) else fake


def _require_plain(tensor: Any, what: str) -> None:
    is_plain = isinstance(tensor, Tensor) and tensor.layout is torch.strided and not tensor.is_nested
    is_wrapped = is_plain and hasattr(tensor, "__tensor_flatten__")
    if not is_plain or is_wrapped or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise InputError(
            f"{what} is no plain tensor: it is sparse, nested, quantized, conjugated or wrapped, or another kind of "
            "object. Hand over the plain tensors inside it, or use torch.compile."
        )


def _type_of(tensor: Tensor) -> TensorType:
    return TensorType(tensor.device, Layout(tensor.dtype, tuple(tensor.shape), tensor.stride()))


def _weights_of(module: fx.GraphModule) -> list[list[fx.Node]]:
    """The nodes of each distinct tensor that the graph reads."""
    found: dict[Any, list[fx.Node]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        weight = operator.attrgetter(node.target)(module)
        if isinstance(weight, Tensor) and weight.layout is torch.strided:
            place = storage_id(weight), weight.storage_offset(), _type_of(weight)
            found.setdefault(place, []).append(node)
        if node.users and not isinstance(weight, fx.GraphModule):
            _require_plain(weight, f"The weight {node.target}")
    return [nodes for nodes in found.values() if any(node.users for node in nodes)]


def _flat_graph(
    module: fx.GraphModule, operands: Sequence[fx.Node], weights: Sequence[Sequence[fx.Node]]
) -> tuple[fx.GraphModule, list[Any]]:
    """Also gives the results with the constants among them, which the graph leaves out."""
    graph, root = fx.Graph(), torch.nn.Module()
    copies: dict[fx.Node, Any] = {node: _constant(node) for node in module.graph.nodes if _is_fixed(node)}
    for nodes in (*([node] for node in operands), *weights):
        placeholder = graph.create_node("placeholder", nodes[0].name, name=nodes[0].name)
        placeholder.target, placeholder.meta["val"] = placeholder.name, value(nodes[0])
        copies |= dict.fromkeys(nodes, placeholder)

    def inline(source: fx.GraphModule) -> Any:
        for node in source.graph.nodes:
            if node in copies or (node.op == "get_attr" and not node.users):
                continue
            args: Any = fx.map_arg(node.args, copies.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                copies[node] = operator.attrgetter(node.target)(source)
            elif (start := _body_position(node)) is not None:
                copies.update(zip(args[start].graph.find_nodes(op="placeholder"), args[start + 1 :], strict=True))
                copies[node] = inline(args[start])
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                copies[node] = args[0][args[1]]
            elif node.target in (aten.detach_.default, aten._assert_tensor_metadata.default):
                copies[node] = args[0]  # there are no gradients, and the metadata is that of another device
            else:
                copies[node] = new = graph.node_copy(node, argument)
                new.meta = {"val": value(args[0]) if node.target is aten.copy_.default else None, **node.meta}

    def argument(node: fx.Node) -> Any:
        if isinstance(copies[node], fx.GraphModule):
            root.add_module(name := f"subgraph_{len(list(root.children()))}", copy_of(copies[node]))
            copies[node] = graph.create_node("get_attr", name)
        return copies[node]

    returned = list(inline(module))
    results = [x for x in returned if isinstance(x, fx.Node)]
    graph.output(tuple(results or graph.find_nodes(op="placeholder")[:1]))  # torch 2.11 cannot store one with none
    return fx.GraphModule(root, graph), returned


def _is_fixed(node: fx.Node) -> bool:
    return node.op == "placeholder" and not _is_operand(node)


def _body_position(node: fx.Node) -> int | None:
    """Where a wrapper that changes nothing has its body: one that sets grad mode, or one that turns autocast off."""
    if node.target is wrap_with_set_grad_enabled:
        return 1
    return 4 if node.target is wrap_with_autocast and not node.args[2] else None


def copy_of(gm: fx.GraphModule) -> fx.GraphModule:
    """With graphs of its own, whose nodes share their fake values with the originals."""
    root = torch.nn.Module()
    for name, child in gm.named_children():
        root.add_module(name, copy_of(child))  # type: ignore[arg-type]
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    return fx.GraphModule(root, graph)
