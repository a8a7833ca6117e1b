"""Checks a backward's arguments. Dynamo guards a forward's, but autograd and its hooks may hand over anything."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fxpasses.compat.tensor_internals import in_dual_level, is_wrapper
from fxpasses.devices import DeviceBackend
from fxpasses.ops.nests import map_leaves
from fxpasses.runtime.script import Op, Receive, Script, Slot
from fxpasses.runtime.tensors import Check, Symbols


class Admission:
    def __init__(self, script: Script, symbols: Symbols) -> None:
        self.checks = [
            (each.slot, Check(each.layout.at(symbols), script.device, each.origin, may_overlap=True))
            for each in script.received
            if each.layout is not None
        ]
        self.others = sorted(set(range(script.inputs)) - {slot for slot, _ in self.checks})

    def obstacle(self, args: list[Any]) -> str | None:
        """Lays the arguments out as they were traced, and gives the reason if only ATen can take them."""
        reason = None
        for slot in self.others:
            if _is_wrapper(args[slot]):
                reason = "batched_gradient"
        for slot, check in self.checks:
            if check.passes(args[slot]):
                continue
            if _is_wrapper(args[slot]):
                reason = "batched_gradient"
            else:
                args[slot] = check.conform(args[slot])
        if in_dual_level() and any(_is_strided(x) and forward_ad.unpack_dual(x)[1] is not None for x in args):
            return "dual_tensor"
        return reason


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _is_wrapper(value: Any) -> bool:
    return _is_strided(value) and is_wrapper(value)


def run_eagerly(script: Script, backend: DeviceBackend, args: list[Any]) -> list[Any]:
    """Runs a script that has no generated partitions through every layer of the dispatcher."""
    frame = dict(enumerate(args)) | dict(script.constants)
    args.clear()
    for stage, dead in zip(script.stages, script.dead, strict=True):
        if isinstance(stage, Op):
            given, named = map_leaves(
                lambda x: frame[x.index] if isinstance(x, Slot) else x, (stage.args, stage.kwargs)
            )
            frame[stage.result] = (backend.adapt(stage.target) or stage.target)(*given, **named)
        else:
            assert isinstance(stage, Receive)
            frame[stage.slot] = frame[stage.slot].clone()
        for slot in dead:
            del frame[slot]
    return [frame[slot] for slot in script.results]
