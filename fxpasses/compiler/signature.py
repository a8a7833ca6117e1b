"""An Executable's inputs, outputs and symbols, read from a graph's fake values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence, Set
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxpasses.codegen.ir.sizes import as_number, distance_of, size_of, traced_values
from fxpasses.compat.symbolic_sizes import bounds_of, has_symbolic_sizes, has_unbacked_symbols, is_symbolic
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.compiler.boundary import Boundary
from fxpasses.errors import CompileError, FormatError
from fxpasses.executable.definition import Input, Output, Symbol, TensorType
from fxpasses.executable.layouts import Layout
from fxpasses.graphs.nodes import value
from fxpasses.ops.nests import leaves


class Signature:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.nodes = graph, graph.find_nodes(op="placeholder")
        self.symbols: dict[str, Symbol] = {}
        self.first_input: dict[int, int] = {}  # by storage
        for i, node in enumerate(self.nodes):
            if isinstance(fake := node.meta.get("val"), Tensor):
                self.first_input.setdefault(storage_id(fake), i)
            for read, dim, number in _numbers(fake):
                if not isinstance(number, torch.SymInt) or not isinstance(size := size_of(number), sympy.Symbol):
                    continue
                for name, traced in traced_values(size).items():
                    if name not in self.symbols:
                        example = None if has_unbacked_symbols(number) else traced
                        self.symbols[name] = Symbol(name, i, read, dim, *bounds_of(number), example, False)

    def with_needs(self, needed: Set[str]) -> tuple[Symbol, ...]:
        if missing := needed - self.symbols.keys():
            raise CompileError(f"no input of the graph gives the value of {', '.join(sorted(missing))}")
        return tuple(dataclasses.replace(symbol, needed=name in needed) for name, symbol in self.symbols.items())

    def inputs(self, boundary: Boundary, written: Set[str]) -> tuple[Input, ...]:
        def described(i: int, node: fx.Node) -> Input:
            fake = node.meta.get("val")
            role: Any = "weight" if i in boundary.static else "saved" if i in boundary.saved else "argument"
            first = self._input_under(fake)
            facts = node.name in written, None if first == i else first, i in boundary.expendable
            return Input(node.name, self.type_of(fake), role, *facts)

        return tuple(described(i, node) for i, node in enumerate(self.nodes))

    def outputs(self, values: Sequence[int]) -> tuple[Output, ...]:
        fakes = [value(result) for result in leaves(self.graph.output_node().args)]
        return tuple(
            Output(n, self.type_of(fake), self._input_under(fake)) for n, fake in zip(values, fakes, strict=True)
        )

    def type_of(self, fake: Any) -> TensorType | None:
        """None unless it is a strided tensor whose sizes the inputs give."""
        if not isinstance(fake, Tensor) or fake.layout != torch.strided or fake.is_nested:
            return None
        if not symbols_in(fake).keys() <= self.symbols.keys():
            return None
        sizes = tuple(map(size_of, fake.shape))
        try:
            numbers = tuple(map(as_number, sizes)), tuple(as_number(distance_of(n, sizes)) for n in fake.stride())
        except FormatError:  # as for a jagged size, which is no number
            return None
        return TensorType(fake.device, Layout(fake.dtype, *numbers, 0, fake.is_conj(), fake.is_neg()))

    def _input_under(self, fake: Any) -> int | None:
        return self.first_input.get(storage_id(fake)) if isinstance(fake, Tensor) else None


def _numbers(fake: Any) -> list[tuple[Any, int, Any]]:
    """Its symbolic numbers, each with how it is read."""
    if not isinstance(fake, Tensor):
        return [("value", 0, fake)] if is_symbolic(fake) else []
    if fake.layout != torch.strided or not has_symbolic_sizes(fake):
        return []
    return [(read, *entry) for read in ("size", "stride") for entry in enumerate(getattr(fake, read)())]


def symbols_in(fakes: Any) -> dict[str, int]:
    """The symbols in the sizes, strides and numbers of fake values, with their values when they were traced."""
    numbers = {size_of(number) for fake in leaves(fakes) for _, _, number in _numbers(fake)}
    return {name: traced for number in numbers for name, traced in traced_values(number).items()}


def symbols_of(graph: fx.Graph) -> dict[str, int]:
    return symbols_in([node.meta.get("val") for node in graph.nodes])
