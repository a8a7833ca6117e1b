"""The user's passes for one Dynamo graph: their key, and what running them leaves to do."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxpasses import passes
from fxpasses.codegen.lower import decompositions
from fxpasses.compiler.compiled import Rewritten
from fxpasses.errors import NotStorable
from fxpasses.frontend.named_ops import protected, restore_composites, sparing_named_ops
from fxpasses.frontend.tracing import AtenGraph
from fxpasses.graphs import nodes
from fxpasses.graphs.tracing import Dialect
from fxpasses.ops.copies import bytes_of, cloned
from fxpasses.ops.cuts import CutSet
from fxpasses.options import Options
from fxpasses.passes.users.keys import passes_key
from fxpasses.passes.users.protocol import UserPass
from fxpasses.passes.users.running import run_pass
from fxpasses.passes.users.verifying import PassCheck, Version, outline

log = logging.getLogger("fxpasses.cache")


class PassRunner:
    def __init__(self, each: Sequence[UserPass], cuts: CutSet, options: Options) -> None:
        self.passes, self.cuts, self.verify = each, cuts, options.verify
        self.owes_a_reason = options.cache
        self.key = self.key_when_last_run = self._present_key()  # None if there is none
        self.added_opaque_ops = False

    def _present_key(self) -> str | None:
        try:
            return passes_key(self.passes)
        except NotStorable as reason:
            self._drop_key(f"{reason}. Give it a uuid() method")
            return None

    def _drop_key(self, reason: str) -> None:
        if self.owes_a_reason:
            log.warning("not caching this graph, because %s.", reason)
        self.key, self.owes_a_reason = None, False

    def run(self, graph: AtenGraph, listings: list[tuple[str, str]] | None) -> Rewritten:
        # A pass may keep count of its own work. But a backward comes later, and another change would go unseen.
        if self.key and self._present_key() != self.key_when_last_run:
            self._drop_key("its passes have changed since it began to be compiled")
        gm, infos = graph.gm, []
        table, named = sparing_named_ops(decompositions(), self.cuts), frozenset(self.cuts.overloads)
        dialect = Dialect(table, functional=True, kept=named, finish=restore_composites, is_compiled=True)
        versions: list[Version] = [("", self._runnable(gm))] if self.verify else []
        opaque, writes = self._opaque(gm), _writes(gm)
        for each in self.passes:
            before, random_state = outline(gm.graph) if self.verify else None, _random_state()
            with protected(self.cuts):  # as while the graph itself was traced
                infos += run_pass(each, gm, dialect)
            if _random_state() != random_state:
                self._drop_key(f"the pass {each.name} draws random numbers. Draw them beforehand, and close over them")
            if self.verify and outline(gm.graph) != before:
                versions.append((each.name, self._runnable(gm)))
            passes.list_graph(each.name, gm, listings)
        self.key_when_last_run = self.key and self._present_key()
        if self.added_opaque_ops:  # they may own what the forward saves, which the backward must then not overwrite
            graph = dataclasses.replace(graph, expendable_inputs=frozenset())
        self.added_opaque_ops |= not self._opaque(gm) <= opaque
        check = PassCheck(versions) if len(versions) > 1 else None
        return Rewritten(graph, tuple(infos), _writes(gm) == writes, check)

    def _opaque(self, gm: fx.GraphModule) -> set[tuple[fx.Node, Any]]:
        return {(node, node.target) for node in gm.graph.nodes if nodes.is_opaque(node, self.cuts)}

    def _runnable(self, gm: fx.GraphModule) -> fx.GraphModule:
        """A copy in which each op is called as the real call will call it."""
        passes.run_passes(passes.UNWRAPPING, own := _snapshot(gm), self.cuts)
        return own


def _snapshot(gm: fx.GraphModule) -> fx.GraphModule:
    """With bodies and constants of its own, which a later pass may edit."""

    def copied(held: Any) -> Any:
        return _snapshot(held) if isinstance(held, fx.GraphModule) else cloned(held)

    attributes = {node.target: copied(nodes.attribute(node)) for node in gm.graph.find_nodes(op="get_attr")}
    return fx.GraphModule(attributes, copy.deepcopy(gm.graph))


def _random_state() -> list[bytes]:
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return list(map(bytes_of, states))


def _writes(gm: fx.GraphModule) -> list[Any]:
    return [(node.name, node.target) for node in gm.graph.nodes if nodes.written_by(node)]
