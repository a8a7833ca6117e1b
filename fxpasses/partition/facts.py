"""What is known about each node's value: from its metadata, or from running it on fake tensors."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxpasses.compat.higher_order_ops import effect_of
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.compat.symbolic_sizes import SYMBOLS, has_symbolic_sizes, has_unbacked_symbols, size_hint
from fxpasses.graphs.nodes import attribute
from fxpasses.ops.facts import OpCall, op_facts
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves
from fxpasses.partition.calls import declared_calls

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda self: "UNKNOWN"})()  # None is a value like any other
_PLAIN = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, slice)


@dataclass(slots=True)
class Summary:
    """What partitioning needs to know about one value, which may be a tuple."""

    devices: tuple[torch.device, ...] = ()  # empty if it holds no tensor
    nbytes: int = 0
    unbacked: bool = False
    strided: bool = True
    foreign: str | None = None  # the type of an object that is neither a tensor nor a plain value


@dataclass(frozen=True)
class Observation:
    """What a node did when it ran on fake tensors."""

    calls: tuple[OpCall, ...]  # as the dispatcher saw them, with composite ops taken apart
    entered: tuple[OpCall, ...]  # the torch functions that a module or Python function called
    written: tuple[fx.Node, ...]
    aliased: tuple[fx.Node, ...]
    writes_state: bool  # a module wrote to its own parameters or buffers


@dataclass
class Facts:
    """Knowledge about the nodes of a graph and its subgraphs. An empty one knows what `node.meta` says."""

    values: dict[fx.Node, Any] = field(default_factory=dict)
    observed: dict[fx.Node, Observation] = field(default_factory=dict)
    examples: dict[fx.Node, Any] = field(default_factory=dict)  # the user's example input for each placeholder
    knows_input_aliasing: bool = False
    failures: dict[fx.Node, str] = field(default_factory=dict)  # why a node's value could not be computed
    # Filled in while cuts are decided, in program order.
    from_data: set[fx.Node] = field(default_factory=set)  # depends on data, though no symbol shows it
    matched: set[str] = field(default_factory=set)  # the names of the entries that the graph calls
    undecided: set[str] = field(default_factory=set)  # those whose predicate needed a missing value
    _summaries: dict[fx.Node, Summary] = field(default_factory=dict)
    _declared: dict[fx.Node, tuple[OpCall, ...]] = field(default_factory=dict)
    _effects: dict[OpOverload, bool] = field(default_factory=dict)

    def value(self, node: fx.Node) -> Any:
        return self.values[node] if node in self.values else stored_value(node)

    def argument_value(self, argument: Any) -> Any:
        return self.value(argument) if isinstance(argument, fx.Node) else argument

    def summary(self, node: fx.Node) -> Summary:
        summary = self._summaries.get(node)
        if summary is None:
            summary = self._summaries[node] = summarize(self.value(node))
        return summary

    def declared(self, node: fx.Node) -> tuple[OpCall, ...]:
        calls = self._declared.get(node)
        if calls is None:
            calls = self._declared[node] = declared_calls(node)
        return calls

    def calls(self, node: fx.Node) -> tuple[OpCall, ...]:
        """The ops that a node runs, as exactly as is known."""
        observation = self.observed.get(node)
        return self.declared(node) if observation is None else observation.calls

    def has_ordered_effect(self, op: OpOverload) -> bool:
        """Looked up once a graph and not once a process, since an effect can be registered at any time."""
        effect = self._effects.get(op)
        if effect is None:
            effect = self._effects[op] = effect_of(op) is not None
        return effect

    def tuple_behind(self, node: fx.Node) -> fx.Node | None:
        """The multi-output op, if this node picks one of its results."""
        if node.target is not operator.getitem and node.target is not getattr:
            return None
        parent, index = node.args[:2]
        if not isinstance(parent, fx.Node) or not parent.op.startswith("call") or isinstance(index, fx.Node):
            return None
        value = self.value(parent)
        if value is not UNKNOWN:
            return parent if isinstance(value, (tuple, list, dict)) else None
        if isinstance(parent.target, HigherOrderOperator):
            return parent
        calls = self.declared(parent)
        return parent if calls and all(call.facts.returns_tuple for call in calls) else None


def stored_value(node: fx.Node) -> Any:
    meta = node.meta
    if "val" in meta:
        return meta["val"]
    if "example_value" in meta:
        return meta["example_value"]
    if node.op == "get_attr" and node.graph.owning_module is not None:
        return attribute(node)
    if isinstance(node.target, OpOverload) and op_facts(node.target).returns_nothing:
        return None
    return UNKNOWN


def is_subgraph(node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute(node), fx.GraphModule)


def bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a node runs: a higher-order op's branches, or a nested GraphModule."""
    if node.op == "call_module":
        module = attribute(node)
        return [module] if isinstance(module, fx.GraphModule) else []
    if isinstance(node.target, HigherOrderOperator):
        return [attribute(argument) for argument in node.all_input_nodes if is_subgraph(argument)]
    return []


def tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def summarize(value: Any) -> Summary:
    summary = Summary()
    for leaf in (value,) if isinstance(value, torch.Tensor) else leaves(value):
        if isinstance(leaf, torch.Tensor):
            summary.devices += (leaf.device,)
            if leaf.layout is not torch.strided or leaf.is_nested:
                summary.strided = False
            elif has_symbolic_sizes(leaf):
                summary.nbytes += math.prod(map(size_hint, leaf.shape)) * leaf.dtype.itemsize
                summary.unbacked |= has_unbacked_symbols(leaf)
            else:
                summary.nbytes += leaf.numel() * leaf.dtype.itemsize
        elif isinstance(leaf, SYMBOLS):
            summary.unbacked |= has_unbacked_symbols(leaf)
        elif leaf is not UNKNOWN and not isinstance(leaf, (*_PLAIN, fx.GraphModule)):
            summary.foreign = type(leaf).__name__
    return summary


def main_device(graph: fx.Graph, facts: Facts | None = None) -> torch.device:
    """The accelerator that holds the most of a graph's tensors; else meta, which stands in for one; else the CPU."""
    facts = facts or Facts()
    counts: Counter[torch.device] = Counter()
    for node in graph.nodes:
        devices: Sequence[torch.device] = facts.summary(node).devices
        if node.op == "call_module" and not devices:
            devices = [parameter.device for parameter in attribute(node).parameters()]
        for device in devices:
            counts[device] += 1
    accelerators = (device for device, _ in counts.most_common() if device.type != "cpu")
    return min(accelerators, key=lambda device: device.type == "meta", default=torch.device("cpu"))


def label(node: fx.Node) -> str:
    """The op that a node calls, as text."""
    if isinstance(node.target, OpOverload):
        return op_facts(node.target).label
    if node.op == "call_module":
        return type(attribute(node)).__name__
    return f"Tensor.{node.target}" if node.op == "call_method" else op_name(node.target)
