"""Decides what each kernel computes, how programs share it out, and which kernels share a launch."""

from __future__ import annotations

from fxpasses.codegen.ir.program import ExpandedStep, Program, ScheduledStep
from fxpasses.codegen.ir.steps import Kernel
from fxpasses.codegen.ir.verify import verify
from fxpasses.codegen.schedule.fusion import fuse
from fxpasses.codegen.schedule.layouts import choose_layouts
from fxpasses.codegen.schedule.siblings import share_launches
from fxpasses.codegen.schedule.splitting import split_long_reductions, split_wide_concatenations
from fxpasses.codegen.schedule.tiles import tile
from fxpasses.executable.target import Target


def schedule(program: Program[ExpandedStep], target: Target) -> Program[ScheduledStep]:
    steps = split_long_reductions(list(split_wide_concatenations(choose_layouts(program.steps))), target)
    fused = verify(program.with_steps(fuse(steps, target)), "fusion")
    tiled = [tile(step, target) if isinstance(step, Kernel) else step for step in fused.steps]
    return program.with_steps(share_launches(tiled, target))
