"""Collects a program's steps, keeping each tensor as a formula for as long as that is cheaper than storing it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxpasses.codegen.ir.buffers import Buffer, span
from fxpasses.codegen.ir.index import Axis, Index, coordinates, dense_order, dense_strides, solve, unflatten
from fxpasses.codegen.ir.program import LoweredStep
from fxpasses.codegen.ir.sizes import Size, hint, normal, product
from fxpasses.codegen.ir.steps import Kernel, Origin, Store, View, loop_nest
from fxpasses.codegen.ir.values import (
    HALVES,
    TRUE,
    Apply,
    Load,
    Reduce,
    Substitution,
    Value,
    cast,
    const,
    identity,
    masked,
    unrolled,
)
from fxpasses.executable.plans import Role
from fxpasses.executable.target import Target

ElementFormula = Callable[[list[Index]], Value]

# A formula past these limits is stored, so that no expression grows without bound.
MAX_DEPTH, MAX_LOADS = 48, 24
# A formula that several ops use is stored if it does more than this.
SHARED_OPS, SHARED_LOADS = 12, 1
# A costly formula that is broadcast is stored, unless its reader is so small that a launch would cost more.
REPEATS = 1 << 16
_CHEAP = frozenset("cast add sub mul max min abs and or xor lt le eq ne where after rsqrt sqrt div".split())


class Builder:
    def __init__(self, target: Target, deterministic: bool) -> None:
        self.target, self.deterministic = target, deterministic
        self.steps: list[LoweredStep] = []
        self.ops: list[Origin] = []  # the op being lowered, after those whose formulas it has taken in
        self.name, self.position = "", 0
        self._formulas: dict[Buffer, Kernel] = {}  # read by substitution
        self._pending: dict[Buffer, Kernel] = {}  # not stored so far
        self._readers: dict[Buffer, list[Buffer]] = defaultdict(list)  # the formulas defined on each storage
        self._iterations = 0

    def begin(self, name: str, op: str) -> None:
        self.name, self.ops = name, [(op, self.position)]

    def allocate(
        self, sizes: Sequence[Size], dtype: torch.dtype, strides: Sequence[Size] | None = None, role: Role = "scratch"
    ) -> View:
        strides = dense_strides(sizes) if strides is None else strides
        buffer = Buffer(self.name, role, dtype, span(sizes, strides), sizes=tuple(sizes))
        return View(buffer, dtype, tuple(sizes), tuple(strides))

    def read(self, view: View, at: Sequence[Index], mask: Value = TRUE) -> Value:
        if view.numel == 0:
            return const(0, view.dtype)  # only a masked read or a bad index can ask for this
        kernel = self._formulas.get(view.buffer)
        if kernel is not None and self._iterations > max(2 * hint(kernel.numel), REPEATS) and is_costly(kernel):
            self.store(view)  # or each of its elements would be computed many times
            kernel = self._formulas.get(view.buffer)
        if kernel is None:
            return view.load(at, mask)
        (store,) = kernel.stores
        self.ops[-1:-1] = kernel.ops
        return masked(Substitution(solve(store.index, view.address(at)))(store.value), mask)

    def define(self, view: View, formula: ElementFormula) -> View:
        """Says what a fresh tensor holds."""
        if view.numel == 0:
            return view
        kernel = self.nest(view.sizes, lambda at: Store(view.buffer, view.address(at), cast(formula(at), view.dtype)))
        (store,) = kernel.stores
        if dense_order(store.index) is None:
            view.buffer.rewritten = True
        if view.buffer.rewritten or kernel.row or store.value.depth > MAX_DEPTH or len(kernel.loads) > MAX_LOADS:
            self.steps.append(kernel)
        else:
            self._formulas[view.buffer] = self._pending[view.buffer] = kernel
            for storage in kernel.reads:
                self._readers[storage].append(view.buffer)
        return view

    def nest(self, sizes: Sequence[Size], make: Callable[[list[Index]], Store]) -> Kernel:
        at = coordinates(sizes)
        self._iterations = hint(product(sizes))
        return loop_nest(make(at), [axis for index in at for axis in index.axes], self.ops)

    def fold(self, op: str, sizes: Sequence[Size], formula: ElementFormula, max_unroll: int | None = None) -> Value:
        """A reduction of `formula` over `sizes`, for use inside another formula."""
        axis = Axis("r", product(sizes))
        outer, self._iterations = self._iterations, self._iterations * hint(axis.extent)
        body = formula(unflatten(axis.index, sizes) if axis.extent != 0 else [axis.index] * len(sizes))
        self._iterations = outer
        if axis.extent == 0:
            return identity(op, body.dtype)
        if type(axis.extent) is int and axis.extent <= (max_unroll or self.target.max_unroll):
            return unrolled(op, axis, body)
        return Reduce(op, axis, body, body.dtype)

    def store(self, view: View) -> View:
        """Makes sure that the tensor is in memory from here on."""
        self._store(view.buffer)
        return view

    def _store(self, buffer: Buffer) -> None:
        kernel = self._pending.pop(buffer, None)
        if kernel is not None:
            self.steps.append(kernel)
            if kernel.loads or is_costly(kernel):
                del self._formulas[buffer]

    def is_pending(self, view: View) -> bool:
        return view.buffer in self._pending

    def share(self, view: View) -> None:
        """Notes that several ops will read the tensor."""
        kernel = self._pending.get(view.buffer)
        if kernel is not None:
            whole = [load for load in kernel.loads if len(load.axes) == len(kernel.axes)]
            work = sum(isinstance(node, Apply) and node.op != "cast" for node in kernel.nodes)
            if len(whole) > SHARED_LOADS or is_costly(kernel) or (kernel.loads and work > SHARED_OPS):
                self._store_narrowest(view, kernel)

    def _store_narrowest(self, view: View, kernel: Kernel) -> None:
        """Of a half-precision value that was widened, stores the half and leaves the widening to its readers."""
        (store,) = kernel.stores
        half = store.value.args[0] if isinstance(store.value, Apply) and store.value.op == "cast" else store.value
        if half is store.value or half.dtype.itemsize >= store.value.dtype.itemsize:
            self.store(view)
            return
        buffer = Buffer(view.buffer.name, "scratch", half.dtype, view.buffer.numel, sizes=view.buffer.sizes)
        self.steps.append(replace(kernel, stores=(Store(buffer, store.index, half),)))
        widened = replace(store, value=cast(Load(buffer, half.dtype, store.index, TRUE), store.value.dtype))
        self._formulas[view.buffer] = self._pending[view.buffer] = replace(kernel, stores=(widened,), ops=())

    def prepare_write(self, view: View) -> None:
        """Stores the tensor, and every formula that needs what it holds now."""
        self.store(view)
        self._formulas.pop(view.buffer, None)
        view.buffer.rewritten = True
        for buffer in self._readers.pop(view.buffer.storage, ()):
            if buffer in self._pending and view.buffer.storage in self._pending[buffer].reads:
                self._store(buffer)

    def apart(self, source: Any, written: View) -> Any:
        """The source, or a stored copy of it if writing `written` could change it."""
        if not isinstance(source, View) or source.buffer.storage is not written.buffer.storage:
            return source
        copy = self.allocate(source.sizes, source.dtype)
        return self.store(self.define(copy, lambda at: self.read(source, at)))

    def write(self, view: View, sizes: Sequence[Size], make: Callable[[list[Index]], Store]) -> None:
        """Changes a tensor in place, with one store for each element of `sizes`."""
        self.prepare_write(view)
        if 0 not in sizes:
            kernel = self.nest(sizes, make)
            self.steps.append(kernel)

    def copy_bits(self, source: Buffer, role: Role) -> Buffer:
        """Copies a whole buffer, whatever type its elements have."""
        copy = Buffer(source.name, role, source.dtype, source.numel, sizes=source.sizes)
        word = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(source.dtype.itemsize, torch.int64)
        word = source.dtype if source.dtype in (*HALVES, torch.float32) else word  # so that the copy can fuse
        count = normal(source.numel * (source.dtype.itemsize // word.itemsize))
        self.define(View(copy, word, (count,), (1,)), lambda at: Load(source, word, at[0], TRUE))
        self._store(copy)
        return copy


def is_costly(kernel: Kernel) -> bool:
    return any(isinstance(node, Apply) and node.op not in _CHEAP for node in kernel.nodes)
