"""Traces a plain function into a small ATen graph, on the fake tensors of another graph.

Needs: Functionalization in Python, a fake mode's switch for real inputs, and a ShapeEnv's switch for guards.
Why: A pattern must come out as the graph that it is matched in did, and trying one must not narrow that graph's sizes.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.compat.fake_tensors import FakeTensorMode, python_dispatcher, real_tensors
from fxpasses.compat.probing import private_apis_for

with private_apis_for("tracing a pattern"):
    from torch._decomp import core_aten_decompositions
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

__all__ = ["core_aten_decompositions"]


@contextmanager
def faking_constants(mode: FakeTensorMode) -> Iterator[None]:
    """Ops in `mode` then take real tensors too, such as those that a user's function closes over."""
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = allowed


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
    with real_tensors(), mode, faking_constants(mode), guards, python_dispatcher():
        # Autocast's casts are in the graph already.
        with torch.no_grad(), torch._C._DisableAutocast():
            function = dispatch_functionalize(function, FunctionalTensorMode()) if functional else function
            return make_fx(function, table, pre_dispatch=whole_composites)(*arguments)
