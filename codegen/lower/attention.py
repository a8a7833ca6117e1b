"""Finds attention in a lowered program: calls of the library's, and two products with a softmax between them.

Each becomes an Attention step that remembers what it stands in for, so that the library stays a choice.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fxpasses.codegen.ir.attention import (
    ATTENTION_DTYPES,
    UNTILED,
    Attention,
    Softmax,
    Sum,
    feature_axis,
    fits_a_program,
)
from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis, Index, finer_axes, index_of, with_split
from fxpasses.codegen.ir.masks import simplified
from fxpasses.codegen.ir.node import Rewriter, find
from fxpasses.codegen.ir.program import LoweredStep, Program, without_dead_steps
from fxpasses.codegen.ir.sizes import hint, quotient
from fxpasses.codegen.ir.steps import Call, Kernel, Product, View
from fxpasses.codegen.ir.values import (
    TRUE,
    Apply,
    Const,
    Dot,
    Indirect,
    Load,
    Reduce,
    Substitution,
    Value,
    below,
    cast,
    const,
    where,
)
from fxpasses.codegen.lower.builder import is_costly
from fxpasses.codegen.lower.rules import broadcast, number
from fxpasses.codegen.lower.stored import Definitions, element
from fxpasses.compat.operators import OpOverload
from fxpasses.ops.facts import OpCall, op_facts
from fxpasses.ops.names import op_name
from fxpasses.ops.tables import FUSED_ATTENTION

_MOST_MASK_NODES = 64
_LOWEST_OFFSET = torch.finfo(torch.float32).min * math.log(2)


def find_attention(program: Program[LoweredStep]) -> Program[LoweredStep]:
    steps = without_dead_steps(program.steps)
    definitions = Definitions(steps)
    found: dict[LoweredStep, Attention | None] = {}
    for now, step in enumerate(steps):
        if isinstance(step, Product):
            found[step] = _Finder(definitions, now).written_out(step)
        elif isinstance(step, Call) and isinstance(step.target, OpOverload):
            if op_facts(step.target).name in FUSED_ATTENTION:
                found[step] = _Finder(definitions, now).library_call(step)
    return program.with_steps(found.get(step) or step for step in steps) if any(found.values()) else program


class _Finder:
    def __init__(self, definitions: Definitions, now: int) -> None:
        self.definitions, self.now = definitions, now

    def operand(self, view: View, at: list[Index]) -> Value:
        """Read where it was copied from, as keys are that a model repeats for each head of a group."""

        def is_copy(kernel: Kernel) -> bool:
            source = kernel.stores[0].value
            return isinstance(source, Load) and source.mask is TRUE and not find(Indirect, [source])

        load = view.load(at)
        source = self.definitions.inlined(load, self.now, is_copy)
        return source if isinstance(source, Load) and 1 in (step for _, step in source.index.terms) else load

    def library_call(self, call: Call) -> Attention | None:
        given = OpCall(call.target, call.args, call.kwargs).by_name()
        q, k, v, bias = given["query"], given["key"], given["value"], given.get("attn_bias") or given.get("attn_mask")
        out, *others = call.results
        if out is None or call.random or any(view and self.definitions.readers[view.buffer] for view in others):
            return None  # dropout draws the library's own numbers, and the library's backward needs its statistics
        if any(len(view.sizes) != 4 or view.dtype != out.dtype or view.negated for view in (q, k, v)):
            return None
        group = quotient(q.sizes[1], k.sizes[1])
        if group is None or k.sizes[:3] != v.sizes[:3] or k.sizes[0] != q.sizes[0] or not _can_hold(q, v):
            return None
        if given["is_causal"] and q.sizes[2] != k.sizes[2] and call.target.__name__.endswith("flash_attention.default"):
            return None  # this kernel alone aligns its diagonal with the last key
        axes = Axis("b", q.sizes[0]), Axis("h", k.sizes[1]), Axis("g", group)
        b, h, g = map(index_of, axes)
        m, n, d, e = Axis("m", q.sizes[2]), Axis("n", k.sizes[2]), feature_axis(q.sizes[3]), feature_axis(v.sizes[3])
        row, column = [b, h * group + g, m.index], [b, h, n.index]
        product = Dot(d, self.operand(q, [*row, d.index]), self.operand(k, [*column, d.index]), UNTILED)
        score = product * number(q.sizes[3] ** -0.5 if given["scale"] is None else given["scale"], torch.float32)
        if bias is not None:
            if not bias.dtype.is_floating_point or bias.negated:
                return None
            added = self.definitions.inlined(bias.load(broadcast(bias, [*row, n.index])), self.now, _is_cheap)
            is_on_cpu = "for_cpu" in op_name(call.target)
            score = score + cast(added if is_on_cpu else _overflowing(added), torch.float32)
        total = Sum(score, self.operand(v, [*column, e.index]), e, out.load([*row, e.index]))
        shown = below(n.index - m.index, 1) if given["is_causal"] else TRUE
        batch = tuple(axis for axis in axes if axis.extent != 1)
        step = Attention("sdpa", batch, m, n, (total,), call.ops, Softmax(), shown, library=call)
        return _tidied(step)

    def written_out(self, second: Product) -> Attention | None:
        if not _is_plain(second) or (region := self.region_behind(second.a.buffer)) is None:
            return None
        first, kernels = region
        if first.out.sizes != second.a.sizes or first.a.dtype != second.a.dtype or not _can_hold(first.a, second.b):
            return None
        z, m, n = (Axis(name, size) for name, size in zip("bmn", second.a.sizes, strict=True))
        b, d, e = index_of(z), feature_axis(first.a.sizes[2]), feature_axis(second.b.sizes[2])

        def inlined(value: Value) -> Value:
            return self.definitions.inlined(value, self.now, lambda k: not k.row if k in kernels else _is_cheap(k))

        parts = _softmax_parts(inlined(second.a.load([b, m.index, n.index])))
        if parts is None:
            return None
        score, peak, total = parts
        terms = [self.term_of(load, op, n) for load, op in ((peak, "max"), (total, "sum"))]
        if terms[0] is None or terms[1] is None:
            return None
        raw: Value = first.out.load([b, m.index, n.index])
        product: Value = Dot(
            d, self.operand(first.a, [b, m.index, d.index]), self.operand(first.b, [b, d.index, n.index]), UNTILED
        )
        product = self.definitions.inlined(first.finish(product, [b, m.index, n.index]), self.now, _is_cheap)
        values, out = self.operand(second.b, [b, n.index, e.index]), second.out.load([b, m.index, e.index])
        # The claims ride along as further sums, so that the batch is split in them too before they are compared.
        claims = [inlined(terms[0]), inlined(terms[1]), Apply("exp", score.dtype, (score - peak,)), raw, product]
        sums = tuple(Sum(value, values, e, out) for value in (score, *claims))
        ops = tuple(dict.fromkeys([*first.ops, *(op for kernel in kernels for op in kernel.ops), *second.ops]))
        step = _split_batch(
            Attention("softmax", (z,) * (z.extent != 1), m, n, sums, ops, Softmax(True), library=second)
        )
        score, of_peak, of_total, exponential, raw, product = (each.weight for each in step.sums)
        score = Rewriter(known={raw: product})(score) if (score, exponential) == (of_peak, of_total) else raw
        made = first.writes.union(*(kernel.writes for kernel in kernels))
        if any(load.buffer in made for load in find(Load, [score])) or not find(Dot, [score]):
            return None
        return _tidied(replace(step, sums=(replace(step.sums[0], weight=score),)))

    def region_behind(self, weights: Buffer) -> tuple[Product, list[Kernel]] | None:
        """The one product that the weights come from and the kernels between, if nothing else reads their results."""
        definitions, behind = self.definitions, self.sources(weights)
        products = [i for i in behind if isinstance(definitions.steps[i], Product)]
        first = definitions.steps[max(products)] if products else None
        if not isinstance(first, Product):
            return None
        inside, made = [max(products)], set(first.writes)
        for i in sorted(behind):
            if not made.isdisjoint(definitions.steps[i].reads):
                inside.append(i)
                made |= definitions.steps[i].writes
        if any(b.role != "scratch" or not set(definitions.readers[b]) <= {*inside, self.now} for b in made):
            return None
        return first, [step for i in inside if isinstance(step := definitions.steps[i], Kernel)]

    def sources(self, buffer: Buffer) -> set[int]:
        """The steps behind a buffer, as far back as products, or as the few kernels that a softmax takes."""
        found: set[int] = set()
        level = [buffer]
        for _ in range(8):
            steps = {b: step for b in level if (step := self.definitions.writer(b, self.now))}
            found.update(
                self.definitions.writers[b][0] for b, step in steps.items() if isinstance(step, Kernel | Product)
            )
            level = list({read for step in steps.values() if isinstance(step, Kernel) for read in step.reads})
        return found

    def term_of(self, load: Load, op: str, column: Axis) -> Value | None:
        """If the load reads a reduction by `op` over the columns, its term for one column."""
        kernel = self.definitions.kernel(load, self.now)
        value = kernel and element(kernel, load)
        if not isinstance(value, Reduce) or value.op != op or value.axis.extent != column.extent:
            return None
        return Substitution({value.axis: column.index})(value.body)


def _can_hold(q: View, v: View) -> bool:
    sizes_fit = fits_a_program(q.sizes[-1]) and fits_a_program(v.sizes[-1])
    return q.dtype in ATTENTION_DTYPES and sizes_fit and hint(q.numel) > 0 and hint(v.numel) > 0


def _overflowing(offset: Value) -> Value:
    """The library's GPU kernels take scores to base 2 first, where a mask of the lowest float32 becomes -inf."""
    match offset:
        case Const(value=number):
            return const(-math.inf, offset.dtype) if number < _LOWEST_OFFSET else offset
        case Apply("where", _, (test, then, otherwise)):
            return where(test, _overflowing(then), _overflowing(otherwise))
    if offset.dtype == torch.float16:
        return offset
    return where(cast(offset, torch.float32) < _LOWEST_OFFSET, -math.inf, offset)


def _is_plain(product: Product) -> bool:
    return product.bias is None and product.alpha == 1 and product.library is None


def _is_cheap(kernel: Kernel) -> bool:
    """Whether a mask's formula costs less in attention's loop than loading what it stored."""
    return not (kernel.row or is_costly(kernel) or len(kernel.nodes) > _MOST_MASK_NODES or find(Indirect, kernel.nodes))


def _softmax_parts(weight: Value) -> tuple[Value, Load, Load] | None:
    """The score, and the loads of the peak and the total, if the weight is exp(score - peak) / total."""
    while isinstance(weight, Apply) and weight.op == "cast" and weight.dtype.is_floating_point:
        weight = weight.args[0]
    match weight:
        case Apply(
            "mul", torch.float32, (Apply("exp", _, (shifted,)), Apply("div", _, (Const(value=1), Load() as total)))
        ):
            match shifted:
                case Apply("sub", _, (score, Load() as peak)):
                    return score, peak, total
    return None


def _split_batch(step: Attention) -> Attention:
    """Takes the batch apart wherever an address divides it, which brings out the heads that share their keys."""
    while found := finer_axes(step.batch, step.nodes):
        axis, outer, inner = found
        step = step.map(Substitution({axis: outer.index * inner.extent + inner.index}))
        step = replace(step, batch=tuple(with_split(step.batch, *found)))
    return step


def _tidied(step: Attention) -> Attention:
    step = _split_batch(step).map(Rewriter(simplified))
    score, shown = _peeled(step.sums[0].weight)
    return replace(step, sums=(replace(step.sums[0], weight=score),), shown=step.shown & shown)


def _peeled(score: Value) -> tuple[Value, Value]:
    """The score, and apart from it the condition under which a mask does not make it -inf."""
    match score:
        case Apply("cast", dtype, (inner,)) if inner.dtype.is_floating_point:
            rest, shown = _peeled(inner)
            return cast(rest, dtype), shown
        case Apply("where", _, (test, then, otherwise)) if not find(Dot, [test]):
            for kept, other, condition in ((then, otherwise, test), (otherwise, then, ~test)):
                if isinstance(other, Const) and other.value == -math.inf:
                    rest, shown = _peeled(kept)
                    return rest, condition & shown
        case Apply("add", _, operands):
            (a, shows_a), (b, shows_b) = map(_peeled, operands)
            return a if isinstance(b, Const) and b.value == 0 else a + b, shows_a & shows_b
    return score, TRUE
