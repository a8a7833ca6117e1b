"""Check a finished plan against the graph, so that a bug here is an error and never a wrong result."""

from __future__ import annotations

from typing import NoReturn

from fxpasses.errors import VerificationError
from fxpasses.partition.dataflow import Dataflow
from fxpasses.partition.plan import Plan


def verify(plan: Plan, flow: Dataflow) -> None:
    """It reads only the plan's plain data, and trusts nothing that the scheduler worked out."""
    position: dict[str, int] = {}
    captured: set[str] = set()
    available = {node.name for node in flow.inputs}
    subgraphs = {node.name for node in flow.subgraphs}
    for partition in plan.partitions:
        if partition.capturable == bool(partition.reasons):
            _fail(f"{partition.name} must either be capturable or have a reason")
        local = {value.name for value in partition.inputs}
        if not local <= available:
            _fail(f"{partition.name} takes {min(local - available)}, which nothing before it provides")
        for node in partition.nodes:
            if node.name in position:
                _fail(f"{node.name} runs twice")
            if not local.issuperset(node.inputs) and (missing := set(node.inputs) - local - subgraphs):
                _fail(f"{node.name} reads {min(missing)}, which {partition.name} does not have by then")
            position[node.name] = len(position)
            local.add(node.name)
        if partition.capturable:
            captured.update(node.name for node in partition.nodes)
        for value in partition.outputs:
            if value.name not in local:
                _fail(f"{partition.name} returns {value.name}, which it does not have")
            available.add(value.name)

    if dropped := [node.name for node in flow.step_of if node.name not in position]:
        _fail(f"{dropped[0]} never runs")
    if missing := {node.name for node in flow.outputs} - available - subgraphs:
        _fail(f"the graph returns {min(missing)}, which no partition does")
    names = [step.nodes[0].name for step in flow.steps]
    for step, name in zip(flow.steps, names, strict=True):
        if step.reasons and name in captured:
            _fail(f"{name} is captured, although {step.reasons[0]}")
        for earlier in step.after:
            if position[names[earlier]] > position[name]:
                _fail(f"{name} runs before {names[earlier]}, which it must follow")


def _fail(problem: str) -> NoReturn:
    raise VerificationError(f"The partition plan is wrong: {problem}. This is a bug in fxpasses; please report it.")
