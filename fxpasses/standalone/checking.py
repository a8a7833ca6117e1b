"""Holds a call's arguments to what the program was compiled for. Each fault is named before anything runs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpasses.errors import InputError
from fxpasses.executable.definition import TensorType
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.interface import Dimension, Interface, all_hold
from fxpasses.executable.structure import describe

_AGAIN = "or compile again for it"


def operands_of(interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    names = interface.arguments
    given = dict(zip(names, args), **kwargs)
    if len(args) > interface.positional or len(given) != len(args) + len(kwargs) or given.keys() != names.keys():
        wanted = [*names][: interface.positional] + [f"{name}=..." for name in [*names][interface.positional :]]
        got = ", ".join([f"{len(args)} by position", *(f"{name}=..." for name in kwargs)])
        raise InputError(f"The model was compiled for the arguments ({', '.join(wanted)}), and got {got}.")
    leaves: list[Any] = []
    for name, nest in names.items():
        nest.flatten(given[name], name, leaves)
    return leaves


def checked_sizes(interface: Interface, operands: Sequence[Any]) -> dict[str, int]:
    """The value of each dimension, once the operands have passed every check but that of their strides."""
    paths = interface.paths
    for path, expected, operand in zip(paths, interface.operands, operands, strict=True):
        if isinstance(expected, TensorType):
            _check_kind(path, expected, operand)
        elif type(operand) is not int:
            raise InputError(f"{path} must be an int, and is {describe(operand)}.")
    sizes = {it.name: it.read(operands) for it in interface.dimensions}
    for it in interface.dimensions:
        if not it.allows(sizes[it.name]):
            low, high = (None if end is None else end * it.scale + it.shift for end in (it.low, it.high))
            bounds = f"at least {low}" if high is None else f"from {low} to {high}" if low else f"at most {high}"
            size = operands[it.operand] if it.dim is None else operands[it.operand].size(it.dim)
            raise InputError(
                f"{_place(it, paths)} is {size}, which is out of range: it must be {bounds}. "
                "Pad or split the input, or compile with a wider Dim."
            )
    for path, expected, operand in zip(paths, interface.operands, operands):
        wanted = (
            list(expected.layout.at(sizes).sizes) if isinstance(expected, TensorType) else value_at(expected, sizes)
        )
        if (found := list(operand.shape) if isinstance(operand, Tensor) else operand) != wanted:
            general = list(expected.layout.sizes) if isinstance(expected, TensorType) else expected
            raise InputError(
                f"{path} must have the size {general}{_legend(interface, str(general), sizes)}, and has {found}. "
                "To let a size vary, compile with dynamic_shapes."
            )
    for condition in interface.conditions:
        if not all_hold([condition], sizes):
            raise InputError(
                f"These sizes are out of range: the exported program holds only if {condition}"
                f"{_legend(interface, condition.text, sizes)}. Pad the input, or export it at such sizes."
            )
    return sizes


def _check_kind(path: str, expected: TensorType, operand: Any) -> None:
    layout = expected.layout
    if not isinstance(operand, Tensor) or operand.layout is not torch.strided or operand.is_nested:
        raise InputError(f"{path} must be a dense tensor, and is {describe(operand)}.")
    if operand.dtype is not layout.dtype:
        raise InputError(f"{path} must be {layout.dtype}, and is {operand.dtype}. Cast it, {_AGAIN}.")
    if operand.device != expected.device:
        raise InputError(f"{path} must be on {expected.device}, and is on {operand.device}. Move it, {_AGAIN}.")
    if operand.dim() != len(layout.sizes):
        raise InputError(f"{path} must have the size {list(layout.sizes)}, and has {list(operand.shape)}.")
    if operand.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{path} needs a gradient, but fxpasses.compile is for inference. Detach it, or call under "
            'torch.no_grad(). To train, use torch.compile(model, backend="fxpasses").'
        )


def _place(it: Dimension, paths: Sequence[str]) -> str:
    return paths[it.operand] + ("" if it.dim is None else f".shape[{it.dim}]")


def _legend(interface: Interface, text: str, sizes: Symbols) -> str:
    used = (it for it in interface.dimensions if it.name in re.findall(r"\w+", text))
    legend = " and ".join(f"{it.name} is {sizes[it.name]} by {_place(it, interface.paths)}" for it in used)
    return f", where {legend}" if legend else ""
