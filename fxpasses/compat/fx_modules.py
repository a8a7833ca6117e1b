"""The insides of FX graphs and of modules.

Needs: A graph's code generator, a module's tables of state and hooks, and the marks that Dynamo and export leave.
Why: A split module must be called, copied and saved as its original is.
Versions: torch 2.11 to 2.16.
Probe: Each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.compat.pytrees import tree_leaves


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_marked_static(dynamo_input: fx.Node) -> bool:
    return bool(dynamo_input.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def mark_static(dynamo_input: fx.Node) -> None:
    dynamo_input.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def is_static_tensor(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter) or bool(getattr(value, "_dynamo_static_input_type", None))


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_input_check(node: fx.Node) -> bool:
    """Whether this is the call by which `ExportedProgram.module()` checks its inputs' sizes."""
    return node.op == "call_module" and node.target == "_guards_fn"


def flatten_inputs(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """One value for each placeholder, from arguments that follow the module's call signature."""
    return tree_leaves(list(inputs)) if hasattr(graph._codegen, "pytree_info") else list(inputs)


def copy_signature(source: fx.Graph, target: fx.Graph) -> None:
    target._codegen = copy.copy(source._codegen)


def share_state(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Give `target` the very parameters, buffers and children of `source`, under the same names."""
    target._parameters.update(source._parameters)
    target._buffers.update(source._buffers)
    target._non_persistent_buffers_set.update(source._non_persistent_buffers_set)
    target._modules.update(source._modules)


def attach(module: fx.GraphModule, name: str, value: object) -> None:
    """Set an attribute that `copy.deepcopy` keeps."""
    setattr(module, name, value)
    module.meta.setdefault(fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY, {})[name] = value


def own_meta(module: fx.GraphModule) -> dict[str, Any]:
    """Its `meta`, less the attributes that `attach` keeps there."""
    return {key: item for key, item in module.meta.items() if key != fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY}
