"""Finds the cuts that the user's rules let be captured, so that a step can be one graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxpasses.compat.operators import OpOverload
from fxpasses.diagnostics.notices import warn_once
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import op_facts
from fxpasses.partition.facts import Facts
from fxpasses.partition.reasons import cut_reasons, value_finding

_VOUCHED_FOR = ("named", "unsafe_tag", "collective", "effect")  # the kinds of reason that a rule overrides


def capturable_cuts(split: Any, cuts: CutSet, device: torch.device) -> tuple[set[str], tuple[str, ...]]:
    """The partitions that then get launch plans too, and the names of the rules that must say yes."""
    names: set[str] = set()
    rules: dict[str, None] = {}
    if not any(entry.capture_if for entry in cuts.entries):
        return names, ()
    for partition in (partition for partition in split.plan.partitions if not partition.capturable):
        nodes = [node for node in split.get_submodule(partition.name).graph.nodes if node.op == "call_function"]
        ops = [node for node in nodes if isinstance(node.target, OpOverload) and cut_reasons(node, cuts, device)]
        entries = [entry for node in ops for entry in cuts.by_overload.get(node.target, ())]
        obstacles = [reason.detail for reason in partition.reasons if reason.kind not in (*_VOUCHED_FOR, "no_launch")]
        obstacles += [finding[1] for node in nodes if (finding := value_finding(node, device, Facts()))]
        if not all(_is_allowed(node, cuts) for node in ops) or (partition.is_cut and not ops):
            continue
        if obstacles and entries:
            message = f"{entries[0].name} stays a cut whatever its capture_if says, because {obstacles[0]}."
            warn_once(
                f"{message} Give it only tensors on {device} whose sizes do not depend on data.",
                partition.reasons[0].source,
            )
        elif not obstacles:
            names.add(partition.name)
            rules |= dict.fromkeys(entry.name for entry in entries)
    return (names, tuple(rules)) if rules else (set(), ())


def _is_allowed(node: fx.Node, cuts: CutSet) -> bool:
    """A wait for a collective goes with the collective."""
    op: Any = node.target
    entries = cuts.by_overload.get(op)
    if entries is None and op_facts(op).awaits_collective:
        return True
    return bool(entries) and all(entry.capture_if for entry in entries or ())
