"""A patch: has the last word on how a joint graph becomes a forward and a backward.

Needs: torch's min-cut partitioner, its choose_saved_values_set, and the marks that it reads on nodes.
Why: A named op must run in the pass that called it, and a base is saved in the place of its views.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxpasses.compat.probing import private_apis_for

with private_apis_for("tracing"):
    from torch._functorch import partitioners
    from torch._functorch.partitioners import must_recompute
    from torch.fx.experimental.proxy_tensor import is_sym_node

__all__ = ["is_sym_node", "must_recompute"]


def in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def pin_to_its_pass(node: fx.Node) -> None:
    """Have a joint graph's node run only in the pass, forward or backward, that called it."""
    node.meta["partitioner_tag"] = "must_be_in_backward" if in_backward(node) else "must_be_in_forward"
    if not in_backward(node):
        node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def is_saved_unchecked(node: fx.Node) -> bool:
    """Whether an autograd.Function kept the tensor on its context, where eager lets it be written."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))


def min_cut_partition(
    joint: fx.GraphModule, inputs: Any, revise: Callable[[list[fx.Node]], list[fx.Node]], **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Torch's forward and backward, with `revise` having the last word on which nodes are saved."""
    choose = partitioners.choose_saved_values_set  # Dynamo's lock keeps other compilations out meanwhile
    partitioners.choose_saved_values_set = lambda *args, **named: revise(choose(*args, **named))
    try:
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    finally:
        partitioners.choose_saved_values_set = choose
