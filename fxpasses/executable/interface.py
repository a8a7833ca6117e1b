"""What an exported program takes and gives. Its JSON is part of the saved file's format, and so never changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fxpasses.executable.definition import TensorType
from fxpasses.executable.formulas import Formula, Number, Symbols, symbols_used, value_at
from fxpasses.executable.layouts import Layout
from fxpasses.executable.structure import Nest

# One of a graph's outputs by its position, or else an input by its position: as it is, or seen in this layout.
Result = int | tuple[int, Layout | None]


@dataclass(frozen=True)
class Dimension:
    """A symbol of the caller's choosing. The size or the int that it is read from is `scale` times it, plus `shift`."""

    name: str
    operand: int
    dim: int | None  # None if the operand is an int
    low: int | None  # None is no bound
    high: int | None
    example: int
    scale: int = 1
    shift: int = 0

    def read(self, operands: Sequence[Any]) -> int:
        operand = operands[self.operand]
        return ((operand if self.dim is None else operand.size(self.dim)) - self.shift) // self.scale

    def allows(self, value: int) -> bool:
        return (self.low is None or self.low <= value) and (self.high is None or value <= self.high)


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]  # several if it is tied
    type: TensorType
    in_state_dict: bool  # the others are constants, and buffers that are not persistent


@dataclass(frozen=True, eq=False)
class Interface:
    """The graph takes the operands, which are the leaves of the arguments, and then the weights."""

    device: torch.device  # where most of it was when it was exported
    arguments: Mapping[str, Nest]  # by name. The first `positional` of them may be given without it.
    positional: int
    operands: tuple[TensorType | Number, ...]
    steady: tuple[int, ...]  # the operands that seldom move, as parameters that are passed in
    weights: tuple[Weight, ...]
    dimensions: tuple[Dimension, ...]
    conditions: tuple[Formula, ...]  # what else the export assumed of the dimensions
    result: Nest

    @property
    def example(self) -> dict[str, int]:
        return {it.name: it.example for it in self.dimensions}

    @cached_property
    def paths(self) -> list[str]:
        return [path for name, nest in self.arguments.items() for path in nest.paths(name)]

    def allows(self, sizes: Symbols) -> bool:
        return all(it.allows(sizes[it.name]) for it in self.dimensions) and all_hold(self.conditions, sizes)

    def moved_to(self, device: torch.device) -> Interface:
        """Tensors that were on another device than the main one stay there."""

        def moved(it: Any) -> Any:
            return replace(it, device=device) if isinstance(it, TensorType) and it.device == self.device else it

        weights = tuple(replace(it, type=moved(it.type)) for it in self.weights)
        return replace(self, device=device, operands=tuple(map(moved, self.operands)), weights=weights)

    def to_json(self) -> dict[str, Any]:
        return {
            "device": str(self.device),
            "arguments": {name: nest.to_json() for name, nest in self.arguments.items()},
            "positional": self.positional,
            "operands": [_type_json(it) if isinstance(it, TensorType) else _number_json(it) for it in self.operands],
            "steady": self.steady,
            "weights": [
                {"names": it.names, "in_state_dict": it.in_state_dict, **_type_json(it.type)} for it in self.weights
            ],
            "dimensions": [asdict(it) for it in self.dimensions],
            "conditions": [it.text for it in self.conditions],
            "result": self.result.to_json(),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Interface:
        found = cls(
            torch.device(data["device"]),
            {name: Nest.from_json(nest) for name, nest in data["arguments"].items()},
            int(data["positional"]),
            tuple(_type(it) if isinstance(it, dict) else _number(it) for it in data["operands"]),
            tuple(data["steady"]),
            tuple(Weight(tuple(it["names"]), _type(it), it["in_state_dict"]) for it in data["weights"]),
            tuple(Dimension(**it) for it in data["dimensions"]),
            tuple(map(Formula, data["conditions"])),
            Nest.from_json(data["result"]),
        )
        numbers = [it.layout if isinstance(it, TensorType) else it for it in (*found.operands, *found.conditions)]
        fixed = (n for it in found.weights for n in (*it.type.layout.sizes, *it.type.layout.strides))
        if symbols_used(numbers) - found.example.keys() or not all(type(n) is int for n in fixed):
            raise ValueError("a size has an unknown symbol")
        for it in found.dimensions:
            source = found.operands[it.operand]
            dims = range(len(source.layout.sizes)) if isinstance(source, TensorType) else [None]
            if it.dim not in dims or it.scale < 1:
                raise ValueError(f"{it.name} cannot be read")
        if len(found.paths) != len(found.operands) or not found.allows(found.example):
            raise ValueError("the arguments disagree with their sizes")
        return found


def all_hold(conditions: Sequence[Formula], sizes: Symbols) -> bool:
    try:
        return all(value_at(condition, sizes) for condition in conditions)
    except ZeroDivisionError:
        return False


def _number_json(number: Number) -> int | str:
    return number if isinstance(number, int) else number.text


def _number(data: Any) -> Number:
    if type(data) is int and data < 0:
        raise ValueError(f"{data} is no size")
    return data if type(data) is int else Formula(data)


def _type_json(it: TensorType) -> dict[str, Any]:
    dtype, sizes, strides, *_ = it.layout
    numbers = {"sizes": list(map(_number_json, sizes)), "strides": list(map(_number_json, strides))}
    return {"device": str(it.device), "dtype": str(dtype).removeprefix("torch."), **numbers}


def _type(data: Mapping[str, Any]) -> TensorType:
    dtype, sizes, strides = vars(torch).get(data["dtype"]), data["sizes"], data["strides"]
    if not isinstance(dtype, torch.dtype) or len(sizes) != len(strides):
        raise ValueError(f"{data['dtype']!r} {sizes} is no tensor's type")
    layout = Layout(dtype, tuple(map(_number, sizes)), tuple(map(_number, strides)))
    return TensorType(torch.device(data["device"]), layout)
