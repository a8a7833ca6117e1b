"""Keep whole traces on disk, so that a second process skips AOTAutograd.

Torch's own key covers Dynamo's graph, its inputs and torch's settings. What it overlooks is added here, and a graph
that depends on something with no key is not stored.
"""

from __future__ import annotations

import logging
import operator
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.cache import Store, digest
from fxpasses.frontend import compat, nodes
from fxpasses.frontend.compat import OpOverload

log = logging.getLogger("fxpasses.cache")

_VARIANTS = 8  # entries for one graph that differ in what they assume about its symbolic sizes


@dataclass(frozen=True)
class GraphCache:
    """`key` covers all that `compile_graph` depends on. `on_load` gets each compiled object that was loaded."""

    store: Store
    key: str
    on_load: Callable[[Any], None]


class TraceEntries:
    """The stored traces of one Dynamo graph."""

    def __init__(self, store: Store, key: str, keyed_ops: frozenset[OpOverload]) -> None:
        self.store, self.key, self.keyed_ops = store, key, keyed_ops
        self.storable = True
        self.direct_writes: tuple[int, ...] | None = None
        self.loaded: list[Any] = []
        self.error: Exception | None = None

    def inspect(self, gm: fx.GraphModule) -> None:
        """Refuse to store an ATen graph that holds more than the key has seen."""
        for module in nodes.graphs_of(gm):
            for op in map(nodes.called_op, module.graph.nodes):
                unseen = isinstance(op, OpOverload) and not nodes.is_builtin(op) and op not in self.keyed_ops
                # A user's Triton kernel is an index into a table of this process.
                if unseen or op in (compat.triton_kernel_wrapper_functional, compat.triton_kernel_wrapper_mutation):
                    log.debug("not storing the trace: it calls %s", op)
                    self.storable = False

    def load(self, key: str, holds: Callable[[str | None], bool]) -> tuple[Any, list[Any]] | None:
        try:
            for guards, data in self._variants(key).items():
                if holds(guards):
                    with compat.real_tensors():
                        self.loaded, (entry, self.direct_writes) = map(pickle.loads, data)
                    return entry, self.loaded
        except Exception as error:  # The bytes passed their checksum, so this is a bug, and torch would hide it.
            self.error = error
        return None

    def save(self, key: str, guards: str | None, entry: Any, compiled: list[Any]) -> None:
        if not self.storable:
            return
        with compat.real_tensors():
            # Torch's entry may hold local functions and the like, which pickle refuses with other errors.
            data = _pickled(compiled), _pickled((entry, self.direct_writes), AttributeError, TypeError)
        if None in data:
            return
        variants = [*{**self._variants(key), guards: data}.items()][-_VARIANTS:]
        self.store.put(digest(self.key, key), pickle.dumps(dict(variants)))

    def _variants(self, key: str) -> dict[str | None, Any]:
        data = self.store.get(digest(self.key, key))
        return {} if data is None else pickle.loads(data)


def _pickled(thing: object, *refusals: type[Exception]) -> bytes | None:
    try:
        return pickle.dumps(thing)
    except (pickle.PicklingError, *refusals) as error:
        log.debug("not storing the trace: %s", error)
        return None


def entries_for(
    cache: GraphCache, gm: fx.GraphModule, static: frozenset[int], decompositions: Mapping[Any, Any]
) -> TraceEntries | None:
    """Where the traces of Dynamo's graph `gm` are kept, or None if no key could tell when they are stale."""
    parts: list[object] = [
        cache.key,
        sorted(static),
        sorted(map(str, decompositions)),
        compat.autocast_dtypes(),
        compat.attention_settings(),
        (torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch.backends.cudnn.enabled),
    ]
    keyed_ops = set()
    for module in nodes.graphs_of(gm):
        inputs = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        for node in module.graph.nodes:
            if node.op == "call_module":
                return None  # the module's code is not in the graph
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(module)
                if isinstance(constant, Tensor) and id(constant) not in inputs:
                    if type(constant) is not Tensor or constant.layout != torch.strided or constant.is_meta:
                        return None
                    with compat.real_tensors():
                        parts.append(constant.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
            for op in _custom_ops(node.target):
                results = compat.tree_leaves(node.meta.get("example_value"))
                # These run Python of the user's during the trace: a body, a cast rule or an autograd formula.
                if compat.is_composite(op) or op in decompositions or compat.has_autocast_rule(op):
                    return None
                if any(getattr(result, "requires_grad", False) for result in results):
                    return None
                # Dynamo has just run the fake implementation, so that is keyed by what it returned.
                parts += [str(compat.schema(op)), sorted(map(str, op.tags)), compat.effect_of(op)]
                parts += map(_describe, results)
                keyed_ops.add(op)
    return TraceEntries(cache.store, digest(*parts), frozenset(keyed_ops))


def _custom_ops(target: Any) -> list[OpOverload]:
    if isinstance(target, compat.OpOverloadPacket):
        return [op for name in target.overloads() for op in _custom_ops(getattr(target, name))]
    return [target] if isinstance(target, OpOverload) and not nodes.is_builtin(target) else []


def _describe(fake: Any) -> object:
    if not isinstance(fake, Tensor):
        return fake
    place = (fake.stride(), fake.storage_offset()) if fake.layout == torch.strided else fake.layout
    return fake.dtype, fake.device, fake.shape, place
