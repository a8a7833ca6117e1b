"""Buffers that others may hold on to. One is written again only after everyone has let go of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxpasses.compat.storage_counts import storage_uses
from fxpasses.runtime import references
from fxpasses.runtime.tensors import Layout

if TYPE_CHECKING:
    from fxpasses.runtime.replay import Replay

_MAX_VIEW_SETS = 256


class Loan:
    """A storage of its own, with ready-made tensors on it. It is out while there are references beyond its own."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # the same loan may serve outside inference mode next time
            self.base = torch.empty(-(-nbytes // dtype.itemsize), dtype=dtype, device=device)
        self.storage = self.base.untyped_storage()
        self.uses = storage_uses(self.storage)
        self.views: dict[tuple[Layout, ...], list[Tensor]] = {}
        self.shown: list[Tensor] = []  # the only views that anyone can have been given since it was last free
        self.place = self.storage.data_ptr(), self.storage.nbytes()
        self.own: int | None = self.fingerprint()

    def fingerprint(self) -> int:
        return references.fingerprint_function(len(self.shown))(self, self.shown)

    def has_moved(self) -> bool:
        """Whether a holder resized its storage, as those that shard gradients or offload activations do."""
        return (self.storage.data_ptr(), self.storage.nbytes()) != self.place

    def is_out(self) -> bool:
        return self.fingerprint() != self.own or self.has_moved()

    def show(self, layouts: tuple[Layout, ...]) -> list[Tensor]:
        """The tensors to hand out next. The loan must not be out."""
        if layouts not in self.views:
            if len(self.views) >= _MAX_VIEW_SETS:
                self.views.pop(next(iter(self.views))).clear()
            with torch.inference_mode(False):
                self.views[layouts] = [layout.on(self.base) for layout in layouts]
        self.shown = self.views[layouts]
        self.own = self.fingerprint() if references.counts_work() else None
        return self.shown


class Lender:
    """Loans of one size. It hands out the first that is free, so that the same addresses come round again."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        self.nbytes, self.dtype, self.device = nbytes, dtype, device
        self.loans: list[Loan] = []
        self.keep = 3

    def lend(self) -> Loan:
        self.loans = [loan for loan in self.loans if not loan.has_moved()]
        for loan in self.loans:
            if not loan.is_out():
                return loan
        # All are held. Past `keep`, the oldest becomes its holder's alone, to be freed like any other tensor.
        del self.loans[: max(len(self.loans) + 1 - self.keep, 0)]
        self.loans.append(Loan(self.nbytes, self.dtype, self.device))
        return self.loans[-1]


class Seat:
    """One routine's use of a lender. It stays with a loan for as long as that keeps coming back."""

    shown = None  # it stands in for its loan until it has one, and fails the routine's check

    def __init__(self, number: int, lender: Lender, layouts: Sequence[Layout]) -> None:
        self.number, self.lender, self.layouts = number, lender, tuple(layouts)
        self.replays: list[Replay] = []  # those that hold its loan's address

    def names(self) -> dict[str, Any]:
        return {f"seat{self.number}": self, f"loan{self.number}": self, f"views{self.number}": []}

    def renew(self, names: dict[str, Any]) -> None:
        """Gives the routine, whose globals these are, a loan that is free."""
        loan = names[f"loan{self.number}"]
        if loan is self or loan.is_out():
            for replay in self.replays:  # first, so that an interrupt leaves none with the old address
                replay.forget_addresses()
            loan = self.lender.lend()
        names.update({f"loan{self.number}": loan, f"views{self.number}": loan.show(self.layouts)})
