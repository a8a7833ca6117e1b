"""A patch: lean methods for a training graph's own autograd.Function.

Needs: The class that AOTAutograd makes for each graph, its metadata, and the backward's prologue.
Why: Its two methods look at every saved tensor several times a call. They are replaced in the class itself, which
    compiled autograd goes on recognizing.
Versions: torch 2.11 to 2.16. Later ones of these generate a lean backward themselves.
Probe: Each attribute is read at the first call of a graph.
On failure: It warns once, and calls go through torch's wrappers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpasses.compat.probing import private_apis_for, take_a_slower_way
from fxpasses.compat.quick_calls import without_autocast
from fxpasses.compat.tensor_internals import is_transformed

with private_apis_for("tracing"):
    from torch._functorch._aot_autograd import runtime_wrappers


def streamlined_apply(args: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any] | None:
    """The bare `apply` of the Function that made `outputs` of `args`, or None if it needs its wrappers.

    The graph must be one that `takes_arguments_as_given` and `direct_call_writes` accepted.
    """
    try:
        return _streamlined_apply(args, outputs)
    except AttributeError as error:
        take_a_slower_way("calling a training graph directly", error)
        return None


def _streamlined_apply(args: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any] | None:
    ctx: Any = next((x.grad_fn for x in outputs if isinstance(x, torch.Tensor) and x.grad_fn), None)
    if not hasattr(ctx, "_forward_cls") or not all(map(_is_plain_argument, args)):
        return None
    if ctx.needs_input_grad != tuple(getattr(x, "requires_grad", False) for x in args):
        return None  # the wrappers detach an input that gets no gradient
    function, meta = ctx._forward_cls, ctx._forward_cls.metadata
    if not (meta.num_tensors_saved_with_no_vc_check or meta.num_opaque_objects_saved_for_bw):
        if not (meta.num_unsafe_view_outputs or meta.dynamic_saved_tensors_idxs):
            function.forward = staticmethod(_lean_forward(function))
        if not hasattr(function, "_bwd_fn"):  # later versions generate a lean one themselves
            function.backward = staticmethod(_lean_backward(function))
    return super(torch.autograd.Function, function).apply


def _is_plain_argument(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return not is_transformed(x)
    return isinstance(x, (int, float))


def _lean_forward(function: Any) -> Callable[..., Any]:
    meta, compiled = function.metadata, function.compiled_fw
    count, tensors = meta.num_forward_returns, meta.tensors_saved_for_backwards_with_vc_check_slice
    sizes = meta.symints_saved_for_backwards_slice
    constant = [
        i for i, x in enumerate(meta.output_info) if issubclass(x.raw_type, torch.Tensor) and not x.requires_grad
    ]
    note_streams = getattr(runtime_wrappers, "_snapshot_external_objects", None)

    def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
        with without_autocast():  # the graph has its casts already
            results = compiled(list(args))
        # A view holds its base. Were that an output, it would hold `ctx`, and nothing could free the three.
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in results[tensors]])
        ctx.symints, ctx.opaque_objects, ctx._tensors_no_vc_check = results[sizes], [], []
        if constant:
            ctx.mark_non_differentiable(*[results[i] for i in constant])
        ctx._materialize_non_diff_grads = False
        if note_streams:
            note_streams(ctx)
        return tuple(results[:count])

    return forward


def _lean_backward(function: Any) -> Callable[..., Any]:
    meta, general, run = function.metadata, function.backward, function._backward_impl
    prologue: Any = runtime_wrappers._backward_prologue_functional

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            return general(ctx, *grads)
        # Given no saved values to walk through, the prologue only checks the modes and lays out the tangents.
        return tuple(run(ctx, [*ctx.symints, *ctx.saved_tensors, *prologue((), (), (), meta, None, *grads)]))

    return backward
