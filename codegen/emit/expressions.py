"""Writes indices and values as lines of Triton, each once and as far out of its loop as it can go."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fxpasses.codegen.emit import syntax
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, Div, Index, Mod
from fxpasses.codegen.ir.node import Node
from fxpasses.codegen.ir.sizes import Size, ceil_div, factor, quotient
from fxpasses.codegen.ir.steps import Dim, Kernel, Store
from fxpasses.codegen.ir.values import FALSE, TRUE, Apply, Below, Const, Indirect, Load, Position, Scalar, Value

INDENT = "    "


class Pointer(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int  # in bytes, a multiple of 16


class Expressions:
    """The lines and the parameters of one kernel body.

    Lines in `early` need nothing that an earlier kernel writes, so they can run before it has finished.
    """

    def __init__(self, kernel: Kernel, rank: int, unchanging: Set[Buffer]) -> None:
        self.rank, self.unchanging = rank, unchanging
        self.early: list[str] = []
        self.lines: list[str] = []
        self.parameters: dict[Any, tuple[str, str]] = {}  # for each argument, its parameter's name and type
        self.names: dict[Node, str] = {}
        self.dims: dict[Axis, Dim] = {}
        self.starts: dict[Axis, str | None] = {}
        self.eviction = ""  # a cache hint for the loads that vary along both dimensions of the tile
        self._is_early: set[Node] = set()
        self._loop: list[str] = []
        self._loop_axes: frozenset[Axis] = frozenset()
        self._count = 0
        self._bases = _bases(kernel)

    # Places for lines

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, line: str) -> None:
        (self._loop if self._loop_axes else self.lines).append(line)

    def accumulator(self, start: Const, *dims: Dim) -> str:
        name = self.fresh("acc")
        self.lines.append(f"{name} = {syntax.filled(start, str([dim.block for dim in dims]))}")
        return name

    def result(self, node: Value, text: str) -> None:
        name = self.names[node] = self.fresh()
        self.statement(f"{name} = {text}")

    def _lines_for(self, node: Node) -> list[str]:
        if not node.axes.isdisjoint(self._loop_axes):
            return self._loop
        return self.early if node in self._is_early else self.lines

    def declare(self, dim: Dim, start: str | None) -> None:
        """Gives an axis its values in this program, or in this turn of the loop."""
        axis = dim.axis
        self.dims[axis], self.names[axis], self.starts[axis] = dim, axis.name, start
        terms = [start] if start else []
        if not self._is_scalar(axis):
            places = [":" if place == dim.place else "None" for place in range(self.rank_of([axis]))]
            subscript = f"[{', '.join(places)}]" if len(places) > 1 else ""
            terms.append(f"tl.arange(0, {dim.block}){subscript}.to(INDEX)")
        if axis not in self._loop_axes:
            self._is_early.add(axis)
        lines = self._lines_for(axis)
        lines.append(f"{axis.name} = {' + '.join(terms) or 'tl.full([], 0, INDEX)'}")
        if self._is_ragged(axis):
            lines.append(f"{axis.name}_in = {axis.name} < {self.size(axis.extent)}")

    def share_out(self, dims: Sequence[Dim], program: str) -> None:
        """Gives each axis its values from the program's number."""
        for dim in reversed(dims):
            count = ceil_div(dim.axis.extent, dim.block)
            if count == 1:
                self.declare(dim, None)
                continue
            mine = program
            if dim is not dims[0]:
                mine, program = (f"{program} {op} {self.size(count)}" for op in ("%", "//"))
            self.declare(dim, mine if dim.block == 1 else f"{mine} * {dim.block}")

    @contextmanager
    def across(self, *dims: Dim) -> Iterator[None]:
        """Runs what is written inside over the whole of one reduced axis, in a loop if that is longer than a block."""
        extent, block = dims[0].axis.extent, dims[0].block
        if fits(extent, block):
            for dim in dims:
                if dim.axis not in self.names:
                    self.declare(dim, None)
            yield
            return
        self._loop, self._loop_axes = [], frozenset(dim.axis for dim in dims)
        for dim in dims:
            self.declare(dim, "start")
        yield
        self.lines.append(f"for start in range(0, {self.size(extent)}, {block}):")
        self.lines += [INDENT + line for line in self._loop]
        self.names = {node: name for node, name in self.names.items() if node.axes.isdisjoint(self._loop_axes)}
        self._loop_axes = frozenset()

    @contextmanager
    def repeating(self, header: str) -> Iterator[None]:
        """Puts all that is written inside into a loop, after which none of it has a name."""
        before, self.lines = self.lines, []
        yield
        self.lines = [*before, header, *(INDENT + line for line in (*self.early, *self.lines))]
        self.early, self.names, self._is_early = [], {}, set()

    # Shapes and masks

    def _is_scalar(self, axis: Axis) -> bool:
        """A program's only row is a scalar: as a tile, each thread would load what depends on it many times over."""
        dim = self.dims[axis]
        return dim.place is None or (self.rank, dim.place, dim.block) == (2, 0, 1)

    def _is_ragged(self, axis: Axis) -> bool:
        return quotient(axis.extent, self.dims[axis].block) is None

    def rank_of(self, axes: Iterable[Axis]) -> int:
        return self.rank

    def shape(self, axes: Collection[Axis]) -> str:
        blocks = {self.dims[axis].place: self.dims[axis].block for axis in axes}
        return str([blocks.get(place, 1) for place in range(self.rank_of(axes))])

    def spread(self, text: str, has: Set[Axis], needs: Set[Axis]) -> str:
        """Broadcasts an expression that varies along `has` to the tile of `needs`."""
        complete = all(map(self._is_scalar, needs - has))
        return text if complete else f"tl.broadcast_to({text}, {self.shape(needs)})"

    def store(self, store: Store, axes: Set[Axis]) -> str:
        """The statement that makes a store over the tile of these axes."""
        value = self(store.value) + (".to(tl.uint8)" if store.value.dtype == torch.bool else "")
        arguments = ", ".join(filter(None, [self._destination(store, axes), value, self.mask(axes, store.mask)]))
        return f'tl.atomic_add({arguments}, sem="relaxed")' if store.accumulate else f"tl.store({arguments})"

    def _destination(self, store: Store, axes: Set[Axis]) -> str:
        """The pointers of a store. They are a tile even if no axis is, since a reduction's result always is one."""
        pointers = self.address(store.buffer, store.value.dtype, store.index)
        if all(map(self._is_scalar, axes)):
            return f"tl.broadcast_to({pointers}, {self.shape(axes)})"
        return self.spread(pointers, store.index.axes, axes)

    def mask(self, axes: Iterable[Axis], condition: Value = TRUE) -> str:
        """Where the lanes of a tile exist, or "" if all do."""
        terms = sorted(f"{axis.name}_in" for axis in axes if self._is_ragged(axis))
        return " & ".join(terms + ([] if condition is TRUE else [self(condition)]))

    # Parameters

    def _parameter(self, argument: Any, prefix: str, kind: str) -> str:
        key = argument, kind
        return self.parameters.setdefault(key, (f"{prefix}{len(self.parameters)}", kind))[0]

    def size(self, size: Size) -> str:
        if type(size) is int:
            return str(size)
        # The factor stays in the text, where the compiler sees that it keeps accesses aligned.
        multiple, rest = factor(size)
        name = self._parameter(rest, "s", "index")
        return name if multiple == 1 else f"({multiple} * {name})"

    def base(self, buffer: Buffer, dtype: torch.dtype, index: Index) -> tuple[str, Index]:
        """A pointer, and the index from there."""
        base, kind = self._bases.get((buffer, dtype), 0), "*" + syntax.TYPES[dtype][1]
        return self._parameter(Pointer(buffer, dtype, base * dtype.itemsize), "p", kind), index - base

    def address(self, buffer: Buffer, dtype: torch.dtype, index: Index) -> str:
        pointer, rest = self.base(buffer, dtype, index)
        offset = self(rest)
        if rest in self._is_early:
            self._is_early.add(index)
        return pointer if offset == "0" else f"{pointer} + {offset}"

    # Expressions

    def __call__(self, node: Node) -> str:
        name = self.names.get(node)
        if name is None:
            text = self._text(node)
            if self._can_be_early(node):
                self._is_early.add(node)
            if isinstance(node, Index) or text.isidentifier():
                name = text
            else:
                name = self.fresh("v" if isinstance(node, Value) else "i")
                self._lines_for(node).append(f"{name} = {text}")
            self.names[node] = name
        return name

    def _can_be_early(self, node: Node) -> bool:
        if isinstance(node, Indirect) or (isinstance(node, Apply) and node.dtype != torch.bool):
            return False  # arithmetic waits, so that early loads take as few registers as they can
        if isinstance(node, Load) and node.buffer.storage not in self.unchanging:
            return False
        return all(child in self._is_early or child is TRUE for child in node.children)

    def _text(self, node: Node) -> str:
        match node:
            case Index(constant, terms):
                parts = [self(atom) if c == 1 else f"{self(atom)} * {self.size(c)}" for atom, c in terms]
                parts += [self.size(constant)] if constant != 0 or not terms else []
                return parts[0] if len(parts) == 1 and " " not in parts[0] else f"({' + '.join(parts)})"
            case Div(of, by) if of.never_negative:
                return f"{self(of)} // {self.size(by)}"
            case Div(of, by):
                return f"({self(of)} - prelude.floor_mod({self(of)}, {self.size(by)})) // {self.size(by)}"
            case Mod(of, by):
                form = "{} % {}" if of.never_negative else "prelude.floor_mod({}, {})"
                return form.format(self(of), self.size(by))
            case Indirect():
                return self._checked(node)
            case Const():
                return syntax.filled(node)
            case Scalar(expression, dtype):
                return self._parameter(expression, "c", syntax.TYPES[dtype][1])
            case Position(index):
                return f"{self(index)}.to(tl.int64)"
            case Below(index, bound):
                return f"{self(index)} < {self.size(bound)}"
            case Load():
                return self._load(node)
            case Apply("cast", dtype, (source,)):
                return syntax.converted(self(source), dtype)
            case Apply("as_float", dtype, (bits,)):
                return f"{self(bits)}.to({syntax.type_name(dtype)}, bitcast=True)"
            case Apply(op, _, args):
                return syntax.operation(op, *map(self, args))
        raise AssertionError(f"{type(node).__name__} was not written before its use")

    def _load(self, load: Load) -> str:
        pointer = self.spread(self.address(load.buffer, load.dtype, load.index), load.index.axes, load.axes)
        mask = self.mask(load.axes, load.mask)
        text = f"tl.load({pointer}" + (f", {mask}, {syntax.zero(load.dtype)}" if mask else "")
        if self.eviction and {self.dims[axis].place for axis in load.axes} >= {0, 1}:
            text += f', eviction_policy="{self.eviction}"'
        return text + (") != 0" if load.dtype == torch.bool else ")")

    def _checked(self, node: Indirect) -> str:
        """A bad index stops the kernel. It also becomes 0, since other threads run on for a moment."""
        value, valid, lines = self(node.value), self.fresh("ok"), self._lines_for(node)
        lines.append(f"{valid} = ({value} >= 0) & ({value} < {self.size(node.bound)})")
        if node.mask is not FALSE:
            mask = self.mask(node.axes, node.mask)
            lines.append(f'tl.device_assert({valid}{f" | ~({mask})" if mask else ""}, "index out of range")')
        return f"tl.where({valid}, {value}, 0).to(INDEX)"


def fits(extent: Size, block: int) -> bool:
    return type(extent) is int and extent <= block


def _bases(kernel: Kernel) -> dict[tuple[Buffer, torch.dtype], int]:
    """The part of each buffer's offsets that moves into its pointer, so that kernels on two slices are one kernel."""
    accesses = [(load.buffer, load.dtype, load.index) for load in kernel.loads]
    accesses += [(store.buffer, store.value.dtype, store.index) for store in kernel.stores]
    bases: dict[tuple[Buffer, torch.dtype], int] = {}
    for buffer, dtype, index in accesses:
        base = max(index.constant, 0) // 16 * 16 if type(index.constant) is int else 0
        bases[buffer, dtype] = min(base, bases.get((buffer, dtype), base))
    return bases
