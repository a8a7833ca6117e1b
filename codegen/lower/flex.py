"""`flex_attention` and its backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.codegen.ir.attention import (
    ATTENTION_DTYPES,
    LOG2_E,
    UNTILED,
    WIDEST_HEAD,
    Attention,
    Listing,
    Softmax,
    Sum,
    factored,
    feature_axis,
    fits_a_program,
)
from fxpasses.codegen.ir.index import Axis, Index, constant, index_of
from fxpasses.codegen.ir.sizes import Size, hint, quotient
from fxpasses.codegen.ir.steps import Store, View
from fxpasses.codegen.ir.values import DTYPES, Dot, Value, apply, cast, position, where
from fxpasses.codegen.lower.builder import Builder
from fxpasses.codegen.lower.functions import Function
from fxpasses.codegen.lower.rules import HIGHER_ORDER_RULES, NotGenerated, number
from fxpasses.compat.flex_attention import Blocks, read_block_mask
from fxpasses.ops.nests import leaves


class _Pairs:
    """The axes of one call, and the formulas that the forward and the backward share."""

    def __init__(
        self, builder: Builder, operands: Sequence[View], block_mask: Any, scale: Any, for_score: Any, for_mask: Any
    ) -> None:
        self.builder, self.for_score, self.blocks = builder, for_score, read_block_mask(block_mask)
        q, k, v = operands
        _check(q, k, v, [view for view in leaves((for_score, for_mask)) if isinstance(view, View)])
        for view in leaves((operands, block_mask, for_score, for_mask)):
            if isinstance(view, View):
                builder.store(view)
        group = quotient(q.sizes[1], k.sizes[1])
        if group is None:
            raise NotGenerated("its numbers of heads are symbolic; mark them static")
        self.b, self.h, self.g = Axis("b", q.sizes[0]), Axis("h", k.sizes[1]), Axis("g", group)
        self.m, self.n = Axis("m", q.sizes[2]), Axis("n", k.sizes[2])
        self.d, self.e = feature_axis(q.sizes[3]), feature_axis(v.sizes[3])
        self.head = index_of(self.h) * group + index_of(self.g)
        self.shares_batch = k.sizes[0] == 1
        self.scale = number(scale, torch.float32)
        self.positions = [position(index) for index in (*self.of_query()[:2], self.m.index, self.n.index)]
        self.q, self.k = q.load(self.of_query(self.d)), k.load(self.of_key(self.d))
        self.v = v.load(self.of_key(self.e))
        shown = Function(builder, self.blocks.mask_mod, [*self.positions, *for_mask]).result(0, torch.bool)
        assert shown is not None
        self.shown = shown

    def of_query(self, *feature: Axis) -> list[Index]:
        return [index_of(self.b), self.head, self.m.index, *(axis.index for axis in feature)]

    def of_key(self, feature: Axis) -> list[Index]:
        return [constant(0) if self.shares_batch else index_of(self.b), index_of(self.h), self.n.index, feature.index]

    def modified(self, score_mod: fx.GraphModule, score: Value) -> Value:
        result = Function(self.builder, score_mod, [score, *self.positions, *self.for_score]).result(0, torch.float32)
        assert result is not None
        return result

    def by_queries(self, op: str, sums: Sequence[Sum], **parts: Any) -> Attention:
        blocks, batch = self.blocks, _real(self.b, self.h, self.g)
        listings = self._listings(blocks.by_queries, blocks.queries, blocks.keys)
        ops = tuple(self.builder.ops)
        return Attention(op, batch, self.m, self.n, tuple(sums), ops, shown=self.shown, listings=listings, **parts)

    def by_keys(self, op: str, sums: Sequence[Sum]) -> Attention:
        blocks, repeats = self.blocks, _real(*[self.b] * self.shares_batch, self.g)
        batch = tuple(axis for axis in _real(self.b, self.h) if axis not in repeats)
        listings = self._listings(blocks.by_keys, blocks.keys, blocks.queries)
        return Attention(
            op, batch, self.n, self.m, tuple(sums), tuple(self.builder.ops), None, self.shown, listings, repeats
        )

    def _listings(self, lists: Sequence[Blocks], height: Size, width: Size) -> tuple[Listing, ...]:
        listings = []
        for counts, entries, all_shown in lists:
            counts, entries = counts.with_rank(3), entries.with_rank(4)
            block, slot = Axis("block", counts.sizes[2]), Axis("slot", entries.sizes[3])
            at = [*(i % size for i, size in zip(self.of_query()[:2], counts.sizes, strict=False)), block.index]
            count, entry = counts.load(at), entries.load([*at, slot.index])
            listings.append(Listing(block, slot, count, entry, height, width, all_shown))
        return tuple(listings)


def _real(*axes: Axis) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.extent != 1)


def _check(q: View, k: View, v: View, captured: Sequence[View]) -> None:
    if q.dtype not in ATTENTION_DTYPES or {k.dtype, v.dtype} != {q.dtype}:
        raise NotGenerated("its queries, keys and values are not all float16, all bfloat16 or all float32")
    if not (fits_a_program(q.sizes[3]) and fits_a_program(v.sizes[3])):
        raise NotGenerated(f"its head size is symbolic or above {WIDEST_HEAD}")
    if any(hint(view.numel) == 0 for view in (q, k, *captured)):
        raise NotGenerated("one of its tensors is empty")
    if any(view.dtype not in DTYPES or view.conjugated or view.negated for view in (q, k, v, *captured)):
        raise NotGenerated("it captures a tensor of a type that kernels do not load")


def _forward(
    builder: Builder, results: Sequence[View], q: View, k: View, v: View, score_mod: fx.GraphModule, block_mask: Any,
    scale: Any, options: Any, for_score: Any = (), for_mask: Any = (),
) -> None:  # fmt: skip
    p, (out, *statistics) = _Pairs(builder, (q, k, v), block_mask, scale, for_score, for_mask), results
    score = p.modified(score_mod, Dot(p.d, p.q, p.k, UNTILED) * p.scale)
    softmax = Softmax(False, *(view.load(p.of_query()) for view in statistics))
    builder.steps.append(p.by_queries("flex", [Sum(score, p.v, p.e, out.load(p.of_query(p.e)))], softmax=softmax))


def _backward(
    builder: Builder, results: Any, q: View, k: View, v: View, out: View, log_total: View, grad: View | None,
    grad_log_total: View | None, score_mod: fx.GraphModule, joint: fx.GraphModule, block_mask: Any, scale: Any,
    options: Any, for_score: Any = (), for_mask: Any = (),
) -> None:  # fmt: skip
    """The weights are computed again: once for each tile of queries, and once for each tile of keys."""
    p = _Pairs(builder, (q, k, v), block_mask, scale, for_score, for_mask)
    grad = grad or builder.define(builder.allocate(out.sizes, out.dtype), lambda _: number(0, out.dtype))
    upstream = cast(builder.store(grad).load(p.of_query(p.e)), q.dtype)

    def widened(view: View, at: Sequence[Index]) -> Value:
        return cast(builder.read(view, at), torch.float32)

    def mean_gradient(at: list[Index]) -> Value:
        total = builder.fold("sum", out.sizes[3:], lambda e: widened(out, at + e) * widened(grad, at + e))
        return total if grad_log_total is None else total - widened(grad_log_total, at) * LOG2_E

    def finite_log_total(at: list[Index]) -> Value:
        return where(apply("eq", widened(log_total, at), -math.inf), math.inf, widened(log_total, at))

    mean, shift = (
        builder.store(builder.define(builder.allocate(log_total.sizes, torch.float32), formula)).load(p.of_query())
        for formula in (mean_gradient, finite_log_total)
    )

    def gradients(product: Value, of_weight: Value) -> tuple[Value, Value, Function]:
        score = product * p.scale
        logit, factor = factored(p.modified(score_mod, score))
        weight = apply("quick_exp2", logit * (factor * LOG2_E) - shift)
        function = Function(builder, joint, [score, *p.positions, weight * (of_weight - mean), *for_score])
        return weight, function.result(0, torch.float32) or number(0, torch.float32), function

    grad_q, grad_k, grad_v, grad_captured = results
    _, of_score, function = gradients(Dot(p.d, p.q, p.k, UNTILED), Dot(p.e, upstream, p.v, UNTILED))
    totals, scatters = _captured_gradients(builder, function, grad_captured)
    sums = [Sum(of_score, p.k, p.d, grad_q.load(p.of_query(p.d)), p.scale)]
    builder.steps.append(p.by_queries("flex_queries", sums, scatters=scatters))
    for result, total in totals:
        builder.define(result, lambda at: builder.read(total, at))  # noqa: B023

    weight, of_score, _ = gradients(Dot(p.d, p.k, p.q, UNTILED), Dot(p.e, p.v, upstream, UNTILED))
    for_values = Sum(weight, upstream, p.e, grad_v.load(p.of_key(p.e)))
    for_keys = Sum(of_score, p.q, p.d, grad_k.load(p.of_key(p.d)), p.scale)
    builder.steps.append(p.by_keys("flex_keys", [for_values, for_keys]))


def _captured_gradients(
    builder: Builder, joint: Function, results: Sequence[View | None]
) -> tuple[list[tuple[View, View]], tuple[Store, ...]]:
    """Each result with the float32 total that it is rounded from, and the additions to those totals."""
    totals, scatters = [], []
    for i, result in enumerate(results):
        if result is None:
            continue
        total = builder.define(builder.allocate(result.sizes, torch.float32), lambda _: number(0, torch.float32))
        totals.append((result, total))
        for at, value in joint.additions(5 + i):  # after the gradients of the score and of the four positions
            if builder.deterministic:
                raise NotGenerated("a captured tensor's gradient is summed in no fixed order, and determinism is on")
            builder.prepare_write(total)
            scatters.append(Store(total.buffer, total.address(at), cast(value, torch.float32), accumulate=True))
    return totals, tuple(scatters)


HIGHER_ORDER_RULES.update(flex_attention=_forward, flex_attention_backward=_backward)
