"""What the stages ask about a node. Aliasing is read from the fake tensors in meta["val"]."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses.compat.fake_tensors import FakeTensor, TorchDispatchMode, python_dispatcher
from fxpasses.compat.higher_order_ops import (
    auto_functionalized,
    auto_functionalized_v2,
    effect_of,
    triton_kernel_wrapper_mutation,
    with_effects,
)
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import OpCall, is_builtin, is_view_op, op_facts

aten = torch.ops.aten

# In an output node's meta: the positions that are an input, or a view of one, in eager too.
REBUILT_OUTPUTS = "fxpasses_rebuilt_outputs"
# In the meta of a higher-order op that has a rule: that it will be lowered, or else why not.
GENERATED, NOT_GENERATED = "generated", "not_generated"
LITERAL_LIMIT = 4096  # elements, of a `torch.tensor(...)` that is folded
# In a placeholder's meta: the Python float that tracing made this tensor of, so that it may change from call to call.
VARYING_FLOAT = "fxpasses_varying_float"
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
FUNCTIONALIZED = (auto_functionalized, auto_functionalized_v2)


def value(argument: Any) -> Any:
    """An argument, or a nest of them, with each node replaced by its fake value."""
    return fx.map_arg(argument, lambda node: node.meta.get("val"))


def input_examples(gm: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo's fake inputs, which have the symbolic sizes. The placeholders of a part of its graph may lack them."""
    return [node.meta.get("example_value", x) for node, x in zip(gm.graph.find_nodes(op="placeholder"), inputs)]


def attribute(node: fx.Node) -> Any:
    """What a get_attr node fetches, or a call_module node calls."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def described(fake: Any) -> str:
    if not isinstance(fake, Tensor):
        return "no tensor"
    return f"{str(fake.dtype).removeprefix('torch.')}{list(fake.shape)} on {fake.device}"


def storages(fake: Any) -> set[int]:
    """The storages of the tensors in a fake value."""
    if isinstance(fake, Tensor):
        return {storage_id(fake)}
    return {storage_id(leaf) for leaf in tree_leaves(fake) if isinstance(leaf, Tensor)}


def equal(first: Any, second: Any) -> bool:
    """Whether two lists of sizes are equal for every value of their symbols. Adds no guard."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second))


def same_type(a: Tensor, b: Tensor) -> bool:
    """Whether they agree in all that `described` says."""
    return (a.dtype, a.device) == (b.dtype, b.device) and equal(a.shape, b.shape)


def same_strides(a: Tensor, b: Tensor) -> bool:
    """Whether one tensor could stand for the other: same type, device, shape and order in memory."""
    if {a.layout, b.layout} != {torch.strided} or not same_type(a, b):
        return False
    return all(equal([size], [1]) or equal([x], [y]) for size, x, y in zip(a.shape, a.stride(), b.stride()))


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same view of the same memory."""
    return storages(a) == storages(b) and same_strides(a, b) and equal([a.storage_offset()], [b.storage_offset()])


def graphs_of(gm: torch.nn.Module) -> list[fx.GraphModule]:
    """`gm` and the bodies of its control flow."""
    return [module for module in gm.modules() if isinstance(module, fx.GraphModule)]


def spelling(node: fx.Node) -> str:
    """As "reshape", whether the node calls a method, a function or an op."""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def called_op(node: fx.Node) -> Any:
    """The node's target, seen through the wrappers that functionalization adds."""
    if node.target in FUNCTIONALIZED:
        return node.args[0]
    return node.args[1] if node.target is with_effects else node.target


def is_named(node: fx.Node, cuts: CutSet) -> bool:
    op = called_op(node)
    return isinstance(op, OpOverload) and cuts.names(op)


def is_opaque(node: fx.Node, cuts: CutSet) -> bool:
    """Whether the node runs code that may keep its arguments, or return memory of its own."""
    if isinstance(node.target, OpOverload):
        return not is_builtin(node.target) or cuts.names(node.target)
    return isinstance(node.target, HigherOrderOperator)


def is_pure_op(op: Any, cuts: CutSet) -> bool:
    """Whether a call does nothing but compute its result from its arguments."""
    if not isinstance(op, OpOverload):
        return getattr(op, "__module__", None) in ("_operator", "math") or op in _SIZE_FUNCTIONS
    facts = op_facts(op)
    has_effects = facts.written or facts.returns_nothing or facts.random
    return facts.builtin and not has_effects and not cuts.names(op) and effect_of(op) is None


_SIZE_FUNCTIONS = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_sum)


def is_pure(node: fx.Node, cuts: CutSet) -> bool:
    # Other nodes' sizes may mention a data-dependent size without using the node that defines it.
    return node.op == "call_function" and is_pure_op(node.target, cuts) and not node.meta.get("unbacked_bindings")


def is_view(node: fx.Node) -> bool:
    """Whether the node only gives another name to (part of) its first argument."""
    return is_view_op(node.target) or node.target is operator.getitem


def is_by_strides(node: fx.Node) -> bool:
    """Whether what it shows depends on how its argument lies in memory, and may lie beside that."""
    return isinstance(node.target, OpOverload) and "as_strided" in op_facts(node.target).name


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node writes in place."""
    found: list[fx.Node] = []
    if node.target is triton_kernel_wrapper_mutation:
        fx.map_arg(node.kwargs["kwargs"], found.append)
    elif isinstance(node.target, OpOverload):
        fx.map_arg(OpCall(node.target, node.args, node.kwargs).written(), found.append)
    return found


def run_fake(target: Any, args: Any, kwargs: Any, mode: Any = None) -> Any:
    """Call `target` on fake values."""
    fakes = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor))
    mode = mode or next((fake.fake_mode for fake in fakes), contextlib.nullcontext())
    with mode, torch.no_grad(), python_dispatcher():
        return target(*args, **kwargs)


class OpLister(TorchDispatchMode):
    """Lists the ops that do a composite's work."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[OpOverload] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.namespace != "prim":
            self.ops.append(func)
        return func(*args, **(kwargs or {}))
