"""The pass itself: every stage in order, and the module that runs the plan."""

from __future__ import annotations

import contextlib
import gc
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.compat.fx_modules import attach, copy_signature, is_input_check, own_meta, share_state
from fxpasses.compat.probing import private_apis_for
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.partition.dataflow import Dataflow
from fxpasses.partition.describe import Section, cut_into_sections, describe
from fxpasses.partition.facts import Facts, main_device
from fxpasses.partition.metadata import input_meta, node_meta, outputs_meta, result_meta, unshared
from fxpasses.partition.observe import gather_facts
from fxpasses.partition.schedule import schedule
from fxpasses.partition.verify import verify


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The pass makes many objects and almost no garbage, so each collection would scan the heap for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
@private_apis_for("partitioning")
def apply_partition_pass(
    gm: fx.GraphModule | torch.export.ExportedProgram, ops: Any = None, *, example_inputs: Sequence[Any] | None = None
) -> fx.GraphModule:
    """Split a graph at `ops`, and at whatever else a CUDA graph cannot hold, into the fewest capturable partitions.

    `ops` is an op's name, an op object or a `Rule`, or a list of them; None reads Inductor's
    `custom_should_partition_ops`. `example_inputs` supplies the metadata that a graph lacks, through fake tensors.

    The result is called as `gm` is and shares its parameters; `gm` is not changed. Its `.plan` lists the partitions,
    and each is a submodule of that name, which takes `partition.inputs` and returns a tuple of `partition.outputs`.
    These keep the graph's metadata, so that another compiler can take them.
    """
    gm = _as_graph_module(gm)
    cuts = resolve_cuts(ops)
    facts = gather_facts(gm, example_inputs)
    device = main_device(gm.graph, facts)
    flow = Dataflow(gm.graph, cuts, device, facts)
    groups, notes = schedule(flow)
    sections = cut_into_sections(gm, flow, groups)
    plan = describe(flow, sections, cuts, device, notes)
    verify(plan, flow)
    split = _build(gm, flow, sections)
    attach(split, "plan", plan)
    return split


def _as_graph_module(program: Any) -> fx.GraphModule:
    module = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    if not isinstance(module, fx.GraphModule):
        raise TypeError(
            f"apply_partition_pass takes an fx.GraphModule or an ExportedProgram, not {type(program).__name__}. "
            "Trace it first, with torch.export.export, make_fx or torch.fx.symbolic_trace."
        )
    if not module.graph.find_nodes(op="output"):
        raise ValueError("The graph has no output node. Finish it with graph.output(...).")
    return module


def _build(gm: fx.GraphModule, flow: Dataflow, sections: list[Section]) -> fx.GraphModule:
    facts, graph = flow.facts, fx.Graph()
    copy_signature(gm.graph, graph)
    split = fx.GraphModule(torch.nn.Module(), fx.Graph(), class_name="SplitModule")
    split.training = gm.training
    split.meta.update(unshared(gm.meta))
    share_state(gm, split)

    copies: dict[fx.Node, fx.Node] = {}
    checks = [node for node in gm.graph.find_nodes(op="call_module") if is_input_check(node)]
    for node in (*sorted(flow.inputs, key=lambda node: node.op != "placeholder"), *checks):
        copies[node] = _copy(node, graph, copies, facts)
        if node.op == "get_attr" and not hasattr(split, root := str(node.target).partition(".")[0]):
            setattr(split, root, getattr(gm, root))
    for section in sections:
        call = graph.create_node("call_module", section.name, tuple(copies[node] for node in section.inputs))
        for position, node in enumerate(section.outputs):
            copies[node] = graph.create_node("call_function", operator.getitem, (call, position), name=node.name)
            copies[node].meta.update(result_meta(node, facts))
        call.meta.update(outputs_meta(section, copies))
    _copy(gm.graph.output_node(), graph, copies, facts)

    split.graph = graph  # before the submodules are added, or torch would generate their code a second time
    for section in sections:
        split.add_module(section.name, _submodule(gm, flow, section))
    if gm.graph.find_nodes(op="call_module", sort=False):
        split.register_state_dict_post_hook(_drop_repeated_keys)
        split.register_load_state_dict_post_hook(_excuse_repeated_keys)
    return split


def _submodule(gm: fx.GraphModule, flow: Dataflow, section: Section) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in section.inputs:
        copies[node] = graph.create_node("placeholder", node.name, name=node.name)
        copies[node].meta.update(input_meta(node, flow.facts))
    subgraphs = [node for step in section.group.steps for node in step.inputs if node in flow.subgraphs]
    for node in (*dict.fromkeys(subgraphs), *section.nodes):
        copies[node] = _copy(node, graph, copies, flow.facts)
    graph.output(tuple(copies[node] for node in section.outputs)).meta.update(outputs_meta(section, copies))
    piece = fx.GraphModule(gm, graph, class_name=section.name)
    piece.meta.update(unshared(own_meta(gm)))
    return piece


# A module that a partition calls is a child of both the partition and the top module. These two hooks leave it in
# `state_dict` once, under its original name, so that checkpoints load into the original and the split alike.


def _drop_repeated_keys(split: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    repeated = tuple(f"{prefix}{partition.name}." for partition in split.plan.partitions)
    for key in [key for key in state if key.startswith(repeated)]:
        del state[key]


def _excuse_repeated_keys(split: Any, incompatible: Any) -> None:
    names = {partition.name for partition in split.plan.partitions}
    incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if names.isdisjoint(key.split("."))]


def _copy(node: fx.Node, graph: fx.Graph, copies: dict[fx.Node, fx.Node], facts: Facts) -> fx.Node:
    args: Any = fx.node.map_arg(node.args, copies.__getitem__)
    kwargs: Any = fx.node.map_arg(node.kwargs, copies.__getitem__) if node.kwargs else None
    copy = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
    copy.meta.update(node_meta(node, facts))
    return copy
