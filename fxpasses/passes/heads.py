"""Attention's heads: their sizes, and keys and values that the model repeats for each group of them.

Like `masks`, these run on Dynamo's graph, before a kernel is chosen.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxpasses.compat.fake_tensors import FakeTensor, python_dispatcher
from fxpasses.graphs import nodes
from fxpasses.graphs.attention import arguments_of, attention_calls, example, set_arguments
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import is_builtin

# What may stand between a copy and its reader, since it writes nothing.
_HARMLESS = "getitem expand flatten repeat_interleave reshape size slice sym_size transpose unsqueeze".split()


def share_repeated_heads(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Lets attention read them without the copy."""
    if any(map(is_builtin, cuts.overloads)):
        return  # the copy may be one of the ops to cut at
    homes = {getattr(node.target, "__module__", None) for module in nodes.graphs_of(gm) for node in module.graph.nodes}
    if "torch.nn.attention" in homes:
        return  # the graph itself says which kernels to use, so the choice that we would see is not the real one
    changed = [call for call in attention_calls(gm, cuts) if _share(call)]
    if changed:
        for module in nodes.graphs_of(gm):
            module.recompile()


def fix_head_sizes(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Generated attention needs to know a head's size and a group's, which `dynamic=True` would leave symbolic."""
    for call in attention_calls(gm, cuts):
        query, key, value = (example(arguments_of(call)[name]) for name in ("query", "key", "value"))
        if not example(call).requires_grad and query.ndim == key.ndim == 4:
            is_grouped = not nodes.equal([query.shape[1]], [key.shape[1]])
            for size in (query.shape[3], value.shape[-1], *(query.shape[1], key.shape[1]) * is_grouped):
                if not free_unbacked_symbols(size):
                    int(size)  # adds the guard


def _share(call: fx.Node) -> bool:
    arguments = arguments_of(call)
    key, value = _unrepeated(arguments["key"], call), _unrepeated(arguments["value"], call)
    if key is None or value is None or not nodes.equal(key[1].shape[:2], value[1].shape[:2]):
        return False
    if example(call).requires_grad:
        return False  # the backward would need the keys to stay as they are, and a cache does not
    fakes = example(arguments)
    operands = [x for x in fakes.values() if isinstance(x, Tensor) and x.dtype != torch.bool]
    if any(type(x) is not FakeTensor or x.dtype != example(call).dtype for x in operands):
        return False  # a tensor subclass, or autocast, which would choose the kernel for other types
    kernel = _kernel_for(fakes)
    # Not every fused kernel takes groups, and attention without one costs more than the copy.
    if kernel is None or kernel is not _kernel_for({**fakes, "key": key[1], "value": value[1], "enable_gqa": True}):
        return False
    for name, (source, fake) in {"key": key, "value": value}.items():
        if example(source) is not fake:
            with call.graph.inserting_before(call):
                source = call.graph.call_method("select", (source, 2, 0))
            source.meta["example_value"] = fake
        arguments[name] = source
    set_arguments(call, arguments | {"enable_gqa": True})
    return True


def _unrepeated(copy: fx.Node, reader: fx.Node) -> tuple[fx.Node, Tensor] | None:
    """What `copy` repeats, and that as a tensor with one head a group, if it is the same when `reader` runs."""
    if not _is_harmless(copy) or list(copy.users) != [reader] or example(copy).dim() != 4:
        return None
    source, later = copy.all_input_nodes[0], copy
    while (later := later.next) is not reader:
        if not _is_harmless(later):
            return None
    given, result = example(source), example(copy)
    if not isinstance(given, FakeTensor):
        return None
    if nodes.spelling(copy) in ("reshape", "flatten") and given.dim() == 5 and nodes.equal([given.stride(2)], [0]):
        with given.fake_mode:
            heads = given.select(2, 0)
    elif nodes.spelling(copy) == "repeat_interleave" and given.dim() == 4 and _repeats_evenly(copy):
        heads = given
    else:
        return None
    others = [[tensor.shape[dim] for dim in (0, 2, 3)] for tensor in (heads, result)]
    return (source, heads) if nodes.equal(*others) else None


def _is_harmless(node: fx.Node) -> bool:
    """Dynamo spells these as methods, and an exported program as ops."""
    is_torchs = node.op == "call_method" or node.target is operator.getitem or is_builtin(node.target)
    return is_torchs and nodes.spelling(node) in _HARMLESS


def _repeats_evenly(copy: fx.Node) -> bool:
    return type(copy.args[1] if len(copy.args) > 1 else copy.kwargs.get("repeats")) is int


def _kernel_for(fakes: dict[str, Any]) -> Any:
    """The fused op that attention on these arguments comes to, if any."""
    with fakes["query"].fake_mode, python_dispatcher(), torch.no_grad(), nodes.OpLister() as recorder:
        torch.nn.functional.scaled_dot_product_attention(**fakes)
    return next((op for op in recorder.ops if "scaled_dot_product" in op.name()), None)
