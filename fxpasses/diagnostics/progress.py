"""Progress bars, which appear only on a terminal and only once the work has taken a while."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


class _Bar(tqdm):
    monitor_interval = 0  # no background thread


_Bar.set_lock(threading.RLock())  # tqdm's own is a system semaphore, which a killed process leaks


def progress(items: Iterable[T], title: str, total: int) -> Iterable[T]:
    return _Bar(items, f"fxpasses: {title}", total, leave=False, disable=None, delay=1) if total > 1 else items
