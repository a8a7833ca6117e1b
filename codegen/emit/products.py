"""Writes the inner loop of a kernel's products."""

from __future__ import annotations

from collections.abc import Sequence

from fxpasses.codegen.emit import syntax
from fxpasses.codegen.emit.expressions import fits
from fxpasses.codegen.emit.operands import Operands, widened
from fxpasses.codegen.emit.unpacking import unpacked
from fxpasses.codegen.ir.index import Axis, constant
from fxpasses.codegen.ir.node import find
from fxpasses.codegen.ir.sizes import power_of_two, quotient
from fxpasses.codegen.ir.steps import Dim, Tiled
from fxpasses.codegen.ir.tiling import FEW_USES, Tiling
from fxpasses.codegen.ir.values import Dot, Indirect, Load, Substitution, Value, const

_CACHE_LINE = 128


def write_products(out: Operands, tiled: Tiled) -> None:
    assert tiled.tiling is not None
    write = _multiply_and_add if tiled.tiling.block_m == 1 else _on_the_matrix_unit
    write(out, tiled.kernel.dots, tiled.tiling, tiled.dims)


def _multiply_and_add(out: Operands, dots: Sequence[Dot], tiling: Tiling, dims: Sequence[Dim]) -> None:
    """A product of one row, which is bound by memory and has no use for the matrix unit."""
    tall, axis = dims[-1], dots[0].axis
    axis = axis if tiling.run == 1 else Axis("run", quotient(axis.extent, tiling.run))
    k = Dim(axis, tiling.block_k // tiling.run, 1)
    looped = not fits(axis.extent, k.block)
    sums = [out.accumulator(const(0, dot.dtype), tall, k) if looped else out.fresh() for dot in dots]
    if looped:
        _prefetch(out, dots, tiling)

    def term(value: Value, is_zero_filled: bool) -> str:
        text, mask = out(value), out.mask([axis])
        if mask and not (is_zero_filled and axis in value.axes):
            return f"tl.where({mask}, {text}, 0)"
        return text if axis in value.axes else out.spread(text, value.axes, value.axes | {axis, tall.axis})

    out.eviction = "evict_first"
    with out.across(k):
        if tiling.run > 1:
            terms = [term(total, False) for total in out.run_sums(dots, tall.axis, axis, tiling.run)]
        else:
            terms = [
                " * ".join(term(widened(x, dot), isinstance(x, Load)) for x in (dot.left, dot.right)) for dot in dots
            ]
        for acc, text in zip(sums, terms, strict=True):
            out.statement(f"{acc} {'+=' if looped else '='} {text}")
    out.eviction = ""
    for dot, acc in zip(dots, sums, strict=True):
        out.result(dot, syntax.reduction("sum", acc))


def _on_the_matrix_unit(out: Operands, dots: Sequence[Dot], tiling: Tiling, dims: Sequence[Dim]) -> None:
    (n, m), k = dims[-2:], dots[0].axis
    across, down = Dim(k, tiling.block_k, 1), Dim(Axis("kk", k.extent), tiling.block_k, 0)
    turned = Substitution({k: down.axis.index})
    sums = [out.accumulator(const(0, dot.dtype), m, n) for dot in dots]
    _prefetch(out, dots, tiling)
    is_few, by_rows = n.block <= FEW_USES, {}
    with out.across(across, down):
        for dot, acc in zip(dots, sums, strict=True):
            rest, factor = out.without_factor(dot.left, across) if is_few else (dot.left, None)
            if is_few and (words := unpacked(out, rest, across, m, tiling.warps)):
                left, right = words.tile(tiling.warps), words.reordered(dot.right, n)
            else:
                if words := unpacked(out, dot.left, m, across, tiling.warps):
                    by_rows[acc], factor = words, None
                left = words.tile(tiling.warps) if words else out.tile(rest, m, across, k)
                right = out.tile(turned(dot.right), down, n, down.axis)
            product = syntax.dot(left, right, None if factor else acc, dot.left.dtype, tiling)
            out.statement(f"{acc} += {product} * {out(factor)}" if factor else f"{acc} = {product}")
    for acc, words in by_rows.items():
        out.statement(f"{acc} = {words.restored(acc, n)}")
    out.names.update(zip(dots, sums, strict=True))


def _prefetch(out: Operands, dots: Sequence[Dot], tiling: Tiling) -> None:
    """Starts to fetch the first weights that the loop will need, while the kernel before is still running."""
    k = dots[0].axis
    for load in find(Load, dots) if type(k.extent) is int else ():
        if load.buffer.storage not in out.unchanging or k not in load.axes or find(Indirect, [load]):
            continue
        if not load.axes - {k} <= out.dims.keys() or len(find(Load, [load])) > 1:
            continue
        sides = [place for axis in load.axes - {k} if (place := out.dims[axis].place) is not None]
        step = _CACHE_LINE // load.dtype.itemsize
        for per_element in (1, 2, 4, 8, 16) if len(sides) == 1 else ():  # the numbers that are packed in one
            count = min(tiling.prefetch, k.extent) // (step * per_element)
            line = Axis("line", power_of_two(count + 1) // 2)
            if count and Substitution({k: line.index * (step * per_element)})(load.index).stride(line) == step:
                line = Axis(out.fresh("line"), line.extent)
                out.declare(Dim(line, line.extent, 1 - sides[0]), None)
                if isinstance(ahead := Substitution({k: line.index * (step * per_element)})(load), Load):
                    pointers, mask = out.address(load.buffer, load.dtype, ahead.index), out.mask(ahead.axes, ahead.mask)
                    safe = out.address(load.buffer, load.dtype, constant(0))
                    out.early.append(
                        f"prelude.prefetch({f'tl.where({mask}, {pointers}, {safe})' if mask else pointers})"
                    )
                break
