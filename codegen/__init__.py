"""One ATen graph in; Triton kernels and a launch program out. Nothing here knows of cuts or of CUDA graphs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx

from fxpasses.codegen.emit import emit
from fxpasses.codegen.ir.program import Program
from fxpasses.codegen.ir.verify import verify
from fxpasses.codegen.lower import lower
from fxpasses.codegen.schedule import schedule
from fxpasses.codegen.target import Target
from fxpasses.codegen.templates import Decision, Selector


@dataclass(frozen=True)
class Generated:
    program: Program  # of Launches and Calls
    decisions: tuple[Decision, ...]


def generate(graph: fx.Graph, selector: Selector) -> Generated:
    deterministic = torch.are_deterministic_algorithms_enabled()
    program = verify(lower(graph, selector.target, deterministic), "lowering")
    program, decisions = selector.apply(program)
    return Generated(finish(program, selector.target), decisions)


def finish(program: Program, target: Target) -> Program:
    """The stages after the choice of templates, which autotuning runs on each candidate."""
    return emit(schedule(program, target), target)
