"""Checks a backward's arguments. Dynamo guards a forward's, but autograd and its hooks may hand over anything."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fxpasses.compat.tensor_internals import in_dual_level, is_wrapper
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import symbols_used
from fxpasses.runtime.tensors import LayoutChecker

_REMEMBERED_SIZES = 1024


class ArgumentChecker:
    """Inputs of one role have like flags, and share a symbolic layout's checker. So a new size sets up few."""

    def __init__(self, executable: Executable) -> None:
        names, device, checks = (
            [symbol.name for symbol in executable.needed_symbols],
            executable.device,
            executable.checks,
        )
        fixed = {it: LayoutChecker(it.layout.at({}), device, "", True) for it in checks if not symbols_used(it.layout)}

        def at(sizes: tuple[int, ...]) -> list[tuple[int, LayoutChecker, str]]:
            symbols = dict(zip(names, sizes, strict=True))
            shared = cache(lambda layout, role: LayoutChecker(layout.at(symbols), device, "", True))
            return [
                (it.value, fixed.get(it) or shared(it.layout, executable.inputs[it.value].role), it.origin)
                for it in checks
            ]

        self.checks_at = lru_cache(_REMEMBERED_SIZES)(at)
        self.others = sorted(set(range(len(executable.inputs))) - {it.value for it in checks})

    def obstacle(self, sizes: tuple[int, ...], args: list[Any]) -> str | None:
        """Lays the arguments out as they were traced, and gives the reason if only ATen can take them."""
        reason = None
        for i in self.others:
            if _is_wrapper(args[i]):
                reason = "batched_gradient"
        for i, check, origin in self.checks_at(sizes):
            if check.passes(args[i]):
                continue
            if _is_wrapper(args[i]):
                reason = "batched_gradient"
            else:
                args[i] = check.conform(args[i], origin)
        if in_dual_level() and any(_is_strided(x) and forward_ad.unpack_dual(x)[1] is not None for x in args):
            return "dual_tensor"
        return reason


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _is_wrapper(value: Any) -> bool:
    return _is_strided(value) and is_wrapper(value)
