"""The options that matter once a graph is compiled."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RunOptions:
    capture: bool = True
    max_recordings: int = 128
    max_recording_bytes: int = 8 << 30
