"""Checks a backward's arguments. Dynamo guards a forward's, but autograd and its hooks may hand over anything."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fxpasses.compat.tensor_internals import in_dual_level, is_wrapper
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Symbols
from fxpasses.runtime.tensors import LayoutChecker


class ArgumentChecker:
    def __init__(self, executable: Executable, symbols: Symbols) -> None:
        self.checks = [
            (each.value, LayoutChecker(each.layout.at(symbols), executable.device, each.origin, may_overlap=True))
            for each in executable.checks
        ]
        self.others = sorted(set(range(len(executable.inputs))) - {i for i, _ in self.checks})

    def obstacle(self, args: list[Any]) -> str | None:
        """Lays the arguments out as they were traced, and gives the reason if only ATen can take them."""
        reason = None
        for i in self.others:
            if _is_wrapper(args[i]):
                reason = "batched_gradient"
        for i, check in self.checks:
            if check.passes(args[i]):
                continue
            if _is_wrapper(args[i]):
                reason = "batched_gradient"
            else:
                args[i] = check.conform(args[i])
        if in_dual_level() and any(_is_strided(x) and forward_ad.unpack_dual(x)[1] is not None for x in args):
            return "dual_tensor"
        return reason


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _is_wrapper(value: Any) -> bool:
    return _is_strided(value) and is_wrapper(value)
