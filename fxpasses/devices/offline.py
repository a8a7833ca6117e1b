"""Compiles for NVIDIA cards that are not there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.devices.base import DeviceBackend, KernelTask
from fxpasses.devices.building import compile_binary
from fxpasses.devices.cuda import cuda_target
from fxpasses.errors import OptionError
from fxpasses.executable.kernels import Binary, Source, Variant
from fxpasses.executable.target import Target


@dataclass(frozen=True)
class Card:
    arch: int
    processors: int
    shared_memory: int

    @property
    def platform(self) -> str:
        return f"sm_{self.arch}"


# One for each architecture. Code that was tuned for it is right on the others, which have as much shared memory.
CARDS = {
    "A100": Card(80, 108, 166_912),
    "A10": Card(86, 72, 101_376),
    "L4": Card(89, 58, 101_376),
    "H100": Card(90, 132, 232_448),
    "B200": Card(100, 148, 232_448),
    "RTX5090": Card(120, 170, 101_376),
}


def cards_named(target: Any) -> list[Card]:
    """Takes what a user gave as `target`: a name such as "sm_90", or a list of them."""
    known = {card.platform: card for card in CARDS.values()}
    names = list(target) if isinstance(target, list | tuple) else [target]
    if not names or not all(isinstance(name, str) and name in known for name in names):
        choices = ", ".join(f"{card.platform} ({name})" for name, card in CARDS.items())
        raise OptionError(f"target must be one or more of {choices}, and is {target!r}.")
    return [known[name] for name in dict.fromkeys(names)]


class OfflineBackend(DeviceBackend):
    """A loaded kernel is just its binary, and a launch does nothing."""

    def __init__(self, name: str, card: Card, tf32: bool = False) -> None:
        self.name, self.config, self.tf32 = name, card, tf32

    def target(self, device: torch.device) -> Target:
        card = self.config
        return cuda_target(device.type, self.name, card.arch, card.processors, card.shared_memory, 0, self.tf32)

    def binary_family(self, device: torch.device) -> str:
        return self.config.platform

    def compile(self, source: Source, variant: Variant, device: torch.device) -> Binary:
        return compile_binary(source, variant, ("cuda", self.config.arch, 32))

    def load(self, binary: Binary, device: torch.device) -> Binary:
        return binary

    def launch(self, task: KernelTask, stream: Any) -> None:
        pass
