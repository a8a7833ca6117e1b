"""Traces a plain function into a small ATen graph, on the fake tensors of another graph.

Needs: Functionalization in Python, a fake mode's switch for real inputs, and a ShapeEnv's hooks for guards.
Why: A pattern must come out as the graph that it is matched in did, and trying one must not narrow that graph's sizes.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.compat.fake_tensors import FakeTensorMode, python_dispatcher, real_tensors
from fxpasses.compat.probing import private_apis_for

with private_apis_for("tracing a pattern"):
    from torch._decomp import core_aten_decompositions
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

__all__ = ["core_aten_decompositions"]

_NOISY = ("torch._subclasses.fake_tensor", "torch.fx.experimental.recording", "torch.fx.experimental.symbolic_shapes")


@contextmanager
def faking_constants(mode: FakeTensorMode) -> Iterator[None]:
    """Ops in `mode` then take real tensors too, such as those that a user's function closes over."""
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = allowed


@contextmanager
def _quietly() -> Iterator[None]:
    """torch logs a traceback for an op that refuses its fake arguments, which is how most guesses end."""
    loggers = list(map(logging.getLogger, _NOISY))
    for logger in loggers:
        logger.addFilter(_never)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(_never)


def _never(record: logging.LogRecord) -> bool:
    return False


class NeedsGuard(Exception):
    """Something holds at the example's sizes, and not at all that the graph allows."""


@contextmanager
def refusing_guards(mode: FakeTensorMode) -> Iterator[None]:
    """For a graph whose guards nobody checks. The hook is called just before one would be added."""
    shapes: Any = mode.shape_env

    def refuse(condition: Any, outcome: Any) -> None:
        if not any(
            guard.expr in (condition, ~condition)
            for guard in shapes.guards
            if condition.is_Boolean or condition.is_Relational
        ):
            raise NeedsGuard(f"it depends on {condition}, which nothing would check when the graph runs")

    with _quietly(), mock.patch.object(shapes, "_check_frozen", refuse) if shapes else nullcontext():
        yield


def inductors_decompositions() -> dict[Any, Any] | None:
    """Its table, if Inductor is at work in this process. It refuses the ops in that after its own tracing."""
    module = sys.modules.get("torch._inductor.decomposition")
    return dict(module.select_decomp_table()) if module else None


def traced_in(
    mode: FakeTensorMode,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    table: Mapping[Any, Any],
    functional: bool,
    whole_composites: bool,
    adds_guards: bool,
) -> fx.GraphModule:
    guards = nullcontext() if adds_guards or mode.shape_env is None else mode.shape_env.suppress_guards()
    with _quietly(), real_tensors(), mode, faking_constants(mode), guards, python_dispatcher():
        # Autocast's casts are in the graph already.
        with torch.no_grad(), torch._C._DisableAutocast():
            function = dispatch_functionalize(function, FunctionalTensorMode()) if functional else function
            return make_fx(function, table, pre_dispatch=whole_composites)(*arguments)
