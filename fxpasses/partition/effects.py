"""What one node does to memory and to the world."""

from __future__ import annotations

import operator
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxpasses.compat.fx_modules import has_hooks
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.graphs.nodes import attribute
from fxpasses.ops.facts import OpCall
from fxpasses.ops.nests import leaves
from fxpasses.ops.tables import FUNCTIONALIZING_WRAPPERS, RNG_STATE, SIZE_QUERIES, TRITON_WRAPPERS, in_aten
from fxpasses.partition.calls import changes_host_state, hop_name, is_python_operator, is_torch_function
from fxpasses.partition.facts import UNKNOWN, Facts, Observation, bodies, is_subgraph

# Kinds of torch.nn module, by the file that defines them, that only compute a result.
_PURE_MODULES = frozenset("activation container conv flatten linear normalization padding pooling sparse".split())
_PURE_IN_EVAL = frozenset({"batchnorm", "dropout", "instancenorm"})
_RANDOM_MODULES = ("RReLU", "MultiheadAttention", "FractionalMaxPool")
# As Python functions these may write to an argument, and they order their arguments unlike ATen.
_STATEFUL_FUNCTIONS = in_aten("batch_norm instance_norm embedding embedding_bag")
_SIZE_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "layout", "is_cuda", "requires_grad"})
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_CHECKS = frozenset({"_check", "_check_is_size", "_assert"})


@dataclass(slots=True)
class Effects:
    launches: bool = True  # whether it may run a kernel
    reads: bool = True  # whether it looks at its inputs' elements
    writes: tuple[fx.Node, ...] = ()
    may_alias: tuple[fx.Node, ...] = ()  # the inputs that its result could share a storage with
    base: fx.Node | None = None  # the input that it does share one with, in the example
    writes_state: bool = False  # a module changes its own parameters or buffers
    changes_metadata: bool = False  # as `t_()` does
    random: bool = False
    pinned: bool = False  # it is there for a side effect, so it stays between the same two cuts
    opaque: bool = False  # it could do anything, so nothing moves past it
    is_size: bool = False  # its result is a size, a dtype or the like


def effects_of(node: fx.Node, facts: Facts, known: dict[fx.Node, Effects]) -> Effects:
    """`known` holds the effects of the nodes before it."""
    if changes_host_state(node):
        return _opaque(node)
    observation = facts.observed.get(node)
    if observation is not None:
        return _observed(node, observation, facts)
    if isinstance(node.target, OpOverload):
        return _declared(node, facts.declared(node))
    if isinstance(node.target, HigherOrderOperator) or bodies(node):
        return _higher_order(node, facts)
    if node.op == "call_module":
        is_pure = all(map(_is_pure_module, attribute(node).modules()))
        return Effects(may_alias=tuple(node.all_input_nodes)) if is_pure else _opaque(node)
    return _python(node, facts, known)


def _nodes(arguments: Any) -> tuple[fx.Node, ...]:
    return tuple(leaf for leaf in leaves(arguments) if isinstance(leaf, fx.Node))


def _opaque(node: fx.Node) -> Effects:
    return Effects(may_alias=tuple(node.all_input_nodes), opaque=True)


def _declared(node: fx.Node, calls: tuple[OpCall, ...]) -> Effects:
    """By the schemas; with several candidates, whatever any of them might do."""
    effects = Effects(launches=False, reads=False)
    for call in calls:
        known = call.facts
        effects.launches |= known.launches
        # Autograd refuses the results of `split` or `unbind` once their base is written, so those never pass a write.
        effects.reads |= known.reads or (known.is_view and known.returns_tuple)
        effects.random |= call.draws()
        effects.changes_metadata |= known.changes_metadata
        effects.is_size |= known.name in SIZE_QUERIES
        if written := call.written():
            effects.writes += _nodes(written)
        if known.aliased:
            aliased = _nodes([call.argument(name) for name in known.aliased])
            effects.may_alias += aliased
            if len(aliased) == 1 and (known.is_view or known.written):
                effects.base = aliased[0]
        if (known.composite and known.launches) or known.name == "aten::set_":
            effects.may_alias += tuple(node.all_input_nodes)
        if known.returns_nothing and not known.written:
            effects.pinned |= known.launches or known.name == "aten::_assert_scalar"
        effects.opaque |= call.facts.undeclared_effects
    return effects


def _observed(node: fx.Node, seen: Observation, facts: Facts) -> Effects:
    calls, declared = seen.calls, facts.declared(node)
    # A `reshape` that copied the example may return a view of an input with other strides.
    may_alias = _nodes([call.argument(name) for call in declared for name in call.facts.aliased])
    launches = any(call.facts.launches for call in calls)
    if node.op == "call_module":
        opaque = any(not _is_torch_module(module) for module in attribute(node).modules())
    else:
        opaque = node.op == "call_function" and not (is_torch_function(node.target) or is_python_operator(node.target))
        opaque &= not declared
    return Effects(
        launches=launches or opaque,
        reads=launches
        or bool(may_alias and not all(call.facts.is_view for call in declared))
        or _is_tuple(node, facts),
        writes=seen.written + (_nodes(node.args[:1]) if _mutates_object(node) else ()),
        may_alias=tuple(node.all_input_nodes) if opaque else seen.aliased + may_alias,
        base=seen.aliased[0] if seen.aliased else None,
        writes_state=seen.writes_state,
        changes_metadata=any(call.facts.changes_metadata for call in calls) or _mutates_object(node),
        random=any(call.draws() for call in calls),
        pinned=any(call.facts.returns_nothing and not call.facts.written and call.facts.launches for call in calls),
        opaque=opaque or any(call.facts.undeclared_effects for call in calls),
        is_size=not calls and not facts.summary(node).devices,
    )


def _is_tuple(node: fx.Node, facts: Facts) -> bool:
    return isinstance(facts.value(node), (tuple, list)) and bool(facts.summary(node).devices)


def _mutates_object(node: fx.Node) -> bool:
    """Methods that change a tensor without the dispatcher seeing it."""
    return node.op == "call_method" and node.target in ("requires_grad_", "detach_", "retain_grad", "register_hook")


def _higher_order(node: fx.Node, facts: Facts) -> Effects:
    name = hop_name(node)
    operands = tuple(argument for argument in node.all_input_nodes if not is_subgraph(argument))
    calls = facts.declared(node)
    if name in FUNCTIONALIZING_WRAPPERS and calls:
        return Effects(random=any(call.draws() for call in calls))
    if name in RNG_STATE:
        return Effects(random=True, writes=_declared(node, calls).writes)
    if name == "with_effects" and calls:
        inner = _declared(node, calls)
        return Effects(writes=inner.writes, may_alias=inner.may_alias, random=inner.random, opaque=inner.opaque)
    if name in TRITON_WRAPPERS:
        # The functional form returns what it does not clone, and the other does not say what the kernel writes.
        return Effects(writes=operands) if name.endswith("mutation") else Effects(may_alias=operands)
    if name == "out_dtype":
        return Effects()
    if not bodies(node):
        return _opaque(node)
    inside: dict[fx.Node, Effects] = {}
    for body in bodies(node):
        for inner_node in body.graph.nodes:
            if inner_node.op.startswith("call") and not facts.tuple_behind(inner_node):
                inside[inner_node] = effects_of(inner_node, facts, inside)
    writes = any(effects.writes or effects.writes_state for effects in inside.values())
    return Effects(
        may_alias=operands,
        random=any(effects.random for effects in inside.values()),
        pinned=any(effects.pinned for effects in inside.values()),
        opaque=writes or any(effects.opaque for effects in inside.values()),
    )


def _python(node: fx.Node, facts: Facts, known: dict[fx.Node, Effects]) -> Effects:
    """A Python operator, a Tensor method or a torch function that was not run."""
    target, inputs = node.target, tuple(node.all_input_nodes)
    name = getattr(target, "__name__", "")

    def is_size(argument: fx.Node) -> bool:
        if facts.value(argument) is not UNKNOWN:
            return not facts.summary(argument).devices and not facts.summary(argument).foreign
        effects = known.get(facts.tuple_behind(argument) or argument)
        return effects is not None and effects.is_size

    if is_torch_function(target) and name in _CHECKS:
        return Effects(launches=not all(map(is_size, inputs)), pinned=True)
    is_arithmetic = is_python_operator(target) or (is_torch_function(target) and name.lstrip("_").startswith("sym_"))
    if is_arithmetic and target is not operator.setitem and all(map(is_size, inputs)):
        return Effects(launches=False, reads=False, is_size=True)
    if target is len or (target is getattr and node.args[1] in _SIZE_ATTRIBUTES):
        return Effects(launches=False, reads=False, is_size=True)
    if target is getattr:
        return Effects(launches=node.args[1] not in _VIEW_ATTRIBUTES, may_alias=inputs)
    if target is operator.getitem:
        gathers = not all(map(is_size, _nodes(node.args[1]))) or isinstance(node.args[1], list)
        return Effects(launches=gathers, may_alias=_nodes(node.args[0]))
    calls = facts.declared(node)
    if not calls or _mutates_object(node):
        return _opaque(node)
    effects = _declared(node, calls)
    if isinstance(target, types.FunctionType):
        in_place = node.kwargs.get("inplace") or any(argument is True for argument in node.args)
        if in_place or calls[0].facts.name in _STATEFUL_FUNCTIONS:
            return _opaque(node)
        effects.may_alias = inputs
    if out := _nodes(node.kwargs.get("out")):
        effects.writes += out
        effects.may_alias += out
    return effects


def _is_torch_module(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.") and not has_hooks(module)


def _is_pure_module(module: torch.nn.Module) -> bool:
    if not _is_torch_module(module) or type(module).__name__.startswith(_RANDOM_MODULES):
        return False
    if getattr(module, "inplace", False) or getattr(module, "max_norm", None) is not None:
        return False
    kind = type(module).__module__.rpartition(".")[2]
    return kind in _PURE_MODULES or (kind in _PURE_IN_EVAL and not module.training)
