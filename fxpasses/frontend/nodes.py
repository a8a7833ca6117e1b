"""What the passes ask about a node, and how they add one. Aliasing is read from the fake tensors in meta["val"]."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses.errors import FxpassesError
from fxpasses.frontend import compat
from fxpasses.frontend.compat import OpOverload
from fxpasses.partition.calls import ALLOCATIONS, traits

if TYPE_CHECKING:
    from fxpasses.partition import CutSet

aten = torch.ops.aten

FUNCTIONALIZED = (compat.auto_functionalized, compat.auto_functionalized_v2)
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "original_aten", "seq_nr", "custom")


def value(argument: Any) -> Any:
    """An argument, or a nest of them, with each node replaced by its fake value."""
    return fx.map_arg(argument, lambda node: node.meta.get("val"))


def storages(fake: Any) -> set[int]:
    """The storages of the tensors in a fake value."""
    if isinstance(fake, Tensor):
        return {compat.storage_id(fake)}
    return {compat.storage_id(leaf) for leaf in compat.tree_leaves(fake) if isinstance(leaf, Tensor)}


def equal(first: Any, second: Any) -> bool:
    """Whether two lists of sizes are equal for every value of their symbols. Adds no guard."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second))


def same_strides(a: Tensor, b: Tensor) -> bool:
    """Whether one tensor could stand for the other: same type, device, shape and order in memory."""
    if (a.dtype, a.device) != (b.dtype, b.device) or {a.layout, b.layout} != {torch.strided}:
        return False
    strides = zip(a.shape, a.stride(), b.stride())
    return equal(a.shape, b.shape) and all(equal([size], [1]) or equal([x], [y]) for size, x, y in strides)


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same view of the same memory."""
    return storages(a) == storages(b) and same_strides(a, b) and equal([a.storage_offset()], [b.storage_offset()])


def graphs_of(gm: torch.nn.Module) -> list[fx.GraphModule]:
    """`gm` and the bodies of its control flow."""
    return [module for module in gm.modules() if isinstance(module, fx.GraphModule)]


def called_op(node: fx.Node) -> Any:
    """The node's target, seen through the wrappers that functionalization adds."""
    if node.target in FUNCTIONALIZED:
        return node.args[0]
    return node.args[1] if node.target is compat.with_effects else node.target


def is_builtin(op: OpOverload) -> bool:
    return op.namespace in ("aten", "prims")


def only_allocates(op: Any) -> bool:
    """Whether the result holds whatever its memory held."""
    return isinstance(op, OpOverload) and traits(op).name in ALLOCATIONS


def is_named(node: fx.Node, cuts: CutSet) -> bool:
    op = called_op(node)
    return isinstance(op, OpOverload) and cuts.names(op)


def is_opaque(node: fx.Node, cuts: CutSet) -> bool:
    """Whether the node runs code that may keep its arguments, or return memory of its own."""
    if isinstance(node.target, OpOverload):
        return not is_builtin(node.target) or cuts.names(node.target)
    return isinstance(node.target, compat.HigherOrderOperator)


def is_pure_op(op: Any, cuts: CutSet) -> bool:
    """Whether a call does nothing but compute its result from its arguments."""
    if not isinstance(op, OpOverload):
        return getattr(op, "__module__", None) in ("_operator", "math") or op in _SIZE_FUNCTIONS
    return (
        is_builtin(op)
        and not cuts.names(op)
        and not compat.schema(op).is_mutable
        and bool(compat.schema(op).returns)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and compat.effect_of(op) is None
    )


_SIZE_FUNCTIONS = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_sum)


def is_pure(node: fx.Node, cuts: CutSet) -> bool:
    # Other nodes' sizes may mention a data-dependent size without using the node that defines it.
    return node.op == "call_function" and is_pure_op(node.target, cuts) and not node.meta.get("unbacked_bindings")


def is_view(node: fx.Node) -> bool:
    """Whether the node only gives another name to (part of) its first argument."""
    if isinstance(node.target, OpOverload):
        return traits(node.target).is_view
    return node.target is operator.getitem


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node writes in place."""
    found: list[fx.Node] = []
    if node.target is compat.triton_kernel_wrapper_mutation:
        fx.map_arg(node.kwargs["kwargs"], found.append)
    elif isinstance(node.target, OpOverload) and compat.schema(node.target).is_mutable:
        fx.map_arg(written_arguments(node.target, node.args, node.kwargs), found.append)
    return found


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    return [
        args[i] if i < len(args) else kwargs.get(formal.name)
        for i, formal in enumerate(compat.schema(op).arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
    ]


def run_fake(target: Any, args: Any, kwargs: Any, mode: Any = None) -> Any:
    """Call `target` on fake values."""
    fakes = (leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, compat.FakeTensor))
    mode = mode or next((fake.fake_mode for fake in fakes), contextlib.nullcontext())
    with mode, torch.no_grad(), compat.python_dispatcher():
        return target(*args, **kwargs)


class Recorder(compat.TorchDispatchMode):
    """Lists the ops that do a composite's work."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[OpOverload] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.namespace != "prim":
            self.ops.append(func)
        return func(*args, **(kwargs or {}))


def refresh_alias(node: fx.Node) -> None:
    """Point a view's or an in-place op's fake value at its argument's storage, if a pass changed that."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], fx.Node):
        return
    source = value(node.args[0])
    if node.target is operator.getitem:
        if isinstance(source, (tuple, list, dict)):
            node.meta["val"] = source[node.args[1]]  # type: ignore[index]
    elif isinstance(value(node), (Tensor, list, tuple)) and not storages(value(node)) <= storages(source):
        if is_view(node):
            node.meta["val"] = run_fake(node.target, value(node.args), value(node.kwargs))
        elif isinstance(value(node), Tensor) and node.args[0] in written_by(node):
            if compat.schema(node.target).returns[0].alias_info is not None:  # type: ignore[arg-type]
                node.meta["val"] = source


def replace(node: fx.Node, by: fx.Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


class Builder:
    """Adds nodes, with their fake values, before `anchor`. They carry the source line of `origin`."""

    def __init__(self, anchor: fx.Node, origin: fx.Node | None = None) -> None:
        self.anchor = anchor
        self.meta = {key: (origin or anchor).meta[key] for key in _PROVENANCE if key in (origin or anchor).meta}
        fakes = compat.tree_leaves(value(origin or anchor))
        self.mode = next((fake.fake_mode for fake in fakes if isinstance(fake, compat.FakeTensor)), None)

    def add(self, target: Callable[..., Any], args: Any, kwargs: Any, fake: Any) -> fx.Node:
        """A call whose fake value is known."""
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(self.meta, val=fake)
        return node

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self.add(target, args, kwargs, run_fake(target, value(args), value(kwargs), self.mode))

    def size(self, number: Any) -> Any:
        """An argument for a size: a plain integer if it is fixed, else a node that computes it from its symbols."""
        if not isinstance(number, torch.SymInt):
            return number
        formula, graph = number.node.expr, self.anchor.graph
        if formula.is_number:
            return int(formula)
        symbols = {symbol: self._symbol(symbol) for symbol in sorted(formula.free_symbols, key=str)}
        node = self.anchor.prev
        with graph.inserting_before(self.anchor):
            result = compat.formula_to_nodes(graph, formula, symbols)
        while (node := node.next) is not self.anchor:
            node.meta.update(self.meta, val=node.target(*value(node.args)))  # type: ignore[operator]
        return result

    def _symbol(self, symbol: Any) -> fx.Node:
        def is_it(size: Any) -> bool:
            return isinstance(size, torch.SymInt) and size.node.expr == symbol

        # Nearly always an input, so the search ends at once.
        earlier = functools.partial(itertools.takewhile, lambda node: node is not self.anchor, self.anchor.graph.nodes)
        for node in earlier():
            if is_it(value(node)):
                return node
        for node in earlier():
            for dim, size in enumerate(getattr(value(node), "shape", ())):
                if is_it(size):
                    return self.call(aten.sym_size.int, node, dim)
        raise FxpassesError(f"{self.anchor.name} depends on the size {symbol}, which its graph does not define.")


def calls(graph: fx.Graph) -> Iterator[fx.Node]:
    """The calls that are in the graph now, skipping those erased before their turn."""
    return (node for node in list(graph.nodes) if node.op == "call_function" and not compat.is_erased(node))
