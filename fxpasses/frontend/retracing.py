"""Makes a flat program look as Dynamo's graphs do, for one device and for the sizes that behave like some example."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxpasses.compat.exported import guards_so_far, new_symbol
from fxpasses.compat.fake_tensors import FakeTensorMode, faking, python_dispatcher, real_tensors
from fxpasses.compat.fx_modules import mark_static
from fxpasses.compat.symbolic_sizes import bounds_of, expression_of, has_unbacked_symbols
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.diagnostics.wording import first_line_of
from fxpasses.errors import FormatError, InputError
from fxpasses.executable.definition import TensorType
from fxpasses.executable.formulas import Formula, Symbols, value_at
from fxpasses.executable.interface import Interface, Result
from fxpasses.executable.layouts import Layout
from fxpasses.frontend.dimensions import number_of, varies
from fxpasses.frontend.flattening import copy_of
from fxpasses.frontend.moving import move
from fxpasses.graphs import nodes
from fxpasses.graphs.attention import example
from fxpasses.graphs.nodes import aten
from fxpasses.graphs.sources import first_line

_KEPT_META = ("stack_trace", "nn_module_stack", "custom")


class Retracing:
    """The graph takes the dimensions, the operands and the weights. A size of 0 or 1 is compiled in, as Dynamo does."""

    def __init__(
        self,
        gm: fx.GraphModule,
        interface: Interface,
        weights: Sequence[Tensor],
        device: torch.device,
        sizes: Symbols,
        mode: FakeTensorMode,
    ) -> None:
        self.gm, self.interface, self.sizes, self.mode = copy_of(gm), interface.moved_to(device), sizes, mode
        counted = {name for it in interface.operands if isinstance(it, TensorType) for name in _symbols(it)}
        self.symbols: dict[str, Any] = dict(sizes)
        for it in interface.dimensions:
            low = max(it.low or 2, 2) if it.name in counted else it.low
            if low is None or low <= sizes[it.name] and low != it.high:
                self.symbols[it.name] = new_symbol(mode, it.name, sizes[it.name], low, it.high)
        self.originals = {name: expression_of(number) for name, number in self.symbols.items() if varies(number)}
        move(self.gm, interface.device, device)
        self._spell_out_literals(weights)
        self._flatten_lstm_states()
        graph = self.gm.graph
        with graph.inserting_before(next(iter(graph.nodes))):
            for i in range(len(sizes)):
                graph.placeholder(f"dimension_{i}")
        self.results = self._without_views_of_inputs(self._propagate())
        for module in nodes.graphs_of(self.gm):
            module.recompile()

    def inputs(self) -> list[Any]:
        def fake(it: Any) -> Any:
            if not isinstance(it, TensorType):
                return value_at(it, self.symbols)
            dtype, sizes, strides, *_ = it.layout.at(self.symbols)
            return torch.empty_strided(sizes, strides, dtype=dtype, device=it.device)

        interface = self.interface
        with self.mode:
            given = [*interface.operands, *(it.type for it in interface.weights)]
            return [*(self.symbols[it.name] for it in interface.dimensions), *map(fake, given)]

    def guards(self) -> tuple[Formula, ...]:
        """All that tracing has assumed so far. If some of it is no plain arithmetic, only these very sizes pass."""
        found = [Formula(f"{name} == {size}") for name, size in self.sizes.items()]
        assumed = guards_so_far(self.mode)
        for name, symbol in self.originals.items():
            now = expression_of(self.symbols[name])
            low, high = bounds_of(self.symbols[name]) if now is symbol else (None, None)
            assumed += [sympy.Eq(symbol, now, evaluate=False)] * (now is not symbol)
            assumed += [kind(symbol, end) for kind, end in ((sympy.Ge, low), (sympy.Le, high)) if end is not None]
        with contextlib.suppress(FormatError):
            general = [number_of(self._renamed(it)) for it in assumed if it.free_symbols]
            if all(isinstance(it, Formula) and it.symbols <= self.sizes.keys() for it in general):
                fixed = [it for it in found if not it.symbols <= self.originals.keys()]
                return tuple(dict.fromkeys([*fixed, *general]))  # type: ignore[list-item]
        return tuple(found)

    def _renamed(self, expression: Any) -> Any:
        return expression.xreplace(
            {symbol: sympy.Symbol(name, integer=True) for name, symbol in self.originals.items()}
        )

    def _spell_out_literals(self, weights: Sequence[Tensor]) -> None:
        """The export made a weight of each `torch.tensor(...)`. Those that passes can fold are calls again."""
        graph, first = self.gm.graph, len(self.interface.operands)
        for node, it, weight in zip(graph.find_nodes(op="placeholder")[first:], self.interface.weights, weights):
            users = [user for user in node.users if user.target is aten.lift_fresh_copy.default]
            if not users or weight.is_meta or not 0 < weight.numel() <= nodes.LITERAL_LIMIT:
                continue
            with real_tensors():
                data, elements = weight.tolist(), weight.flatten().tolist()
            is_uniform = len(set(map(repr, elements))) == 1
            for user in users if is_uniform or it.type.device.type == "cpu" else ():
                user.kwargs = {"dtype": weight.dtype, "device": it.type.device}
                if it.type.device.type == "cpu":
                    user.target, user.args = torch.tensor, (data,)
                else:  # `torch.tensor` would start the device's driver
                    user.target, user.args = aten.full.default, (list(weight.shape), elements[0])

    def _flatten_lstm_states(self) -> None:
        """Where torch 2.11 takes an LSTM apart, its last states gain a dimension."""
        graph = self.gm.graph
        for lstm in graph.find_nodes(op="call_function", target=aten.lstm.input):
            for state in [user for user in lstm.users if user.args[1] != 0]:
                with graph.inserting_after(state):
                    flat = graph.call_function(aten.flatten.using_ints, (state, 0, -3))
                state.replace_all_uses_with(flat, lambda user: user is not flat)  # noqa: B023

    def _propagate(self) -> list[Any]:
        """Gives every node its fake value, and returns those of the inputs."""
        inputs, graph = self.inputs(), self.gm.graph
        layouts = [(x.shape, x.stride()) if isinstance(x, Tensor) else () for x in inputs]
        for module in nodes.graphs_of(self.gm):
            for node in module.graph.nodes:
                node.meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        for i, node in enumerate(graph.find_nodes(op="placeholder"), -len(self.sizes)):
            if i in self.interface.steady or i >= len(self.interface.operands):
                mark_static(node)
        with faking(self.mode), python_dispatcher():
            _Propagation(self.gm, self.sizes).run(*inputs)
        for node, x, layout in zip(graph.find_nodes(op="placeholder"), inputs, layouts):
            if layout and not (nodes.equal(x.shape, layout[0]) and nodes.equal(x.stride(), layout[1])):
                raise InputError(
                    f"The program changes the sizes or strides of {node.name} in place, at {first_line(node.users)}. "
                    "Take a view of it instead."
                )
        return inputs

    def _without_views_of_inputs(self, inputs: Sequence[Any]) -> tuple[Result, ...]:
        """A trace would return a view of the input's new value, and not of the caller's memory."""
        owners = {storage_id(x): i for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        graph, output = self.gm.graph, self.gm.graph.output_node()
        kept: list[fx.Node] = []
        results: list[Result] = []
        for node in output.args[0]:  # type: ignore[union-attr]
            fake = example(node)
            owner = owners.get(storage_id(fake)) if isinstance(fake, Tensor) else None
            if owner is not None and not has_unbacked_symbols(fake):
                results.append((owner, None if fake is inputs[owner] else self._layout(fake)))
                continue
            if owner is not None:
                with graph.inserting_before(output):
                    node = graph.call_function(aten.clone.default, (node,))
            results.append(len(kept))
            kept.append(node)  # type: ignore[arg-type]
        output.args = (tuple(kept),)
        return tuple(results)

    def _layout(self, fake: Tensor) -> Layout:
        def number(n: Any) -> Any:
            return number_of(self._renamed(expression_of(n))) if varies(n) else int(n)

        sizes, strides = tuple(map(number, fake.shape)), tuple(map(number, fake.stride()))
        offset = number(fake.storage_offset() * fake.itemsize)
        return Layout(fake.dtype, sizes, strides, offset, fake.is_conj(), fake.is_neg())


class _Propagation(fx.Interpreter):
    def __init__(self, gm: fx.GraphModule, sizes: Symbols) -> None:
        super().__init__(gm)
        self.sizes, self.extra_traceback = sizes, False

    def run_node(self, n: fx.Node) -> Any:
        try:
            result = super().run_node(n)
        except (RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError) as error:
            sizes = f" at the sizes {dict(self.sizes)}" if self.sizes else ""
            cause = first_line_of(error)
            raise InputError(f"The program fails{sizes}, in {n.target} ({first_line([n])}): {cause}") from error
        if n.op not in ("output", "get_attr"):
            n.meta["example_value"] = result
        return result


def _symbols(it: TensorType) -> Iterator[str]:
    return (name for size in it.layout.sizes if isinstance(size, Formula) for name in size.symbols)
