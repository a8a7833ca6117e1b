"""See that the ops named as cuts come through AOTAutograd whole, as often and in the order that eager calls them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.aot_metadata import autocast_dtypes
from fxpasses.compat.interception import beneath_tracing, intercepted, kept_alive
from fxpasses.compat.joint_graph import in_backward, min_cut_partition, must_recompute, pin_to_its_pass
from fxpasses.compat.operators import OpOverload, is_inlined, schema
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.errors import OpNameError
from fxpasses.frontend.narrowing import narrow_saved
from fxpasses.frontend.saved import bases_of, copy_overwritten, packed_weights_for, without_activations
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, replace
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import is_builtin, op_facts
from fxpasses.ops.names import every_overload

# Torch inlines a composite op wherever it meets one. An opaque op with the same schema is traced in its place.
_library = torch.library.Library("fxpasses_whole", "FRAGMENT")
_original_of: dict[Any, OpOverload] = {}


@contextlib.contextmanager
def protected(cuts: CutSet) -> Iterator[None]:
    """While this is active, tracing neither inlines a named op nor drops one whose result is unused."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_alive([*cuts.overloads, _start_of_backward]))
        for op in cuts.overloads:
            if is_inlined(op):
                stack.enter_context(intercepted(op, functools.partial(_keep_whole, op, stack)))
            elif is_builtin(op) and op_facts(op).written and not _has_named_functional_form(op, cuts):
                stack.enter_context(intercepted(op, _refuse_in_place))
        yield


def sparing_named_ops(decompositions: Mapping[Any, Any], cuts: CutSet) -> dict[Any, Any]:
    return {op: rule for op, rule in decompositions.items() if op not in cuts.overloads}


def restore_composites(gm: fx.GraphModule) -> None:
    """Put the named ops back in the place of their stand-ins."""
    for module in nodes.graphs_of(gm):
        found = [node for node in module.graph.nodes if nodes.called_op(node) in _original_of]
        for node in found:
            if node.target in _original_of:
                with module.graph.inserting_before(node):
                    call = module.graph.call_function(_original_of[node.target], node.args, node.kwargs)
                call.meta = node.meta
                replace(node, call)
            else:
                node.update_arg(0, _original_of[node.args[0]])
        if found:
            module.recompile()


def split_joint_graph(
    joint: fx.GraphModule, inputs: Any, cuts: CutSet, can_save_inputs: bool, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Min-cut recomputation that leaves each named op in its own pass, unless the user checkpointed it."""
    named = [node for node in joint.graph.nodes if nodes.is_named(node, cuts) and not must_recompute(node)]
    for node in named:
        pin_to_its_pass(node)
    first = next(filter(in_backward, named), None)
    tangents = [node for node in joint.graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]
    if first is not None and tangents:
        marker = NodeBuilder(first).add(_start_of_backward, tangents, {}, None)
        marker.meta["partitioner_tag"] = first.meta["partitioner_tag"]

    def revise(saved: list[fx.Node]) -> list[fx.Node]:
        saved = packed_weights_for(saved, cuts) if can_save_inputs else saved
        saved = bases_of(saved, joint.graph, options["num_fwd_outputs"], cuts)
        return without_activations(saved, joint.graph, options["num_fwd_outputs"], cuts)

    forward, backward = min_cut_partition(joint, inputs, revise, **options)
    for marker in backward.graph.find_nodes(op="call_function", target=_start_of_backward):
        backward.graph.erase_node(marker)
        backward.recompile()
    narrow_saved(forward, backward, options["num_fwd_outputs"], cuts)
    copy_overwritten(forward, options["num_fwd_outputs"])
    return forward, backward


def _start_of_backward(*tangents: Tensor) -> None:
    """Torch sinks or drops whatever precedes the first use of a tangent. This is such a use, and never runs."""


def _keep_whole(
    op: OpOverload, stack: contextlib.ExitStack, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # A trial on the fake tensors underneath leaves nothing in the trace.
    with beneath_tracing((args, kwargs)) as (fake_args, fake_kwargs), nodes.OpLister() as recorder:
        result = original(*fake_args, **fake_kwargs)
    aliases = nodes.storages(result) & nodes.storages((fake_args, fake_kwargs))
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tree_leaves((args, kwargs))):
        obstacle = "its gradient comes from the ops inside it"
    elif autocast_dtypes():
        obstacle = "autocast applies to the ops inside it"
    elif aliases or op_facts(op).aliased or op_facts(op).tagged_may_alias:
        obstacle = "it may return or write its argument"
    else:
        stand_in = _stand_in(op)
        stack.enter_context(kept_alive([stand_in]))
        return stand_in(*args, **kwargs)
    names = ", ".join(dict.fromkeys(schema(called).name for called in recorder.ops))
    inside = f"Name an op that it calls instead ({names}), or wrap" if names else "Wrap"
    raise OpNameError(
        f"Cannot cut at {op.name()}: torch inlines it, and it cannot be kept whole here because {obstacle}. "
        f"{inside} the call in a torch.library.custom_op and name that."
    )


@functools.cache
def _stand_in(op: OpOverload) -> OpOverload:
    name, signature = str(op).replace(".", "_"), str(schema(op))
    _library.define(name + signature[signature.index("(") :])
    _library.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{name}", lambda *args, **kw: op.decompose(*args, **kw), lib=_library)
    stand_in = getattr(torch.ops.fxpasses_whole, name).default
    _original_of[stand_in] = op
    return stand_in


def _has_named_functional_form(op: OpOverload, cuts: CutSet) -> bool:
    """True for `add.out` when `add` is named as a whole: tracing turns the one into the other."""
    return any(cuts.names(other) and not op_facts(other).written for other in every_overload(op.overloadpacket))


def _refuse_in_place(op: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    raise OpNameError(
        f"Cannot cut at {op.name()}: tracing replaces ATen's in-place ops with their functional forms. "
        f"Name {schema(op).name.rstrip('_')} instead."
    )
