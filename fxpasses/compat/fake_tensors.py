"""Fake tensors, and the modes that ops run in.

Needs: FakeTensor and its mode, TorchDispatchMode, and the switches that suspend modes.
Why: Graphs carry fake values, and their ops are run on them to learn what they do.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from fxpasses.compat.probing import private_apis_for

with private_apis_for("fake tensors"):
    from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "python_dispatcher", "unset_fake_temporarily"]

real_tensors = _disable_current_modes


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops in `mode`, without leaving it symbols that its owner would have to account for."""
    symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with mode, symbols, torch.no_grad():
        yield


def forget_constant(tensor: torch.Tensor) -> torch.Tensor:
    """A fake tensor that knows its value would run real kernels."""
    if isinstance(tensor, FakeTensor):
        tensor.constant = None
    return tensor
