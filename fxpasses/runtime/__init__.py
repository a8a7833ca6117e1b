"""Runs a split graph: uncaptured at first, then as recordings with the cut ops between them."""

from fxpasses.runtime.assembly import assemble, symbols_of
from fxpasses.runtime.boundary import boundary_of
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.replay import staged_at_first
from fxpasses.runtime.runner import Runner
from fxpasses.runtime.script import Script
from fxpasses.runtime.timing import time_programs
from fxpasses.runtime.work import compile_programs

__all__ = [
    "Kernels",
    "Runner",
    "Script",
    "assemble",
    "boundary_of",
    "compile_programs",
    "staged_at_first",
    "symbols_of",
    "time_programs",
]
