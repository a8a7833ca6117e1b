"""Buffers that others may hold on to. One is written again only after everyone has let go of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from sys import getrefcount, intern
from typing import Any

import torch
from torch import Tensor

from fxpasses.runtime import compat
from fxpasses.runtime.compat import storage_use_count
from fxpasses.runtime.tensors import Layout

_MAX_VIEWS = 16


class Loan:
    """A storage of its own, with ready-made tensors on it. It compares references now with those that it holds."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # the same loan may serve outside inference mode next time
            self.base = torch.empty(-(-nbytes // dtype.itemsize), dtype=dtype, device=device)
        self.views: dict[str, Tensor] = {}  # by the layout as text, whose hash is remembered
        self.objects: list[object] = [self.base.untyped_storage()]
        self.handle = compat.storage_handle(self.base.untyped_storage())
        self.own = self.references()

    def references(self) -> int:
        # A reference to a tensor from C++ counts as one from Python too.
        return storage_use_count(self.handle) + sum(map(getrefcount, self.objects))

    def is_out(self) -> bool:
        return self.references() != self.own

    def prepare(self, layouts: Mapping[str, Layout]) -> None:
        """Adds the views that are missing. The loan must not be out."""
        if len(self.views) > _MAX_VIEWS:
            self.views.clear()
        with torch.inference_mode(False):
            self.views.update({key: layout.on(self.base) for key, layout in layouts.items() if key not in self.views})
        self.objects[1:] = self.views.values()
        self.own = self.references()


class Lender:
    """Loans of one size. It hands out the first that is free, so that the same addresses come round again."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        self.nbytes, self.dtype, self.device = nbytes, dtype, device
        self.loans: list[Loan] = []
        self.keep = 3

    def lend(self) -> Loan:
        for loan in self.loans:
            if not loan.is_out():
                return loan
        # All are held. Past `keep`, the oldest becomes its holder's alone, to be freed like any other tensor.
        del self.loans[: max(len(self.loans) + 1 - self.keep, 0)]
        self.loans.append(Loan(self.nbytes, self.dtype, self.device))
        return self.loans[-1]


class Request:
    """The tensors that one root and its views need from a lender, and the loan that last served them."""

    def __init__(self, lender: Lender, tensors: Sequence[tuple[int, Layout]]) -> None:
        self.lender = lender
        self.slots = [(slot, intern(repr(layout))) for slot, layout in tensors]
        self.layouts = {key: layout for (_, key), (_, layout) in zip(self.slots, tensors, strict=True)}
        self.loan: Loan | None = None

    def renew(self) -> Loan:
        if self.loan is None or self.loan.is_out():
            self.loan = self.lender.lend()
        self.loan.prepare(self.layouts)
        return self.loan


class Borrow:
    """The step that puts free loans' tensors in the frame. With `detach` they are new objects, for autograd to keep."""

    def __init__(self, requests: Sequence[Request], detach: bool) -> None:
        self.requests, self.detach = requests, detach

    def __call__(self, frame: list[Any]) -> None:
        detach = self.detach
        for request in self.requests:
            loan, slots = request.loan, request.slots
            # `is_out`, written out because this runs for every argument of every cut op.
            if loan is None or storage_use_count(loan.handle) + sum(map(getrefcount, loan.objects)) != loan.own:
                loan = request.renew()
            views = loan.views
            for _, key in slots:
                if key not in views:
                    request.renew()
            for slot, key in slots:
                frame[slot] = views[key].detach() if detach else views[key]
