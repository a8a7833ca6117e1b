"""Name the partitions, find what crosses between them, and write it all down as a Plan."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import fx

from fxpasses.graphs.nodes import attribute
from fxpasses.graphs.sources import module_path, source_line
from fxpasses.ops.cuts import CutSet
from fxpasses.partition.dataflow import Dataflow
from fxpasses.partition.facts import UNKNOWN, label, tensors
from fxpasses.partition.fingerprint import fingerprint, size_text
from fxpasses.partition.matching import unused_names
from fxpasses.partition.plan import NodeInfo, Partition, Plan, Reason, ValueInfo
from fxpasses.partition.schedule import Group
from fxpasses.partition.symbols import SymbolSources


@dataclass(frozen=True)
class Section:
    """A partition, in terms of the original graph's nodes."""

    name: str
    group: Group
    nodes: list[fx.Node]
    inputs: list[fx.Node]  # in order of first use, so that repeated layers agree; then those that give symbols
    outputs: list[fx.Node]


def cut_into_sections(gm: fx.GraphModule, flow: Dataflow, groups: list[Group]) -> list[Section]:
    taken = {node.name for node in gm.graph.nodes}.union(dir(gm))
    counts = {"partition": 0, "cut": 0, "views": 0}
    stages = [flow.inputs, *([node for step in group.steps for node in step.nodes] for group in groups)]
    symbols, parts = SymbolSources(stages, flow.facts), []
    for stage, group in enumerate(groups, start=1):
        kind = "partition" if group.capturable else "cut" if any(step.reasons for step in group.steps) else "views"
        name = f"{kind}_{counts[kind]}"
        counts[kind] += 1
        while name in taken:
            name += "_"
        own = set(stages[stage])
        used = dict.fromkeys(node for step in group.steps for node in step.inputs)
        inputs = [node for node in used if node not in own and node not in flow.subgraphs]
        parts.append((name, group, stages[stage], inputs + symbols.lacking(inputs, stage)))
    wanted = {*flow.outputs, *(node for *_, inputs in parts for node in inputs)}
    return [
        Section(name, group, nodes, inputs, [node for node in nodes if node in wanted])
        for name, group, nodes, inputs in parts
    ]


def describe(flow: Dataflow, sections: list[Section], cuts: CutSet, device: torch.device, notes: list[str]) -> Plan:
    describer = _Describer(flow, sections)
    unused, name_notes = unused_names(flow.graph, cuts, flow.facts)
    return Plan(
        partitions=tuple(describer.partition(position, section) for position, section in enumerate(sections)),
        unused=tuple(unused),
        unchecked=tuple(_unchecked(flow)),
        notes=(*notes, *name_notes),
        inputs=tuple(describer.value(node, describer.written_after(node, -1)) for node in flow.inputs),
        outputs=tuple(describer.value(node, False) for node in flow.outputs),
        device=str(device),
    )


class _Describer:
    def __init__(self, flow: Dataflow, sections: list[Section]) -> None:
        self.flow, self.facts = flow, flow.facts
        self.producer = {node: section.name for section in sections for node in section.outputs}
        self.written = [
            {flow.aliases.find(node) for step in section.group.steps for node in step.effects.writes}
            for section in sections
        ]
        self.last_write = {key: position for position, keys in enumerate(self.written) for key in keys}
        self.described: dict[tuple[fx.Node, bool], ValueInfo] = {}

    def written_after(self, node: fx.Node, position: int) -> bool:
        return self.last_write.get(self.flow.aliases.find(node), -1) > position

    def partition(self, position: int, section: Section) -> Partition:
        find, written = self.flow.aliases.find, self.written[position]
        reasons = tuple(dict.fromkeys(reason for step in section.group.steps for reason in step.reasons))
        if not reasons and not section.group.capturable:
            first = section.nodes[0]
            detail = f"{label(first)} launches nothing, so there is nothing to capture"
            reasons = (Reason("no_launch", detail, source_line(first)),)
        return Partition(
            name=section.name,
            nodes=tuple(map(_node_info, section.nodes)),
            capturable=section.group.capturable,
            reasons=reasons,
            inputs=tuple(self.value(node, find(node) in written) for node in section.inputs),
            outputs=tuple(self.value(node, self.written_after(node, position)) for node in section.outputs),
            bytes_in=self.crossing(section.inputs),
            bytes_out=self.crossing(section.outputs),
            fingerprint=fingerprint(
                section.nodes, section.inputs, section.outputs, self.sharing(section.inputs), self.facts
            ),
        )

    def sharing(self, inputs: list[fx.Node]) -> list[int]:
        first: dict[Hashable, int] = {}
        return [first.setdefault(self.flow.storage_of[node], position) for position, node in enumerate(inputs)]

    def crossing(self, nodes: Iterable[fx.Node]) -> int:
        storages = {self.flow.storage_of[node] for node in nodes}
        return sum(storage.nbytes for storage in storages if not storage.is_weight)

    def value(self, node: fx.Node, mutated: bool) -> ValueInfo:
        if (node, mutated) not in self.described:
            value = self.facts.value(node)
            dtype, shape = None if value is UNKNOWN else type(value).__name__, None
            if isinstance(value, torch.Tensor):
                dtype = str(value.dtype).removeprefix("torch.")
                shape = () if value.is_nested else tuple(map(size_text, value.shape))
            nbytes, is_weight = self.facts.summary(node).nbytes, self.flow.storage_of[node].is_weight
            info = ValueInfo(node.name, dtype, shape, nbytes, self.producer.get(node), is_weight, mutated)
            self.described[node, mutated] = info
        return self.described[node, mutated]


def _node_info(node: fx.Node) -> NodeInfo:
    inputs = tuple([argument.name for argument in node.all_input_nodes])
    return NodeInfo(node.name, label(node), inputs, source_line(node), module_path(node))


def _unchecked(flow: Dataflow) -> Iterable[str]:
    facts = flow.facts
    heads = [step.nodes[0] for step in flow.steps]
    if unknown := [node for node in heads if node.users and facts.value(node) is UNKNOWN]:
        failed = next((node for node in unknown if node in facts.failures), None)
        remedy = (
            f"{failed.name} failed on fake tensors with {facts.failures[failed]}" if failed else "pass example_inputs"
        )
        yield f"devices, data-dependent shapes, boolean masks, sparse results and bytes, for {_some(unknown)}: {remedy}"
    unseen = [
        step.nodes[0]
        for step in flow.steps
        if step.nodes[0] not in facts.observed and not step.reasons and _hides_ops(step.nodes[0], step.effects.opaque)
    ]
    if unseen:
        yield f"the ops called inside {_some(unseen)}, named ones included"
    if opaque := [step.nodes[0] for step in flow.steps if step.effects.opaque and not step.reasons]:
        yield f"the side effects of {_some(opaque)}: nothing was moved past them"
    for name in sorted(facts.undecided):
        yield f"the predicate for {name}, which needs example_inputs: every call was cut"
    placeholders = [node for node in flow.inputs if node.op == "placeholder" and tensors(facts.value(node))]
    if not facts.knows_input_aliasing and len(placeholders) > 1:
        written = {flow.aliases.find(node) for step in flow.steps for node in step.effects.writes}
        if any(flow.aliases.find(node) in written for node in placeholders):
            yield "overlap between inputs, one of which is written; none was assumed: pass example_inputs"


def _hides_ops(node: fx.Node, opaque: bool) -> bool:
    if node.op == "call_module":
        return not isinstance(attribute(node), fx.GraphModule)
    return opaque or node.target is operator.matmul


def _some(nodes: list[fx.Node]) -> str:
    names = ", ".join(node.name for node in nodes[:3])
    return names if len(nodes) <= 3 else f"{names} and {len(nodes) - 3} more nodes"
