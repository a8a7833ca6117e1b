"""The options that matter once a graph is compiled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunOptions:
    capture: bool = True
    max_recordings: int = 128
    max_recording_bytes: int = 8 << 30
    capture_sizes: tuple[int, ...] | None = None  # rising
    conditions: tuple[Callable[[], Any], ...] = ()  # a call runs the Executable's whole form if all of them say yes
