"""Turns whatever a user hands `compile` into an exported program."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fxpasses.compat.dynamo_backends import uncompiled
from fxpasses.compat.exported import outside_any_trace, without_constant_folding
from fxpasses.compat.interception import kept_alive
from fxpasses.compat.pytrees import tree_leaves, tree_map_only
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.errors import InputError
from fxpasses.ops.cuts import CutSet


def export(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, cuts: CutSet
) -> ExportedProgram:
    module = uncompiled(model)
    module = module if isinstance(module, nn.Module) else _as_module(module)
    is_inference = torch.is_inference_mode_enabled()  # a buffer that was made under it can be written only there
    with outside_any_trace(), torch.inference_mode(is_inference), torch.no_grad(), kept_alive(cuts.overloads):
        given = _apart((tuple(args), dict(kwargs)))
        try:
            with without_constant_folding():
                return torch.export.export(module, *given, dynamic_shapes=dynamic_shapes, strict=False)
        except RuntimeError as error:
            if found := re.match(r"Found <class '(.*)'> in output, which is not a known type", str(error)):
                raise InputError(
                    f"The model returns a {found[1]}, which torch.export cannot take apart. Leave it out, as "
                    "use_cache=False does in transformers, or register its class as a pytree node."
                ) from error
            if str(error).startswith("tolist() shouldn't be called"):
                raise InputError(
                    "The model calls tolist() on a tensor that is no argument or buffer. Register it as a buffer to "
                    "have it read on each call, or keep a Python list if it never changes."
                ) from error
            raise


def _apart(arguments: Any) -> Any:
    """Given one tensor twice, the export would read both arguments from one."""
    seen: set[int] = set()

    def own(x: Tensor) -> Tensor:
        is_new = storage_id(x) not in seen or x.layout is not torch.strided
        seen.add(storage_id(x))
        return x if is_new else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    tensors = [storage_id(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    return arguments if len(set(tensors)) == len(tensors) else tree_map_only(Tensor, own, arguments)


def _as_module(function: Callable[..., Any]) -> nn.Module:
    """A module's method keeps that module's names for its weights."""
    module = type("Function", (nn.Module,), {})()
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        module = object.__new__(type(owner))
        vars(module).update(vars(owner))
        function = _as_forward(function.__func__).__get__(module)  # type: ignore[attr-defined]
    function = _as_forward(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__signature__ = _signature(function) or _signature(call)  # type: ignore[attr-defined]
    module.forward = call
    return module


def _as_forward(function: Any) -> Any:
    """The export keeps the source lines only of functions that are named `forward`."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__.replace(co_name="forward")
    renamed = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    renamed.__kwdefaults__ = function.__kwdefaults__
    vars(renamed).update(vars(function))
    return renamed


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # it is written in C
        return None


def leading_parameters(model: Callable[..., Any]) -> list[str]:
    """Those that may be given by position."""
    model = uncompiled(model)
    signature = _signature(model.forward if isinstance(model, nn.Module) else model)
    parameters = signature.parameters.values() if signature else ()
    return [it.name for it in takewhile(lambda it: it.kind <= it.POSITIONAL_OR_KEYWORD, parameters)]


def asks_for_two(dynamic_shapes: Any) -> bool:
    """Whether the user set a least size of 2, which an exported program does not tell from setting none."""
    return any(getattr(getattr(dim, "root", dim), "min", None) == 2 for dim in tree_leaves(dynamic_shapes))


def named_cuts(split: Any) -> list[str] | None:
    """The ops that a module from `apply_partition_pass` was told to cut at. None for any other model."""
    partitions = getattr(getattr(split, "plan", None), "partitions", None)
    if not isinstance(split, fx.GraphModule) or partitions is None:
        return None
    named = {r.detail.split()[0].rstrip(":") for it in partitions for r in it.reasons if r.kind == "named"}
    called = {node.op for it in partitions if it.is_cut for node in it.nodes}  # a symbolic graph calls packets
    return sorted(named | (called & {name.rpartition(".")[0] for name in named}))
