"""Which of a compiled graph's weights have their addresses in its keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.compat.tensor_internals import storage_address

_REPLACEMENTS = 2  # a weight that is freed and replaced more often than this is treated like any other input


class WeightWatch:
    def __init__(self, weights: Sequence[int]) -> None:
        self.static = tuple(weights)  # a new tuple whenever the keys change
        # If the weights' storages are freed and restored, as FSDP's are, this one's identity stands for them all.
        self.restored: int | None = None
        self.last: dict[int, StorageWeakRef] = {}  # each one's storage, in the latest new key
        self.replacements: Counter[int] = Counter()
        self.places: dict[StorageWeakRef, int] = {}  # the addresses of every instance's storages

    def marks(self, static: Sequence[int], args: list[Any]) -> tuple[int, ...]:
        """What tells one instance's weights from another's."""
        if static or self.restored is None:
            return tuple([args[i].data_ptr() for i in static])
        return (storage_address(args[self.restored]),)

    def notice(self, args: list[Any]) -> bool:
        """Looks at the weights of a new key, and returns whether some have left the keys."""
        before = self.static
        self.places = {storage: address for storage, address in self.places.items() if not storage.expired()}
        for i in before:
            storage, last = args[i].untyped_storage(), self.last.get(i)
            self.last[i] = reference = StorageWeakRef(storage)
            self.replacements[i] += last is not None and last.expired()  # as a growing cache is, on every call
            if self.places.setdefault(reference, storage.data_ptr()) != storage.data_ptr():
                self.restored = i
        settled = tuple(i for i in before if self.replacements[i] <= _REPLACEMENTS and self.restored is None)
        if len(settled) < len(before):
            self.static, self.places = settled, {}
        return self.static is not before

    def storages(self, args: list[Any]) -> list[StorageWeakRef]:
        """Those that a key stands for. `notice` must have seen it last."""
        if self.restored is None:
            return [self.last[i] for i in self.static]
        return [StorageWeakRef(args[self.restored].untyped_storage())]
