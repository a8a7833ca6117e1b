"""Notice inputs that overlap in memory otherwise than they did when the graph was traced.

A trace orders its reads and writes as if its inputs were apart. Those that it finds overlapping, it replaces with views
of their common base, at the offsets that they had. Dynamo guards on neither.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.fake_tensors import FakeTensor
from fxpasses.compat.tensor_internals import base_of, is_transformed, storage_address
from fxpasses.diagnostics.notices import runs_eagerly
from fxpasses.graphs.nodes import input_examples
from fxpasses.graphs.sources import first_line
from fxpasses.ops.spans import Check, apartness


def guarded(
    compiled: Callable[..., Any], gm: fx.GraphModule, inputs: Sequence[Any], written: Set[int] | None, static: Set[int]
) -> Callable[..., Any]:
    """`compiled`, giving way to `gm` for a call in which a written input overlaps another in a new way.

    `written` is None if tracing merged some inputs. Any input may then be a written one.
    """
    fakes = {i: fake for i, fake in enumerate(input_examples(gm, inputs)) if _is_plain(inputs[i])}
    groups = _by_storage({i: inputs[i] for i in fakes}) if written is None else []
    written = fakes.keys() if written is None else written & fakes.keys()
    # Weights are many, so those that are only read are left out if only weights and buffers are written.
    fakes = {i: fake for i, fake in fakes.items() if i in written or i not in static or not written <= static}
    numbers = [i for i, x in enumerate(inputs) if isinstance(x, int | torch.SymInt)]  # all symbolic sizes and strides
    are_apart = apartness(fakes, written, numbers, groups)
    if are_apart is None:
        return compiled
    merged = [_placement(group, inputs, fakes) for group in groups]
    first, line = min(fakes), first_line(gm.graph.nodes)

    def call(*args: Any) -> Any:
        is_trial = type(args[first]) is FakeTensor  # by DDP's optimizer
        if is_trial or ((not merged or all(holds(args) for holds in merged)) and are_apart(args)):
            return compiled(*args)
        runs_eagerly("overlapping_inputs", line)
        return gm(*args)

    return call


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not is_transformed(x)


def _by_storage(tensors: Mapping[int, Tensor]) -> list[set[int]]:
    groups: dict[int, set[int]] = defaultdict(set)
    for i, tensor in tensors.items():
        groups[storage_address(tensor)].add(i)
    return [group for group in groups.values() if len(group) > 1]


def _placement(group: Set[int], inputs: Sequence[Any], fakes: Mapping[int, Tensor]) -> Check:
    """Checks that merged inputs still share a storage, and lie in it as they did wherever the trace has no symbol."""

    def place(tensor: Tensor) -> list[Any]:
        base = base_of(tensor)
        if base is None:
            return [tensor.storage_offset(), tensor.untyped_storage().nbytes()]
        return [tensor.storage_offset(), base.storage_offset(), *base.shape, *base.stride()]

    def fixed_places(args: Sequence[Any]) -> list[list[Any]]:
        return [[n for k, n in enumerate(place(args[i])) if k not in symbolic[i]] for i in group]

    symbolic = {i: {k for k, n in enumerate(place(fakes[i])) if isinstance(n, torch.SymInt)} for i in group}
    traced = fixed_places(inputs)
    return lambda args: len({storage_address(args[i]) for i in group}) == 1 and fixed_places(args) == traced
