"""Keep whole traces on disk, so that a second process skips AOTAutograd.

The key is Dynamo's graph with its inputs and constants, and torch's settings. A graph that depends on something
with no key is not stored.
"""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.cache.digests import digest
from fxpasses.cache.store import DiskStore
from fxpasses.compat.aot_cache import is_described_by_its_code
from fxpasses.compat.aot_metadata import mutates_inputs, tracing_settings
from fxpasses.compat.fake_tensors import FakeTensor, real_tensors
from fxpasses.compat.higher_order_ops import effect_of, triton_kernel_wrapper_functional, triton_kernel_wrapper_mutation
from fxpasses.compat.operators import OpOverload, has_autocast_rule, is_inlined, is_triton_op, schema
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.graphs import nodes
from fxpasses.ops.copies import bytes_of
from fxpasses.ops.facts import is_builtin
from fxpasses.ops.names import every_overload, op_name

log = logging.getLogger("fxpasses.cache")

_VARIANTS = 8  # entries for one graph that differ in what they assume about its symbolic sizes
_SAID_BY_REPR = {fx.Node, bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
# Torch's entry may hold local functions and the like, which pickle refuses with these errors too.
_ANY_REFUSAL = (pickle.PicklingError, AttributeError, TypeError)


@dataclass(frozen=True)
class GraphCache:
    """`key` covers all that `compile_graph` depends on. `on_load` gets each compiled object that was loaded."""

    store: DiskStore
    key: str
    on_load: Callable[[Any], None]


class TraceEntries:
    """The stored traces of one Dynamo graph."""

    def __init__(self, store: DiskStore, key: str, keyed_ops: frozenset[OpOverload], inputs_alias: bool) -> None:
        self.store, self.key, self.keyed_ops, self.inputs_alias = store, key, keyed_ops, inputs_alias
        self.storable = True
        self.notes: Any = None  # what the caller learned while tracing, and needs again after a load
        self.loaded: list[Any] = []
        self.error: Exception | None = None

    def inspect(self, gm: fx.GraphModule) -> None:
        """Refuse to store an ATen graph that holds more than the key has seen."""
        # Tracing guards on whether such inputs overlap, and a loaded entry would not.
        if self.inputs_alias and mutates_inputs():
            self.storable = False
        for module in nodes.graphs_of(gm):
            for op in map(nodes.called_op, module.graph.nodes):
                unseen = isinstance(op, OpOverload) and not is_builtin(op) and op not in self.keyed_ops
                # A user's Triton kernel is an index into a table of this process.
                if unseen or op in (triton_kernel_wrapper_functional, triton_kernel_wrapper_mutation):
                    log.debug("not storing the trace: it calls %s", op)
                    self.storable = False

    def load(self, holds: Callable[[str | None], bool]) -> tuple[Any, list[Any]] | None:
        try:
            for guards, data in self._variants().items():
                if holds(guards):
                    with real_tensors():
                        self.loaded, (entry, self.notes) = map(pickle.loads, data)
                    return entry, self.loaded
        except Exception as error:  # The bytes passed their checksum, so this is a bug, and torch would hide it.
            self.error = error
        return None

    def save(self, guards: str | None, entry: Any, compiled: list[Any]) -> None:
        if not self.storable:
            return
        with real_tensors():
            data = _pickled(compiled, (pickle.PicklingError,)), _pickled((entry, self.notes), _ANY_REFUSAL)
        if None in data:
            return
        variants = [*{**self._variants(), guards: data}.items()][-_VARIANTS:]
        self.store.put(self.key, pickle.dumps(dict(variants)))

    def _variants(self) -> dict[str | None, Any]:
        data = self.store.get(self.key)
        return {} if data is None else pickle.loads(data)


def _pickled(thing: object, refusals: tuple[type[Exception], ...]) -> bytes | None:
    try:
        return pickle.dumps(thing)
    except refusals as error:
        log.debug("not storing the trace: %s", error)
        return None


def entries_for(
    cache: GraphCache, gm: fx.GraphModule, inputs: Sequence[Any], decompositions: Mapping[Any, Any], *extra: object
) -> TraceEntries | None:
    """Where the traces of Dynamo's graph `gm` are kept, or None if no key could tell when they are stale."""
    settings, keyed_ops = tracing_settings(), set()
    fakes = nodes.input_examples(gm, inputs)
    first_seen: dict[int, int] = {}
    owners = [first_seen.setdefault(min(nodes.storages(fake), default=-i), i) for i, fake in enumerate(fakes)]
    parts: list[object] = [cache.key, extra, settings, sorted(map(str, decompositions)), owners]
    try:
        if any(map(callable, settings)):
            raise _NoKey("a setting of torch's is a function")
        parts += map(_describe, (*fakes, *gm.parameters(), *gm.buffers()))
        for module in nodes.graphs_of(gm):
            if not is_described_by_its_code(module):
                raise _NoKey("it calls a function whose body is not in the graph")
            parts.append(_code_of(module))
            for node in module.graph.nodes:
                if isinstance(node.meta.get("example_value"), torch.SymFloat):
                    raise _NoKey("tracing may fix a float's value, and a stored trace keeps only its guards on sizes")
                parts += [node.meta.get("custom"), *_constant_parts(node)]
                for op in _custom_ops(node.target):
                    parts += _custom_op_parts(op, node, decompositions)
                    keyed_ops.add(op)
    except _NoKey as reason:
        log.debug("not caching the trace: %s", reason)
        return None
    return TraceEntries(cache.store, digest(*parts), frozenset(keyed_ops), len(first_seen) < len(fakes))


class _NoKey(Exception):
    """The trace depends on something that could change unnoticed."""


def _code_of(module: fx.GraphModule) -> object:
    """Generating the Python takes ten times as long as listing the nodes, so only unusual arguments need that."""
    graph, kinds = module.graph, set[type]()
    fx.node.map_aggregate([(node.args, node.kwargs) for node in graph.nodes], lambda leaf: kinds.add(type(leaf)))
    if not kinds <= _SAID_BY_REPR:
        return module.code
    return [
        (n.name, n.op, op_name(n.target), getattr(n.target, "__qualname__", ""), n.args, n.kwargs) for n in graph.nodes
    ]


def _constant_parts(node: fx.Node) -> list[object]:
    constant = nodes.attribute(node) if node.op == "get_attr" else None
    # A module's parameters and buffers become inputs, and a graph has a turn of its own.
    if constant is None or isinstance(constant, (fx.GraphModule, torch.nn.Parameter)):
        return []
    if type(constant) is not Tensor or constant.layout != torch.strided or constant.is_meta:
        raise _NoKey(f"it holds a constant {type(constant).__name__}")
    with real_tensors():
        return [_describe(constant), bytes_of(constant)]


def _custom_op_parts(op: OpOverload, node: fx.Node, decompositions: Mapping[Any, Any]) -> list[object]:
    results = tree_leaves(node.meta.get("example_value"))
    inlined = is_inlined(op) or is_triton_op(op) or op in decompositions
    if inlined or has_autocast_rule(op) or any(getattr(result, "requires_grad", False) for result in results):
        raise _NoKey(f"tracing runs the body, autocast rule or autograd formula of {op}")
    # Dynamo has just run the fake implementation, so that is keyed by what it returned.
    return [str(schema(op)), sorted(map(str, op.tags)), effect_of(op), *map(_describe, results)]


def _custom_ops(target: Any) -> list[OpOverload]:
    return [op for op in every_overload(target) if not is_builtin(op)]


def _describe(x: Any) -> object:
    if x is None or isinstance(x, (int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return x
    if type(x) not in (Tensor, torch.nn.Parameter, FakeTensor) or x.layout != torch.strided:
        raise _NoKey(f"it handles a {type(x).__name__} that is not a plain strided tensor")
    flags = x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg()
    return x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), flags
