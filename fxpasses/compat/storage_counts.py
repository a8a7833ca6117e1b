"""How many references a storage has.

Needs: _storage_Use_Count, and where the count lies in a C++ storage.
Why: A buffer may be written again only when everyone has let go of it, and that is asked on every call.
Versions: torch 2.11 to 2.16.
Probe: The count in place is compared with the function, as references are added.
On failure: It warns once, and calls the function. Without that, a VersionError.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.quick_calls import works_on_a_sample
from fxpasses.compat.tensor_internals import storage_address

with private_apis_for("running compiled graphs"):
    # use_count(storage_address(tensor)) is 1 if the tensor has its storage to itself.
    use_count = torch._C._storage_Use_Count  # type: ignore[attr-defined]


class _SlowUses:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    @property
    def value(self) -> int:
        return use_count(self.handle)


def _quick_uses(handle: int) -> Any:
    """The count itself, which follows the vtable in a C++ storage. Reading it is ten times faster than asking."""
    return ctypes.c_uint32.from_address(handle + ctypes.sizeof(ctypes.c_void_p))


def _quick_uses_work(sample: torch.Tensor) -> bool:
    tensors, handle, agrees = [sample], storage_address(sample), []
    for _ in range(3):
        agrees.append(_quick_uses(handle).value == use_count(handle))
        tensors.append(sample.detach())
    return all(agrees)


_USES = _quick_uses if works_on_a_sample(_quick_uses_work, "reading a storage's count in place") else _SlowUses


def storage_uses(storage: torch.UntypedStorage) -> Any:
    """An object whose `value` is the number of references to the storage from C++, while the storage lives."""
    return _USES(storage._cdata)
