"""Decides what each kernel computes, how programs share it out, and which kernels share a launch."""

from __future__ import annotations

from dataclasses import replace

from fxpasses.codegen.ir.program import Kernel, Program
from fxpasses.codegen.ir.verify import verify
from fxpasses.codegen.schedule.fusion import fuse
from fxpasses.codegen.schedule.siblings import share_launches
from fxpasses.codegen.schedule.splitting import split_long_reductions, split_wide_concatenations
from fxpasses.codegen.schedule.tiles import tile
from fxpasses.codegen.target import Target


def schedule(program: Program, target: Target) -> Program:
    steps = split_long_reductions(list(split_wide_concatenations(program.steps)), target)
    fused = verify(replace(program, steps=tuple(fuse(steps))), "fusion")
    tiled = [tile(step, target) if isinstance(step, Kernel) else step for step in fused.steps]
    return replace(program, steps=tuple(share_launches(tiled, target)))
