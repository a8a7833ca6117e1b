"""The current device and stream, and the name of the vendor's device.

Needs: _cuda_getDevice, _cuda_getCurrentRawStream and _get_privateuse1_backend_name.
Why: The public functions make objects, on every call.
Versions: torch 2.11 to 2.16.
Probe: None of its own, since every call of a graph uses them.
On failure: An AttributeError that names the function, or a VersionError while compiling or recording.
"""

from __future__ import annotations

import torch


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def raw_cuda_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)
