"""A graph as the scheduler sees it: steps, the order that they must keep, and the storages that they touch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fxpasses.compat.fx_modules import is_input_check, is_marked_static
from fxpasses.compat.tensor_internals import storage_id
from fxpasses.graphs.nodes import attribute
from fxpasses.ops.cuts import CutSet
from fxpasses.partition.effects import Effects, effects_of
from fxpasses.partition.facts import UNKNOWN, Facts, is_subgraph, tensors
from fxpasses.partition.plan import Reason
from fxpasses.partition.reasons import cut_reasons
from fxpasses.partition.unionfind import UnionFind

GRAPH_INPUT = -1  # the step that "makes" placeholders and attributes


@dataclass(slots=True, eq=False)
class Storage:
    nbytes: int
    maker: int  # a step's index, or GRAPH_INPUT
    is_weight: bool = False
    is_returned: bool = False
    users: list[int] = field(default_factory=list)  # the steps that take it, through any view


@dataclass(slots=True, eq=False)
class FlowStep:
    """One op, with the nodes that pick its results apart. It is placed as a whole."""

    index: int
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    reasons: tuple[Reason, ...]
    effects: Effects
    after: list[int]  # earlier steps that must stay earlier


class Dataflow:
    """Steps are in program order, which always satisfies their `after` lists."""

    def __init__(self, graph: fx.Graph, cuts: CutSet, device: torch.device, facts: Facts) -> None:
        self.graph, self.facts = graph, facts
        self.steps: list[FlowStep] = []
        self.step_of: dict[fx.Node, FlowStep] = {}
        self.inputs: list[fx.Node] = []  # placeholders and attributes
        self.subgraphs: set[fx.Node] = set()
        self.outputs: list[fx.Node] = graph.output_node().all_input_nodes
        # Two views of memory: `storage_of` is what the example did, and counts bytes. `aliases` is what could
        # happen on any input, and orders reads and writes.
        self.storage_of: dict[fx.Node, Storage] = {}
        self.aliases = UnionFind()
        self._shared: dict[Hashable, Storage] = {}
        self._picked_apart: dict[fx.Node, bool] = {}

        known: dict[fx.Node, Effects] = {}
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._add_input(node)
            elif node.op == "output" or is_input_check(node):
                continue
            elif parent := facts.tuple_behind(node):
                self._add_result(node, parent)
            else:
                known[node] = effects_of(node, facts, known)
                self._add_step(node, cut_reasons(node, cuts, device, facts), known[node])
        for node in self.outputs:
            self.storage_of[node].is_returned = True
        self.storages = list(dict.fromkeys(self.storage_of.values()))
        self._order_side_effects()
        if any(step.effects.writes or step.effects.writes_state for step in self.steps):
            self._join_example_aliases()
            self._order_memory()

    def _add_input(self, node: fx.Node) -> None:
        facts = self.facts
        if is_subgraph(node):
            self.subgraphs.add(node)
        else:
            self.inputs.append(node)
        example = attribute(node) if node.op == "get_attr" else facts.examples.get(node, facts.value(node))
        is_weight = node.op == "get_attr" or _is_static(node) or isinstance(example, torch.nn.Parameter)
        storage = Storage(facts.summary(node).nbytes, GRAPH_INPUT, is_weight)
        for tensor in tensors(example):
            identity = storage_id(tensor)
            self.aliases.join(node, identity)
            storage = self._shared.setdefault(identity, storage)
            storage.nbytes = max(storage.nbytes, facts.summary(node).nbytes)
        if example is UNKNOWN:
            self.aliases.join(node, "inputs that nothing is known about")
        self.storage_of[node] = storage

    def _add_step(self, node: fx.Node, reasons: tuple[Reason, ...], effects: Effects) -> None:
        index, inputs = len(self.steps), node.all_input_nodes
        after = [self.step_of[argument].index for argument in inputs if argument in self.step_of]
        self.step_of[node] = step = FlowStep(index, [node], inputs, reasons, effects, after)
        self.steps.append(step)
        for argument in inputs:
            self.storage_of[argument].users.append(index)
        for argument in effects.may_alias:
            if self.facts.summary(argument).devices or self.facts.value(argument) is UNKNOWN:
                self.aliases.join(node, argument)
        if node.op == "call_module" and (effects.may_alias or effects.opaque) and node not in self.facts.observed:
            for identity in _state(node):
                self.aliases.join(node, identity)
        if effects.base is not None:
            self.storage_of[node] = self.storage_of[effects.base]
        else:
            self.storage_of[node] = Storage(self.facts.summary(node).nbytes, index)

    def _add_result(self, node: fx.Node, parent: fx.Node) -> None:
        self.step_of[node] = step = self.step_of[parent]
        step.nodes.append(node)
        key = (parent, str(node.args[1]))
        if key not in self._shared:
            whole = self.storage_of[parent]
            if step.effects.may_alias or not self._only_picked_apart(parent):
                self.aliases.join(key, parent)
                self._shared[key] = whole
            else:  # each result is a storage of its own, which is freed on its own
                self._shared[key] = Storage(self.facts.summary(node).nbytes, step.index)
                whole.nbytes = max(0, whole.nbytes - self._shared[key].nbytes)
        self.aliases.join(node, key)
        self.storage_of[node] = self._shared[key]

    def _only_picked_apart(self, node: fx.Node) -> bool:
        """Whether each user takes one result by its position, so that different positions never alias."""
        if node not in self._picked_apart:
            self._picked_apart[node] = all(
                self.facts.tuple_behind(user) and isinstance(user.args[1], int) and user.args[1] >= 0
                for user in node.users
            )
        return self._picked_apart[node]

    def _join_example_aliases(self) -> None:
        """Fake tensors also show aliasing that a schema leaves out."""
        for node in self.storage_of:
            value = self.facts.value(node)
            if isinstance(value, torch.Tensor):
                self.aliases.join(node, storage_id(value))

    def _order_side_effects(self) -> None:
        last_ordered = last_random = last_opaque = None
        for step in self.steps:
            effects = step.effects
            if step.reasons or effects.pinned:
                if last_ordered is not None:
                    step.after.append(last_ordered)
                last_ordered = step.index
            if effects.random or (step.reasons and self._may_draw_unseen(step)):
                if last_random is not None:
                    step.after.append(last_random)
                last_random = step.index
            if effects.opaque:
                step.after += range(last_opaque or 0, step.index)
                last_opaque = step.index
            elif last_opaque is not None:
                step.after.append(last_opaque)

    def _may_draw_unseen(self, step: FlowStep) -> bool:
        """A custom op can use the generator without a tag that says so."""
        node = step.nodes[0]
        calls = self.facts.calls(node)
        return not calls and step.effects.launches or any(not call.facts.builtin for call in calls)

    def _order_memory(self) -> None:
        """Keep every read of a storage after the write before it, and every write after the accesses before it."""
        find = self.aliases.find
        reshaped = {find(n) for step in self.steps if step.effects.changes_metadata for n in step.effects.writes}
        last_write: dict[Hashable, int] = {}
        reads: dict[Hashable, list[int]] = {}
        for step in self.steps:
            node, effects = step.nodes[0], step.effects
            read = [key for key in map(find, step.inputs) if effects.reads or key in reshaped]
            written = [find(argument) for argument in effects.writes]
            if node.op == "call_module":
                (written if effects.writes_state else read).extend(map(find, _state(node)))
            elif step.reasons and _is_wait(node, self.facts):
                # A collective goes on reading its inputs and writing its result until the wait.
                written += read
                read += [find(n) for started in step.inputs for n in self._inputs_of(started)]
            for key in (*read, *written):
                if key in last_write:
                    step.after.append(last_write[key])
            for key in written:
                step.after += reads.pop(key, ())
            for key in written:
                last_write[key] = step.index
            for key in read:
                reads.setdefault(key, []).append(step.index)

    def _inputs_of(self, node: fx.Node) -> Sequence[fx.Node]:
        return self.step_of[node].inputs if node in self.step_of else ()


def _is_static(node: fx.Node) -> bool:
    """The backend marks weights itself; Dynamo marks them in its own way."""
    return bool(node.meta.get("static") or is_marked_static(node))


def _is_wait(node: fx.Node, facts: Facts) -> bool:
    return any(call.facts.awaits_collective for call in facts.calls(node))


def _state(node: fx.Node) -> list[int]:
    module = attribute(node)
    return [storage_id(tensor) for tensor in (*module.parameters(), *module.buffers())]
