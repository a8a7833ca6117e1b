"""The code generator's stages, in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from fxpasses.codegen.emit import emit
from fxpasses.codegen.ir.program import LoweredStep, Program
from fxpasses.codegen.ir.steps import Siblings
from fxpasses.codegen.ir.tiling import Tiling
from fxpasses.codegen.ir.verify import verify
from fxpasses.codegen.lower import find_attention, find_operands, lower
from fxpasses.codegen.schedule import schedule
from fxpasses.codegen.templates import Selector
from fxpasses.executable.kernels import Source
from fxpasses.executable.plans import LaunchPlan
from fxpasses.executable.target import Target


@dataclass(frozen=True)
class Generated:
    plan: LaunchPlan
    chosen: Mapping[Source, frozenset[Tiling]]  # for the products in each kernel


def lowered(graph: fx.Graph, target: Target) -> Program[LoweredStep]:
    program = verify(lower(graph, target, torch.are_deterministic_algorithms_enabled()), "lowering")
    return find_operands(find_attention(program))


def tuned(program: Program[LoweredStep], selector: Selector) -> Generated:
    """The stages that are run again for each range of sizes."""
    expanded, decisions = selector.apply(program)
    scheduled = schedule(expanded, selector.target)
    plan = emit(scheduled, selector.target, decisions)
    chosen: dict[Source, frozenset[Tiling]] = defaultdict(frozenset)
    for launch, group in zip(plan.launches, (s for s in scheduled.steps if isinstance(s, Siblings)), strict=True):
        chosen[launch.source] |= {dot.tiling for tiled in group.members for dot in tiled.kernel.dots}
    return Generated(plan, chosen)
