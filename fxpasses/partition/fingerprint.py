"""A hash of a partition's structure: equal hashes mean that two submodules can stand in for each other."""

from __future__ import annotations

import functools
import hashlib
import struct
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.compat.fx_modules import has_hooks
from fxpasses.compat.higher_order_ops import triton_kernel_identity
from fxpasses.compat.operators import HigherOrderOperator, OpOverload, OpOverloadPacket, schema
from fxpasses.compat.symbolic_sizes import SYMBOLS, expression_of
from fxpasses.graphs.nodes import attribute
from fxpasses.ops.names import op_name
from fxpasses.ops.tables import TRITON_WRAPPERS
from fxpasses.partition.calls import hop_name
from fxpasses.partition.facts import UNKNOWN, Facts, is_subgraph

_BY_REPR = (int, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_PROCESS = uuid.uuid4().hex


def fingerprint(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Any, sharing: Sequence[int], facts: Facts
) -> str:
    """`sharing` gives, for each input, the position of the first one with the same storage."""
    names = {node: f"%{position}" for position, node in enumerate((*inputs, *nodes))}
    with_offsets = any(_uses_absolute_offset(node, facts) for node in nodes)

    def encode(argument: Any) -> str:
        if isinstance(argument, fx.Node):
            return names[argument] if argument in names else _module(attribute(argument), facts)
        return _constant(argument, encode)

    lines = [_layout(facts.value(node), with_offsets) for node in inputs]
    lines.append(repr(list(sharing)))
    for node in nodes:
        # The result's dtype stands for settings that no argument shows, such as the default dtype.
        dtype = getattr(facts.value(node), "dtype", "")
        keywords = encode(node.kwargs) if node.kwargs else ""
        lines.append(f"{_callee(node, facts)}({','.join(map(encode, node.args))}){keywords}{dtype}")
    lines.append(encode(outputs))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def size_text(size: Any) -> int | str:
    """A size as a number, or as its expression if it is symbolic."""
    if isinstance(size, int):
        return size
    expression = expression_of(size)
    return int(expression) if getattr(expression, "is_Integer", False) else _expression_text(expression)


@functools.lru_cache(maxsize=4096)
def _expression_text(expression: Any) -> str:
    return str(expression)  # sympy prints slowly


def _constant(value: Any, encode: Any) -> str:
    if isinstance(value, _BY_REPR):
        return repr(value)
    if isinstance(value, float):
        return "f" + struct.pack(">d", value).hex()
    if isinstance(value, (tuple, list)):
        items = ",".join(map(encode, value))
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key!r}:{encode(item)}" for key, item in value.items()) + "}"
    if isinstance(value, complex):
        return f"complex{encode((value.real, value.imag))}"
    if isinstance(value, slice):
        return f"slice{encode((value.start, value.stop, value.step))}"
    if isinstance(value, SYMBOLS):
        return f"{type(value).__name__}({size_text(value)})"
    if isinstance(value, OpOverload):
        return _schema_text(value)
    if isinstance(value, (OpOverloadPacket, HigherOrderOperator)):
        return op_name(value)
    qualified = getattr(value, "__qualname__", "<")
    if callable(value) and "<" not in qualified and not hasattr(value, "__func__"):
        return f"{op_name(value)}:{qualified}"
    return f"{_PROCESS}:{id(value)}"  # nothing names it, so it equals only itself


def _literal(value: Any) -> str:
    return _constant(value, _literal)


@functools.cache
def _schema_text(op: OpOverload) -> str:
    return str(schema(op))


def _callee(node: fx.Node, facts: Facts) -> str:
    if isinstance(node.target, OpOverload):
        return _schema_text(node.target)
    if node.op == "call_module":
        return _module(attribute(node), facts)
    if node.op == "get_attr":  # only inside a body
        return _module(attribute(node), facts) if is_subgraph(node) else _literal(attribute(node))
    if hop_name(node) in TRITON_WRAPPERS:
        return _literal((node.target, *triton_kernel_identity(node.kwargs)))
    return _literal(node.target)


def _module(module: torch.nn.Module, facts: Facts) -> str:
    """A module's own weights count as inputs do: by their layout, not their values."""
    if isinstance(module, fx.GraphModule):
        inputs = module.graph.find_nodes(op="placeholder")
        nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
        return fingerprint(nodes, inputs, module.graph.output_node().args, (), facts)
    settings = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    state = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    layouts = [(name, _layout(tensor, False)) for name, tensor in state]
    children = [(name, _module(child, facts)) for name, child in module.named_children()]
    return _literal((type(module), settings, layouts, children, module if has_hooks(module) else None))


def _layout(value: Any, with_offset: bool) -> str:
    if isinstance(value, (tuple, list)):
        return f"({','.join(_layout(item, with_offset) for item in value)})"
    if value is UNKNOWN:
        return "?"
    if not isinstance(value, torch.Tensor):
        return _literal(value) if isinstance(value, (*_BY_REPR, float, *SYMBOLS)) else "object"
    if value.layout is not torch.strided or value.is_nested:
        return f"{value.dtype} {value.device} {value.layout}"
    sizes = [size_text(size) for size in (*value.shape, *value.stride(), value.storage_offset() if with_offset else 0)]
    return f"{value.dtype} {value.device} {sizes} {value.is_conj()} {value.is_neg()}"


def _uses_absolute_offset(node: fx.Node, facts: Facts) -> bool:
    for call in facts.calls(node):
        if call.facts.name.endswith("storage_offset"):
            return True
        if "storage_offset" in call.facts.positions and call.argument("storage_offset") is not None:
            return True
    return bool(node.kwargs) and any(key.endswith("_storage_offset") for key in node.kwargs)
