"""Gives `FxpassesWarning`s, at the user's own frame."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from fxpasses.diagnostics.counters import COUNTERS
from fxpasses.errors import FxpassesWarning

Notice = tuple[str, str | None]  # a message, and the user's line

_NOT_THE_USERS = ("fxpasses", "torch", "contextlib", "functools")
_GIVEN: set[Hashable] = set()
_COLLECTORS: dict[object, dict[Notice, None]] = {}

# Why a call of a whole graph runs eagerly: the cause, and the remedy.
_EAGER = {
    "overlapping_inputs": (
        "A compiled function writes to an input that overlaps another, and tracing did not see them lie as they do now",
        "Pass a copy of one of the two, or pass the whole tensor and take its views inside the function.",
    ),
    "other_strides": (
        "A compiled model returns a view of an argument, which has other strides than those that it was compiled for",
        "Lay the argument out as the example was, or return a clone.",
    ),
    "dual_tensor": (
        "A compiled function got a tensor with a forward-mode tangent, which kernels would drop",
        "Call torch.func.jvp inside the compiled function instead.",
    ),
    "batched_gradient": (
        "A compiled backward got a batched or wrapped gradient, which has no memory for kernels to read",
        "Call torch.func.jacrev or vmap inside the compiled function, or pass vectorize=False.",
    ),
    "moved_storage": (
        "A compiled function assigns to `.data` or resizes a storage, which moves memory that kernels point at",
        "Use `copy_` under torch.no_grad, or do it in a function under torch.compiler.disable.",
    ),
}


def warn(message: str, line: str | None = None) -> None:
    """`line` is where the traced program does it, as "model.py:12: y = x @ w"."""
    _collect(message, line)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "fxpasses").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{message}\n  at {line}" if line else message, FxpassesWarning, stacklevel=level)


def warn_once(message: str, line: str | None = None) -> None:
    """Once until `forget`, however many graphs have the same cause."""
    _collect(message, line)
    if (message, line) not in _GIVEN:
        _GIVEN.add((message, line))
        warn(message, line)


@contextmanager
def collecting() -> Iterator[dict[Notice, None]]:
    """Yields the warnings that there is cause for meanwhile, in order, even those that were given before."""
    found = _COLLECTORS[key := object()] = dict[Notice, None]()
    try:
        yield found
    finally:
        del _COLLECTORS[key]


def _collect(message: str, line: str | None) -> None:
    for found in list(_COLLECTORS.values()):
        found[message, line] = None


def runs_eagerly(reason: str, line: str | None) -> None:
    """Python's own filter shows the warning once for each calling line."""
    COUNTERS.eager_calls[reason] += 1
    cause, remedy = _EAGER[reason]
    warn(f"{cause}, so this call runs eagerly. {remedy}", line)


def forget() -> None:
    _GIVEN.clear()
