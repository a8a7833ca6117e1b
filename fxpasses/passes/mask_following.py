"""Follows the ops that make a mask, as they run again on fake tensors. It serves the pass in `masks`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.codegen.lower.decompositions import decompositions
from fxpasses.compat.fake_tensors import FakeTensor, TorchDispatchMode, python_dispatcher, real_tensors
from fxpasses.compat.pytrees import tree_leaves, tree_map_only
from fxpasses.errors import FxpassesError
from fxpasses.graphs.nodes import aten
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import op_facts

# The position of an argument that lends only its shape, type or device.
TEMPLATE_ARGUMENT = dict.fromkeys(("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"), 0)
TEMPLATE_ARGUMENT |= dict.fromkeys(("to", "type_as", "expand_as"), 1)
_HAVE_NODES: Any = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Unprovable(FxpassesError):
    """The mask may depend on something that is not known while compiling."""


class MaskFollower(TorchDispatchMode):
    """Lets through only the ops whose results follow from their arguments, and keeps something beside each result."""

    def __init__(self, cuts: CutSet) -> None:
        super().__init__()
        self.cuts = cuts
        self.kept: dict[int, tuple[Tensor, Any]] = {}  # holding the tensor keeps its id its own

    def follow(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith("sym_"):
            return func(*args, **kwargs)
        facts = op_facts(func)
        if not facts.builtin or facts.only_allocates or facts.random or self.cuts.names(func):
            raise Unprovable
        integer_index = func is aten.index.Tensor and all(x is None or x.dtype == torch.int64 for x in args[1])
        if facts.tagged_data_dependent and not integer_index:
            raise Unprovable
        return self.follow(func, args, kwargs)


class MaskEvaluator(MaskFollower):
    """Runs each op for real, on the CPU."""

    def value_of(self, fake: Tensor) -> Tensor:
        if id(fake) in self.kept:
            return self.kept[id(fake)][1]
        raise Unprovable

    def follow(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        with real_tensors():
            if TEMPLATE_ARGUMENT.get(op.overloadpacket.__name__) == 0:
                args = (torch.empty(result.shape, dtype=args[0].dtype, device="cpu"), *args[1:])
            args, kwargs = tree_map_only(FakeTensor, self.value_of, (args, kwargs))
            try:
                real = op(*args, **({**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))
            except (RuntimeError, IndexError) as error:  # the program reports it, if it is wrong on its device too
                raise Unprovable from error
        self.kept |= {id(fake): (fake, item) for fake, item in zip(tree_leaves(result), tree_leaves(real))}
        return result


class MaskTracer(MaskFollower):
    """Writes the ops down as a graph for the code generator. A size, or a tensor that none made, is an input."""

    def __init__(self, cuts: CutSet) -> None:
        super().__init__(cuts)
        self.graph, self.decompositions = fx.Graph(), decompositions()

    def graph_of(self, mask: Tensor) -> fx.Graph:
        """Its result is a plain, dense copy of the mask, which a single store defines."""
        with mask.fake_mode, python_dispatcher():  # type: ignore[attr-defined]
            copy = self.follow(aten.clone.default, (mask,), {"memory_format": torch.contiguous_format})
        self.graph.output([self._node_of(copy)])
        return self.graph

    def _node_of(self, fake: Any) -> fx.Node:
        return self.kept[id(fake)][1] if id(fake) in self.kept else self._keep(self.graph.placeholder("given"), fake)

    def _keep(self, node: fx.Node, fake: Any) -> fx.Node:
        node.meta["val"], self.kept[id(fake)] = fake, (fake, node)
        return node

    def follow(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op_facts(op).written:
            raise Unprovable
        if rewrite := self.decompositions.get(op, op.decompose if op_facts(op).composite else None):
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        if not isinstance(result := op(*args, **kwargs), Tensor):
            raise Unprovable
        args, kwargs = tree_map_only(_HAVE_NODES, self._node_of, (tuple(args), kwargs))
        self._keep(self.graph.call_function(op, args, kwargs), result)
        return result
