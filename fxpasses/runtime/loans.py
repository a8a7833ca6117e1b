"""Buffers that others may hold on to. One is written again only after everyone has let go of it."""

from __future__ import annotations

from sys import getrefcount

import torch
from torch import Tensor

from fxpasses.runtime import compat
from fxpasses.runtime.tensors import Layout

_MAX_VIEWS = 16


class Loan:
    """A storage of its own, with ready-made tensors on it. It compares references now with those that it holds."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # the same loan may serve outside inference mode next time
            self.base = torch.empty(-(-nbytes // dtype.itemsize), dtype=dtype, device=device)
        self.views: dict[Layout, Tensor] = {}
        self.objects: list[object] = [self.base.untyped_storage()]
        self.handle = compat.storage_handle(self.base.untyped_storage())
        self.own = self.references()

    def references(self) -> int:
        # A reference to a tensor from C++ counts as one from Python too.
        return compat.storage_use_count(self.handle) + sum(map(getrefcount, self.objects))

    def is_out(self) -> bool:
        return self.references() != self.own

    def prepare(self, layouts: list[Layout]) -> None:
        """Adds the views that are missing. The loan must not be out."""
        if len(self.views) > _MAX_VIEWS:
            self.views.clear()
        with torch.inference_mode(False):
            self.views.update({layout: layout.on(self.base) for layout in layouts if layout not in self.views})
        self.objects[1:] = self.views.values()
        self.own = self.references()


class Lender:
    """Loans of one size. It hands out the first that is free, so that the same addresses come round again."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        self.nbytes, self.dtype, self.device = nbytes, dtype, device
        self.loans: list[Loan] = []

    def lend(self, keep: int) -> Loan:
        for loan in self.loans:
            if not loan.is_out():
                return loan
        # All are held. Past `keep`, the oldest becomes its holder's alone, to be freed like any other tensor.
        del self.loans[: max(len(self.loans) + 1 - keep, 0)]
        self.loans.append(Loan(self.nbytes, self.dtype, self.device))
        return self.loans[-1]
