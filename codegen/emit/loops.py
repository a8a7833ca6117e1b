"""Writes the body of a kernel of Loops, in which every Reduce and Dot is over an axis that one tile holds whole.

The rows lie along a tile's first dimension, and every other axis that is not a program's own along its second.
"""

from __future__ import annotations

from collections.abc import Set

from fxpasses.codegen.emit import syntax
from fxpasses.codegen.emit.expressions import INDENT, Expressions
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis
from fxpasses.codegen.ir.loops import Final, Loop
from fxpasses.codegen.ir.node import Node, find
from fxpasses.codegen.ir.sizes import hint, power_of_two
from fxpasses.codegen.ir.steps import Dim, Store, Tiled
from fxpasses.codegen.ir.values import Apply, Const, Dot, Load, Reduce, Substitution, Value


def write_loops(tiled: Tiled, unchanging: Set[Buffer]) -> Expressions:
    writer = _LoopWriter(tiled, unchanging)
    writer.write()
    return writer


class _LoopWriter(Expressions):
    def __init__(self, tiled: Tiled, unchanging: Set[Buffer]) -> None:
        super().__init__(tiled.kernel, 2, unchanging)
        assert tiled.lane is not None
        self.tiled, self.lane = tiled, tiled.lane
        self.turns = {loop.axis for loop in find(Loop, tiled.kernel.nodes)}
        self.open: list[tuple[Axis, list[str]]] = []  # the loops being written, outermost first
        self.written: set[Loop] = set()
        self.down = Axis(self.lane.name * 2, self.lane.extent)  # the lanes as a tile's first dimension
        self.turned = Substitution({self.lane: self.down.index})

    def write(self) -> None:
        self.share_out(self.tiled.dims, "pid")
        self.dims |= {turn: Dim(turn, 1, None) for turn in self.turns}
        self.declare(Dim(self.down, hint(self.lane.extent), 0), None)
        for axis in self.tiled.kernel.nodes:
            if isinstance(axis, Axis) and axis not in self.dims:
                self.declare(Dim(axis, power_of_two(hint(axis.extent), 16), 1), None)
        self.lines += self._stores(None)

    def _stores(self, turn: Axis | None) -> list[str]:
        """Those to make in each turn of a loop or, with None, at the end."""
        turns = {turn, *(outer for outer, _ in self.open)}

        def belongs(store: Store) -> bool:
            own = store.value.axes & self.turns
            return own <= turns and (turn is None or turn in own)

        stores = filter(belongs, self.tiled.kernel.stores)
        return [self.store(store, frozenset().union(*(root.axes for root in store.roots))) for store in stores]

    def _lines_for(self, node: Node) -> list[str]:
        return next((lines for turn, lines in reversed(self.open) if turn in node.axes), None) or super()._lines_for(
            node
        )

    def _can_be_early(self, node: Node) -> bool:
        return not isinstance(node, Dot | Reduce | Final) and super()._can_be_early(node)

    def _tile_axes(self, node: Node) -> frozenset[Axis]:
        return frozenset(axis for axis in node.axes if self.dims[axis].place is not None)

    def _text(self, node: Node) -> str:
        match node:
            case Final(loop, slot):
                self._loop_once(loop)
                return repr(loop.carried[slot])
            case Reduce(op, axis, body):
                place = self.dims[axis].place
                assert place is not None
                if self._tile_axes(node):
                    return syntax.reduction(op, self(body), place)
                return syntax.reduction(op, syntax.reduction(op, self(body), place, keep=False), 0, keep=False)
            case Dot():
                return self._dot(node, None)
            case Apply("add", _, (start, Dot() as dot)):
                return self._dot(dot, self._spread(start, dot.axes))
            case Apply("after", _, (value, _)):
                return self.spread(super()._text(node), value.axes, node.axes)
        return super()._text(node)

    def _spread(self, value: Value, axes: Set[Axis]) -> str:
        return self.spread(self(value), value.axes, axes)

    def _dot(self, dot: Dot, start: str | None) -> str:
        """Whichever axis is summed, the right operand is loaded with the lanes first, so that it is loaded once."""
        left, right = (self._operand(value, dot.axis) for value in (dot.left, self.turned(dot.right)))
        right = right if dot.axis is self.lane else f"tl.trans({right})"
        return syntax.dot(left, right, start, dot.left.dtype, dot.tiling)

    def _operand(self, value: Value, summed: Axis) -> str:
        mask = self.mask([summed])
        return f"tl.where({mask}, {self(value)}, 0)" if mask and not isinstance(value, Load) else self(value)

    def _bound(self, value: Value) -> str:
        return repr(value) if isinstance(value, Const) else f"{self(value)}.to(INDEX)"

    def _loop_once(self, loop: Loop) -> None:
        if loop in self.written:
            return
        self.written.add(loop)
        turn, names = loop.axis, [repr(each) for each in loop.carried]

        def assignment(values: tuple[Value, ...]) -> str:
            tiles = [self._spread(value, each.axes) for value, each in zip(values, loop.carried, strict=True)]
            return f"{', '.join(names)} = {', '.join(tiles)}"

        bounds = f"{self._bound(loop.first)}, {self._bound(loop.stop)}, {loop.stride}"
        header = [assignment(loop.starts), f"for {turn.name}_at in range({bounds}):"]
        body = [f"{turn.name} = tl.full([], 0, INDEX) + {turn.name}_at"]
        self.open.append((turn, body))
        self.names.update([(turn, turn.name), *zip(loop.carried, names, strict=True)])
        update = assignment(loop.updates)
        body += [*self._stores(turn), update]
        self.open.pop()
        self._lines_for(loop).extend([*header, *(INDENT + line for line in body)])
