"""Brings a graph's fake values up to date after someone else has edited it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor, fx

from fxpasses.compat.fake_tensors import FakeTensor, FakeTensorMode, faking
from fxpasses.compat.symbolic_sizes import expression_of, is_symbolic
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.graphs.nodes import aten, attribute, run_fake, storages, value
from fxpasses.graphs.tracing import fake_of
from fxpasses.ops.facts import is_builtin, op_facts
from fxpasses.ops.nests import leaves

Stamps = Mapping[fx.Node, tuple[Any, Any]]  # for each node, what its fake value came of, and that value


def fake_modes(graph: fx.Graph) -> set[FakeTensorMode]:
    return {x.fake_mode for node in graph.nodes for x in leaves(value(node)) if isinstance(x, FakeTensor)}


def stamps(graph: fx.Graph) -> Stamps:
    """To be taken while the fake values are right."""
    return {node: (_stamp(node, value(node)), value(node)) for node in graph.nodes}


def stale_nodes(graph: fx.Graph, before: Stamps) -> Iterator[fx.Node]:
    """Those that are new, or whose arguments have changed. The caller must mend each before it asks for the next."""
    for node in list(graph.nodes):
        if node.op in ("placeholder", "output"):
            continue
        stamp, fake = before.get(node, (None, None))
        if stamp is not None and stamp == _stamp(node, fake):
            node.meta["val"] = fake
        else:
            yield node


def recompute(node: fx.Node, mode: FakeTensorMode) -> None:
    node.meta.pop("tensor_meta", None)
    if node.op == "get_attr":
        node.meta["val"] = fake_of(attribute(node), mode)
    elif not node.meta.get("unbacked_bindings"):  # other nodes know its sizes by their symbols
        args, kwargs = fx.map_arg((node.args, node.kwargs), _argument)
        if is_builtin(node.target) and op_facts(node.target).changes_metadata:
            args = (run_fake(aten.detach.default, args[:1], {}), *args[1:])
        with faking(mode):
            node.meta["val"] = run_fake(node.target, args, kwargs, mode)


def layout_of(fake: Any) -> Hashable:
    """Equal for values that an op cannot tell apart while tracing. Comparing them adds no guard."""
    if isinstance(fake, Tensor):
        numbers = (*fake.shape, *fake.stride(), fake.storage_offset()) if not fake.is_sparse else fake.shape
        return fake.dtype, fake.device, fake.is_conj(), fake.is_neg(), tuple(map(layout_of, numbers))
    if isinstance(fake, list | tuple):
        return tuple(map(layout_of, fake))
    # Python holds 1, 1.0 and True equal, but ops do not.
    return expression_of(fake) if is_symbolic(fake) else repr(fake)


def _argument(node: fx.Node) -> Any:
    return attribute(node) if node.op == "get_attr" and not isinstance(value(node), Tensor) else value(node)


def _stamp(node: fx.Node, fake: Any) -> Any:
    """The storages of its arguments count only where its value lies in one of them."""
    given = list(leaves(value((node.args, node.kwargs))))
    own = storages(fake)
    shared = [i for i, x in enumerate(given) if isinstance(x, Tensor) and storage_id(x) in own]
    constant = id(attribute(node)) if node.op == "get_attr" else None
    return node.op, node.target, constant, list(node.kwargs), list(map(layout_of, given)), shared
