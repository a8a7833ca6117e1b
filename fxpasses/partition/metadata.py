"""The metadata of a split module's nodes. Its containers are copies, and its fake tensors are the original's."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import fx

from fxpasses.partition.describe import Section
from fxpasses.partition.facts import UNKNOWN, Facts

_OF_THE_VALUE = ("val", "example_value", "tensor_meta")
# These describe a call's arguments and its function, so they are untrue of a node that only passes its result on.
_OF_THE_CALL = ("eager_input_vals", "arg_kwarg_vals", "is_wrapped")


def unshared(item: Any) -> Any:
    """A copy of plain containers, at any depth, that holds the same other objects."""
    kind = type(item)
    if kind in (dict, OrderedDict):
        return kind({key: unshared(value) for key, value in item.items()})
    return kind(map(unshared, item)) if kind in (list, tuple, set) else item


def node_meta(node: fx.Node, facts: Facts) -> dict[str, Any]:
    value = facts.values.get(node, UNKNOWN)
    is_known = value is not UNKNOWN and not isinstance(value, torch.nn.Module)
    return unshared({**node.meta, "val": value} if is_known else dict(node.meta))


def result_meta(node: fx.Node, facts: Facts) -> dict[str, Any]:
    """For the node that picks this one's value out of a partition's results."""
    return {key: item for key, item in node_meta(node, facts).items() if key not in _OF_THE_CALL}


def input_meta(node: fx.Node, facts: Facts) -> dict[str, Any]:
    """For the placeholder that is handed this one's value. A size that was read from data is defined by then."""
    meta = result_meta(node, facts)
    meta.pop("unbacked_bindings", None)
    return meta


def outputs_meta(section: Section, copies: dict[fx.Node, fx.Node]) -> dict[str, Any]:
    """For a partition's output node, and for its call: a tuple of each kind of value that all of its outputs have."""
    metas = [copies[node].meta for node in section.outputs]
    witnesses = metas or [section.nodes[0].meta]
    keys = (key for key in _OF_THE_VALUE if all(key in meta for meta in witnesses))
    return {key: tuple(meta[key] for meta in metas) for key in keys}
