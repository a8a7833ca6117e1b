"""Buffers that others may hold on to. One is written again only after everyone has let go of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fxpasses.compat.storage_counts import storage_uses
from fxpasses.compat.tensor_internals import storage_address
from fxpasses.executable.layouts import SizedLayout
from fxpasses.runtime import references
from fxpasses.runtime.tensors import view_of

_MAX_VIEW_SETS = 256
_BY_STORAGE: WeakValueDictionary[int, PooledBuffer] = WeakValueDictionary()


def is_given_up(tensors: Sequence[Tensor], i: int, nbytes: int) -> bool:
    """Whether it begins so many bytes that nobody can see again, once the sequence and one variable have let go."""
    if not references.counts_work() or tensors[i].storage_offset():
        return False
    buffer = _BY_STORAGE.get(storage_address(tensors[i]))
    if buffer is None:
        # A storage that cannot be resized wraps memory that someone else owns.
        is_alone = references.is_passed_on(tensors, i) and not references.shares_storage(tensors[i])
        return is_alone and (storage := tensors[i].untyped_storage()).resizable() and storage.nbytes() >= nbytes
    if buffer.own is None or buffer.place[1] < nbytes or buffer.has_moved():
        return False
    if id(tensors[i]) in map(id, buffer.shown):
        return buffer.fingerprint() == buffer.own + 2
    return references.is_passed_on(tensors, i) and buffer.fingerprint() == buffer.own + 1


class PooledBuffer:
    """A storage of its own, with ready-made tensors on it. It is out while there are references beyond its own."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # the same buffer may serve outside inference mode next time
            self.base = torch.empty(-(-nbytes // dtype.itemsize), dtype=dtype, device=device)
        self.storage = self.base.untyped_storage()
        self.uses = storage_uses(self.storage)
        self.views: dict[tuple[SizedLayout, ...], list[Tensor]] = {}
        self.shown: list[Tensor] = []  # the only views that anyone can have been given since it was last free
        self.place = self.storage.data_ptr(), self.storage.nbytes()
        self.own: int | None = self.fingerprint()
        _BY_STORAGE[storage_address(self.base)] = self

    def fingerprint(self) -> int:
        return references.fingerprint_function(len(self.shown))(self, self.shown)

    def has_moved(self) -> bool:
        """Whether a holder resized its storage, as those that shard gradients or offload activations do."""
        return (self.storage.data_ptr(), self.storage.nbytes()) != self.place

    def is_out(self) -> bool:
        return self.fingerprint() != self.own or self.has_moved()

    def show(self, layouts: tuple[SizedLayout, ...]) -> list[Tensor]:
        """The tensors to hand out next. It must not be out."""
        if layouts not in self.views:
            if len(self.views) >= _MAX_VIEW_SETS:
                self.views.pop(next(iter(self.views))).clear()
            with torch.inference_mode(False):
                self.views[layouts] = [view_of(self.base, 0, layout) for layout in layouts]
        self.shown = self.views[layouts]
        self.own = self.fingerprint() if references.counts_work() else None
        return self.shown


class BufferPool:
    """Buffers of one size. It hands out the first that is free, so that the same addresses come round again."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        self.nbytes, self.dtype, self.device = nbytes, dtype, device
        self.buffers: list[PooledBuffer] = []
        self.keep = 3

    def take(self) -> PooledBuffer:
        self.buffers = [buffer for buffer in self.buffers if not buffer.has_moved()]
        for buffer in self.buffers:
            if not buffer.is_out():
                return buffer
        # All are held. Past `keep`, the oldest becomes its holder's alone, to be freed like any other tensor.
        del self.buffers[: max(len(self.buffers) + 1 - self.keep, 0)]
        self.buffers.append(PooledBuffer(self.nbytes, self.dtype, self.device))
        return self.buffers[-1]


class PoolClaim:
    """One routine's use of a pool. It stays with a buffer for as long as that keeps coming back."""

    shown = None  # it stands in for its buffer until it has one, and fails the routine's check

    def __init__(self, number: int, pool: BufferPool) -> None:
        self.number, self.pool = number, pool
        self.buffer, self.views, self.layouts = (f"{name}{number}" for name in ("buffer", "views", "layouts"))
        self.stages: list[str] = []  # the names of those that hold its buffer's address

    def names(self) -> dict[str, Any]:
        return {f"claim{self.number}": self, self.buffer: self, self.views: ()}

    def renew(self, names: dict[str, Any]) -> None:
        """Gives the routine, whose globals these are, a buffer that is free and its tensors for the sizes at hand."""
        buffer = names[self.buffer]
        if buffer is self or buffer.is_out():
            names["moves"] += 1
            for stage in self.stages:  # first, so that an interrupt leaves none with the old address
                names[stage].forget_addresses()
            buffer = self.pool.take()
        names.update({self.buffer: buffer, self.views: buffer.show(names[self.layouts])})
