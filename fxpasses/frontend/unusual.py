"""What eager allows and a trace would get wrong: tangents, zero tensors, storages that move, sizes from data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad

from fxpasses.compat.dynamo_guards import guard_dual_level
from fxpasses.compat.symbolic_sizes import depends_on_data
from fxpasses.compat.tensor_internals import is_zero_tensor
from fxpasses.diagnostics.notices import runs_eagerly
from fxpasses.graphs import nodes
from fxpasses.graphs.sources import first_line
from fxpasses.ops.names import op_name

Function = Callable[..., Any]

# `x.data = y`, as two versions of Dynamo write it, and `x.untyped_storage().resize_(n)`.
_MOVE_MEMORY = ("set_", "aten::shallow_copy_data_", "inductor::resize_storage_bytes_")


def eager_if_it_moves_memory(gm: fx.GraphModule) -> Function | None:
    """AOTAutograd leaves these ops in the graph, among kernels that hold the old address."""
    calls = (node for module in nodes.graphs_of(gm) for node in module.graph.nodes if node.op == "call_function")
    moves = [node for node in calls if op_name(node.target).removesuffix(".default") in _MOVE_MEMORY]
    if not moves:
        return None
    line = first_line(moves)

    def call(*args: Any) -> Any:
        runs_eagerly("moved_storage", line)
        return gm(*args)

    return call


def keeping_tangents(compiled: Function, gm: fx.GraphModule) -> Function:
    """Dynamo is told to compile again inside a dual level, so only calls in there pay for the check."""
    if not guard_dual_level():
        return compiled
    line = first_line(gm.graph.nodes)

    def call(*args: Any) -> Any:
        if all(forward_ad.unpack_dual(x).tangent is None for x in args if isinstance(x, Tensor)):
            return compiled(*args)
        runs_eagerly("dual_tensor", line)
        return gm(*args)

    return call


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).zero_()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients


def filling_zero_tensors(compiled: Function, inputs: Sequence[Any]) -> Function:
    """Autograd makes zeros that have no memory. Dynamo guards on which inputs are such."""
    zeros = {i for i, x in enumerate(inputs) if isinstance(x, Tensor) and is_zero_tensor(x)}

    def call(*args: Any) -> Any:
        return compiled(*(_Filled.apply(x) if i in zeros else x for i, x in enumerate(args)))

    return call if zeros else compiled


def sparing_sizes_from_data(table: Mapping[Any, Function]) -> Mapping[Any, Function]:
    """Decompositions that leave an op whole if a size was read from data. They may branch on it, and it is a cut."""

    def decompose(rule: Function, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if depends_on_data((args, kwargs)) else rule(*args, **kwargs)

    return {op: functools.partial(decompose, rule) for op, rule in table.items()}
