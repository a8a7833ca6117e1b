"""Keeps a tensor's strides through a write, as eager does.

Functionalization turns `x.masked_fill_(...)` into `x = x.masked_fill(...)`, whose result may be laid out otherwise.
Later results would inherit that layout, and `contiguous` or `reshape` would return their argument where eager copies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.interception import FunctionalTensor, intercepted_writes, overwrite
from fxpasses.compat.operators import OpOverload
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.graphs import nodes
from fxpasses.graphs.nodes import aten
from fxpasses.ops.facts import OpCall, is_builtin, op_facts


def keeping_strides() -> contextlib.AbstractContextManager[None]:
    return intercepted_writes(_write)


def _write(run: Callable[[], Any], op: OpOverload, args: Any, kwargs: Any) -> Any:
    if not is_builtin(op) or op_facts(op).changes_metadata:
        return run()  # a custom op writes to a copy with the same strides, and a view op is meant to change them
    written = tree_leaves(OpCall(op, args, kwargs).written())
    before = [(x, x.from_functional()) for x in written if isinstance(x, FunctionalTensor)]
    result = run()
    for x, old in before:
        new = x.from_functional()
        if _can_hold(old, new) and not nodes.same_strides(old, new):
            overwrite(x, aten.copy.default(old, new))
    return result


def _can_hold(old: Tensor, new: Tensor) -> bool:
    """An `out` argument may have been resized, and an expanded tensor may have been filled."""
    if old.layout != torch.strided or not nodes.equal(old.shape, new.shape):
        return False
    return all(nodes.equal([size], [1]) for size, stride in zip(old.shape, old.stride()) if nodes.equal([stride], [0]))
