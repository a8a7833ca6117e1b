"""A lowered program as bytes, from which it is made again for each range of sizes, with other hints.

Lowering may rely on the traced sizes, which Dynamo's guards vouch for. Later stages read hints only for speed.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.buffers import span
from fxpasses.codegen.ir.index import Axis, Index, weighted_sum
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.ir.sizes import Size, as_number, hint, hinted, normal, symbols_under, traced_values
from fxpasses.codegen.ir.steps import Call, Kernel, Product, View
from fxpasses.codegen.ir.values import TRUE
from fxpasses.executable.formulas import Formula, Symbols, value_at
from fxpasses.executable.literals import Opaque, callee_of, literal, resolve, unwrap
from fxpasses.ops.nests import map_leaves


@dataclass(frozen=True, eq=False)
class FrozenProgram:
    key: str  # the same for programs that are alike, in every process
    data: bytes
    opaque: tuple[Opaque, ...]  # what means nothing to another process
    traced: Mapping[str, int]
    sizes: frozenset[str]  # the symbols that the lengths of its loops depend on
    margins: tuple[Formula, ...]  # at sizes that make sense, none of these is negative

    def hints_for(self, tops: Symbols) -> dict[str, int]:
        """The tops, unless the program could not run at them, as when two lengths must fit into one buffer."""
        hints = {name: tops[name] if name in self.sizes else value for name, value in self.traced.items()}
        try:
            return hints if all(value_at(margin, hints) >= 0 for margin in self.margins) else dict(self.traced)
        except ZeroDivisionError:
            return dict(self.traced)

    def thaw(self, hints: Symbols) -> Program[LoweredStep]:
        opaque = self.opaque

        class Reader(pickle.Unpickler):
            def persistent_load(self, mark: Any) -> Any:
                return opaque[mark] if isinstance(mark, int) else hinted(mark[0], hints[mark[0]], mark[1])

        return Reader(io.BytesIO(self.data)).load()


def freeze(program: Program[LoweredStep], key: str) -> FrozenProgram:
    writer = _Writer(file := io.BytesIO())
    writer.dump(program)
    lengths = dict.fromkeys(length for step in program.steps for length in _lengths(step))
    margins = [*(length - 1 for length in lengths), *(margin for step in program.steps for margin in _margins(step))]
    met = (as_number(m) for m in dict.fromkeys(map(normal, margins)) if type(m) is not int and hint(m) >= 0)
    return FrozenProgram(key, file.getvalue(), tuple(writer.opaque), writer.traced, symbols_under(lengths), tuple(met))


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.opaque: list[Opaque] = []
        self.traced: dict[str, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is Opaque:
            self.opaque.append(value)
            return len(self.opaque) - 1
        if type(value) is sympy.Symbol and traced_values(value):
            self.traced |= traced_values(value)
            return *traced_values(value), value.assumptions0
        return None

    def reducer_override(self, value: Any) -> Any:
        """Goes through the constructors, so that nodes are interned and nothing that was derived is kept."""
        if isinstance(value, type) or not dataclasses.is_dataclass(value):
            return NotImplemented
        if isinstance(value, Index):
            return weighted_sum, (value.children, [weight for _, weight in value.terms], value.constant)
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        if isinstance(value, Call):
            arguments = map_leaves(lambda x: x if isinstance(x, View | sympy.Basic) else literal(x), fields[1:3])
            return _call, (callee_of(value.target), arguments, *fields[3:])
        return type(value), fields


def _call(callee: Any, arguments: Any, *rest: Any) -> Call:
    args, kwargs = map_leaves(unwrap, arguments)
    return Call(resolve(callee), args, kwargs, *rest)


def _lengths(step: LoweredStep) -> list[Size]:
    if isinstance(step, Kernel):
        return [node.extent for node in (*step.axes, *step.nodes) if isinstance(node, Axis)]
    if isinstance(step, Attention):
        return [axis.extent for axis in (*step.batch, *step.repeats, step.rows, step.columns)]
    return [*step.a.sizes, *step.b.sizes] if isinstance(step, Product) else []


def _margins(step: LoweredStep) -> Iterator[Size]:
    """Strides keep their signs, and accesses stay inside their buffers."""
    if isinstance(step, Product):
        for view in step.views:
            yield view.buffer.nbytes - (view.offset + span(view.sizes, view.strides)) * view.dtype.itemsize
            yield view.offset
    elif isinstance(step, Kernel | Attention):
        for index in (node for node in step.nodes if isinstance(node, Index)):
            yield from (weight if hint(weight) >= 0 else -weight - 1 for _, weight in index.terms)
        stores = step.stores if isinstance(step, Kernel) else ()
        accesses = [(load, load.dtype) for load in step.loads] + [(store, store.value.dtype) for store in stores]
        for access, dtype in accesses:
            low, high = access.index.low, access.index.high
            if access.mask is TRUE and low is not None and high is not None:
                yield from (low, access.buffer.nbytes - (high + 1) * dtype.itemsize)
