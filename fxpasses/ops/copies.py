"""Copies and clears real tensors, for checks and for keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxpasses.ops.nests import map_leaves


def cloned(nest: Any) -> Any:
    return map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, nest)


def on_copied_storages(values: Sequence[Any], which: Sequence[Any]) -> list[Any]:
    """The values, with each tensor that lies in the storage of one of `which` moved to a copy of that storage."""
    storages = (x.untyped_storage() for x in which if isinstance(x, Tensor))
    copies = {address: it.clone() for address, it in {it.data_ptr(): it for it in storages}.items()}

    def moved(x: Any) -> Any:
        copy = copies.get(x.untyped_storage().data_ptr()) if isinstance(x, Tensor) else None
        return x if copy is None else x.new_empty(0).set_(copy, x.storage_offset(), x.shape, x.stride())

    return list(map(moved, values))


def zero_storage(tensor: Tensor) -> None:
    """Clears all of its memory, gaps included."""
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()


def bytes_of(tensor: Tensor) -> bytes:
    """Its elements, in order."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes()
