"""Ways into torch that cost microseconds less than the public ones.

Needs: The guards that skip autograd's and autocast's layers, the allocator and the view maker of Dynamo's C module,
    and the flags of autocast and the profiler.
Why: A replay pays for each of them once a cut op.
Versions: torch 2.11 to 2.16.
Probe: The view maker is tried on a sample, and the allocator is looked up by name.
On failure: Those two give way to the public, slower functions. Anything else is a VersionError.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpasses.compat.fake_tensors import unset_fake_temporarily
from fxpasses.compat.probing import holds, private_apis_for

with private_apis_for("running compiled graphs"):
    from torch.autograd import profiler

    guards: Any = torch._C._dynamo.guards
    # AOTAutograd has already done autograd's part, so ops skip those layers of the dispatcher.
    below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
    without_autocast = torch._C._DisableAutocast
    autocast_is_on = torch._C._is_any_autocast_enabled


def works_on_a_sample(probe: Callable[[torch.Tensor], object], feature: str) -> bool:
    with unset_fake_temporarily():
        return holds(lambda: probe(torch.empty(4, 4, dtype=torch.float32, device="cpu")), feature)


def _reinterpret_works(sample: torch.Tensor) -> bool:
    view = guards._reinterpret_tensor(sample[1], (2,), (4,), 1)
    return (view.data_ptr(), view.shape, view.stride()) == (sample[1, 1].data_ptr(), (2,), (4,))


def _slow_reinterpret(tensor: torch.Tensor, sizes: Any, strides: Any, extra: int) -> torch.Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset() + extra, sizes, strides)


# reinterpret(tensor, sizes, strides, extra_offset): another tensor on the same storage, with no dispatch.
reinterpret = guards._reinterpret_tensor if works_on_a_sample(_reinterpret_works, "quick views") else _slow_reinterpret


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`empty_strided` on a device, which must be the current one."""
    quick = getattr(guards, f"_empty_strided_{device.type}", None)
    return quick or (lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device))


def is_profiling() -> bool:
    return profiler._is_profiler_enabled
