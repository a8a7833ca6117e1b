"""Writes the body of one kernel: its axes, then its reductions and products in turn, then its stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxpasses.codegen.emit import syntax
from fxpasses.codegen.emit.conversions import QuickFloats, with_quick_roundings
from fxpasses.codegen.emit.expressions import Expressions, fits
from fxpasses.codegen.emit.loops import write_loops
from fxpasses.codegen.emit.operands import Operands
from fxpasses.codegen.emit.products import write_products
from fxpasses.codegen.ir.bits import unchecked
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.factors import without_exact_roundings
from fxpasses.codegen.ir.index import Axis
from fxpasses.codegen.ir.node import find, walk
from fxpasses.codegen.ir.sizes import hint, normal, power_of_two
from fxpasses.codegen.ir.steps import Dim, Store, Tiled
from fxpasses.codegen.ir.values import (
    COMBINE,
    FLOAT8S,
    INTEGERS,
    TRUE,
    Apply,
    Load,
    Reduce,
    Scan,
    Value,
    const,
    identity,
)
from fxpasses.executable.target import Target


@dataclass(frozen=True)
class Body:
    """Lines that run one program, `pid`, and the parameters that they name."""

    lines: tuple[str, ...]
    parameters: tuple[tuple[str, str], ...]  # name and type
    arguments: tuple[Any, ...]


def can_load_early(tiled: Tiled) -> bool:
    return bool(tiled.kernel.dots or tiled.kernel.row)


def write_body(tiled: Tiled, unchanging: Set[Buffer], target: Target) -> Body:
    unchanging = unchanging if target.dependent_launch and can_load_early(tiled) else frozenset()
    out = write_loops(tiled, unchanging) if tiled.lane else _write_plain(tiled, unchanging, target.ptx)
    wait = ["gdc_wait()", "gdc_launch_dependents()"] if target.dependent_launch else []
    arguments = tuple(argument for argument, _ in out.parameters)
    return Body((*out.early, *wait, *out.lines), tuple(out.parameters.values()), arguments)


def _write_plain(tiled: Tiled, unchanging: Set[Buffer], has_ptx: bool) -> Expressions:
    kernel = tiled.kernel
    if not (kernel.dots or kernel.row) and any(load.dtype in (*INTEGERS[:4], *FLOAT8S) for load in kernel.loads):
        tiled = replace(tiled, kernel=kernel.map(unchecked).map(without_exact_roundings()).map(QuickFloats(has_ptx)))
    if has_ptx and not kernel.dots:
        tiled = replace(tiled, kernel=with_quick_roundings(tiled.kernel))
    writer = _BodyWriter(tiled, unchanging, has_ptx)
    if tiled.kernel.shares:
        writer.write_in_turns()
    else:
        writer.write("pid")
    return writer.out


class _BodyWriter:
    def __init__(self, tiled: Tiled, unchanging: Set[Buffer], has_ptx: bool) -> None:
        self.tiled, self.kernel = tiled, tiled.kernel
        places = sum(dim.place is not None for dim in tiled.dims)
        self.out = Expressions(self.kernel, 2 if self.kernel.row else places, unchanging)
        if self.kernel.dots:
            self.out = Operands(self.kernel, unchanging, has_ptx)
        self.tile = frozenset(dim.axis for dim in tiled.dims)
        self.running_sums: dict[Store, str] = {}
        self.unmade = list(self.kernel.stores)

    def write(self, program: str) -> None:
        self.out.share_out(self.tiled.dims, program)
        self.load_rows()
        passes = list(_in_passes([node for node in self.kernel.nodes if isinstance(node, Reduce)]))
        for reductions in passes:
            self.reduce(reductions, self.on_the_way() if reductions is passes[-1] else [])
        if isinstance(self.out, Operands):
            write_products(self.out, self.tiled)
        self.stores()

    def write_in_turns(self) -> None:
        """A program takes one tile after another, and adds up the columns as it goes."""
        out, kernel = self.out, self.kernel
        assert kernel.row is not None
        row = self.row(kernel.row)
        for store in kernel.stores:
            if store.shares:
                self.running_sums[store] = out.accumulator(const(0, store.value.dtype), self.tall, row)
        tiles, stages = out.size(self.tiled.tiles), self.tiled.turns_in_flight
        with out.repeating(f"for turn in tl.range(pid, {tiles}, {kernel.shares}, num_stages={stages}):"):
            self.write("turn")
        columns = Axis("columns", row.axis.extent)
        out.declare(Dim(columns, row.block, 1), None)
        for store, total in self.running_sums.items():
            pointers = f"{out.address(store.buffer, store.value.dtype, columns.index)} + pid * {columns.extent}"
            arguments = pointers, f"tl.sum({total}, 0, keep_dims=True)", out.mask([columns])
            out.statement(f"tl.store({', '.join(filter(None, arguments))})")

    def row(self, axis: Axis) -> Dim:
        whole = power_of_two(hint(axis.extent))
        return Dim(axis, whole if self.kernel.dots and fits(axis.extent, 1 << 13) else self.tiled.row_block, 1)

    @property
    def tall(self) -> Dim:
        return next(dim for dim in self.tiled.dims if dim.place == 0)

    def term(self, value: Value, axis: Axis, neutral: Value) -> str:
        """A value over a whole block of the axis, and neutral past the axis's end."""
        out = self.out
        text, mask = out(value), out.mask([axis])
        zero_filled = isinstance(value, Load) and axis in value.axes and neutral is const(0, value.dtype)
        if mask and not zero_filled:
            return f"tl.where({mask}, {text}, {out(neutral)})"
        return text if axis in value.axes else out.spread(text, value.axes, value.axes | {axis, self.tall.axis})

    # Reductions

    def load_rows(self) -> None:
        """Starts every load of a row that stays in registers. One that followed a reduction would wait for it."""
        row = self.kernel.row
        if row is not None and fits(row.extent, self.tiled.row_block):
            with self.out.across(self.row(row)):
                for load in self.kernel.loads:
                    if not any(isinstance(node, Reduce | Scan) for node in walk([load])):
                        self.out(load)

    def inner_stores(self) -> list[Store]:
        return [store for store in self.unmade if any(self.kernel.row in root.axes for root in store.roots)]

    def on_the_way(self) -> list[Store]:
        """The stores along the row, if they need no reduction's result and so no pass of their own."""
        inner, kernel = self.inner_stores(), self.kernel
        waits = any(isinstance(node, Reduce | Scan) for node in walk(root for store in inner for root in store.roots))
        needed_later = {load.buffer.storage for load in kernel.loads if kernel.row not in load.axes}
        return [] if waits or kernel.dots or not needed_later.isdisjoint(kernel.writes) else inner

    def reduce(self, reductions: Sequence[Reduce], stores: Sequence[Store]) -> None:
        out, row = self.out, self.row(reductions[0].axis)
        reductions = [reduction for reduction in reductions if reduction not in out.names]
        if fits(row.axis.extent, row.block):
            with out.across(row):
                for r in reductions:
                    out.result(r, syntax.reduction(r.op, self.term(r.body, r.axis, identity(r.op, r.dtype))))
            return
        if len(reductions) == 1 and (total := self.sum_of_exponentials(reductions[0])):
            self.running_softmax(reductions[0], total, row)
        elif reductions:
            sums = [out.accumulator(identity(r.op, r.dtype), self.tall, row) for r in reductions]
            self.unmade = [store for store in self.unmade if store not in stores]
            out.eviction = "evict_last" if self.rereads() else "evict_first"
            with out.across(row):
                for r, acc in zip(reductions, sums, strict=True):
                    term = self.term(r.body, r.axis, identity(r.op, r.dtype))
                    out.statement(f"{acc} = {syntax.operation(COMBINE[r.op], acc, term)}")
                self.store_all(stores, self.tile | {row.axis})
            for r, acc in zip(reductions, sums, strict=True):
                out.result(r, syntax.reduction(r.op, acc))

    def rereads(self) -> bool:
        return any(self.kernel.row in store.value.axes for store in self.unmade)

    def sum_of_exponentials(self, peak: Reduce) -> Reduce | None:
        if peak.op != "max" or not peak.dtype.is_floating_point:
            return None
        total = Reduce("sum", peak.axis, Apply("exp", peak.dtype, (peak.body - peak,)), peak.dtype)
        return total if total in self.kernel.nodes else None

    def running_softmax(self, peak: Reduce, total: Reduce, row: Dim) -> None:
        """Finds a maximum and the sum of exp(x - maximum) in one pass, by rescaling the sum as the maximum grows."""
        out, lowest = self.out, identity("max", peak.dtype)
        top = out.accumulator(lowest, self.tall, Dim(row.axis, 1, 1))
        acc = out.accumulator(const(0, peak.dtype), self.tall, row)
        none, block, higher, shift = out(lowest), out.fresh(), out.fresh(), out.fresh()
        out.eviction = "evict_last" if self.rereads() else "evict_first"
        with out.across(row):
            out.statement(f"{block} = {self.term(peak.body, peak.axis, lowest)}")
            out.statement(f"{higher} = {syntax.operation('max', top, syntax.reduction('max', block))}")
            out.statement(f"{shift} = tl.where({higher} == {none}, 0, {higher})")
            out.statement(f"{acc} = {acc} * libdevice.exp({top} - {shift}) + libdevice.exp({block} - {shift})")
            out.statement(f"{top} = {higher}")
        out.names[peak] = top
        out.result(total, f'tl.where({top} == {none}, float("nan"), {syntax.reduction("sum", acc)})')

    def scan(self, scan: Scan, carry: str | None) -> None:
        out, combine = self.out, COMBINE[scan.op]
        block = out.fresh()
        out.statement(f"{block} = {self.term(scan.body, scan.axis, identity(scan.op, scan.dtype))}")
        running = f"tl.cum{scan.op}({block}, 1)"
        out.result(scan, syntax.operation(combine, carry, running) if carry else running)
        if carry:
            out.statement(f"{carry} = {syntax.operation(combine, carry, syntax.reduction(scan.op, block))}")

    # Stores

    def stores(self) -> None:
        row = self.kernel.row
        inner = self.inner_stores()
        outer = [store for store in self.unmade if store not in inner]
        if row is not None and inner:
            dim = self.row(row)
            scans = find(Scan, (store.value for store in inner))
            carries = [
                None
                if fits(row.extent, dim.block)
                else self.out.accumulator(identity(s.op, s.dtype), self.tall, Dim(row, 1, 1))
                for s in scans
            ]
            # What the outer stores need is loaded before the first inner store can overwrite it.
            for store in outer:
                self.out(store.value)
            self.out.eviction = "" if fits(row.extent, dim.block) else "evict_first"
            with self.out.across(dim):
                for scan, carry in zip(scans, carries, strict=True):
                    self.scan(scan, carry)
                self.store_all(inner, self.tile | {row})
        if row is not None:
            # Triton 3.6 fails on a reduction of no loads if its result is stored before one that is computed from it.
            outer.sort(key=lambda store: -store.value.depth)
        self.store_all(outer, self.tile)

    def store_all(self, stores: Sequence[Store], axes: Set[Axis]) -> None:
        out, lines = self.out, []
        for store, *neighbours in self.side_by_side(stores):
            if neighbours:
                lines.append(self.interleaved([store, *neighbours]))
            elif store.shares:
                value, mask = out(store.value), out.mask(axes)
                lines.append(f"{self.running_sums[store]} += {f'tl.where({mask}, {value}, 0)' if mask else value}")
            else:
                lines.append(out.store(store, axes))
        # Several threads may hold one element, and all must have read it before one of them writes it.
        if any(store.buffer.storage in self.kernel.reads for store in stores):
            out.statement("tl.debug_barrier()")
        for line in lines:
            out.statement(line)

    def side_by_side(self, stores: Sequence[Store]) -> list[list[Store]]:
        """The stores one by one or, if they take turns along one run of memory as an unpacked word's do, as one."""
        if self.out.rank == len(self.tiled.dims) == 1 < (count := len(stores)) == power_of_two(count):
            first, x = stores[0], self.tiled.dims[0]
            alike = [replace(first, index=first.index + i, value=store.value) for i, store in enumerate(stores)]
            is_plain = (
                first.mask is TRUE
                and not first.accumulate
                and all(s.value.dtype == first.value.dtype != torch.bool for s in stores)
            )
            if is_plain and alike == list(stores) and first.index.terms == ((x.axis, count),):
                return [alike]
        return [[store] for store in stores]

    def interleaved(self, stores: Sequence[Store]) -> str:
        out, (x,), first = self.out, self.tiled.dims, stores[0]
        fine, start = Axis("fine", normal(x.axis.extent * len(stores))), out.starts[x.axis]
        out.declare(Dim(fine, x.block * len(stores), 0), start and f"{start} * {len(stores)}")
        tiles = [out.spread(out(store.value), store.value.axes, {x.axis}) for store in stores]
        while half := len(tiles) // 2:
            tiles = [f"tl.interleave({a}, {b})" for a, b in zip(tiles[:half], tiles[half:], strict=True)]
        pointers = out.address(first.buffer, first.value.dtype, fine.index + first.index.constant)
        return f"tl.store({', '.join(filter(None, [pointers, tiles[0], out.mask([fine])]))})"


def _in_passes(reductions: Sequence[Reduce]) -> Iterator[list[Reduce]]:
    """The reductions, grouped so that each group needs only the results of earlier groups."""
    inside = {reduction: set(find(Reduce, [reduction.body])) for reduction in reductions}
    done: set[Reduce] = set()
    while ready := [reduction for reduction in reductions if reduction not in done and inside[reduction] <= done]:
        done.update(ready)
        yield ready
