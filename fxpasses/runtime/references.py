"""Whether anyone else holds a tensor or its memory, read from reference counts.

Counts differ between versions of Python and of torch. So each baseline is measured by the very code that uses it,
and that code is tried on every kind of holder before it is trusted.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.fake_tensors import unset_fake_temporarily
from fxpasses.compat.probing import holds
from fxpasses.compat.storage_counts import storage_uses, use_count
from fxpasses.compat.tensor_internals import storage_address


def holders(tensor: Tensor) -> int:
    """A number that grows with each reference to the tensor or to its memory."""
    return sys.getrefcount(tensor) + _storage_holders(tensor)


def _storage_holders(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage) + storage_uses(storage).value


def shares_storage(tensor: Tensor) -> bool:
    """Whether anything but this tensor may refer to its memory."""
    return not counts_work() or (use_count(storage_address(tensor)) > 1 and _has_holders(tensor))


def _has_holders(tensor: Tensor) -> bool:
    return _storage_holders(tensor) > _storage_alone()


@cache
def _storage_alone() -> int:
    return _storage_holders(_sample())


def is_passed_on(tensors: Sequence[Tensor], i: int) -> bool:
    """Whether all that holds this tensor object is the sequence, and the variable that it was built from."""
    return sys.getrefcount(tensors[i]) == 3


# The routine has these two tests written out, because it runs them for every argument and result of every cut op.
NAMES = {
    "refs": sys.getrefcount,
    "has_holders": _has_holders,
    "storage_address": storage_address,
    "use_count": use_count,
}


def held_test(variable: str) -> str:
    """Source that is true unless a local variable is all that holds its tensor and that tensor's memory."""
    return _held_test(variable) if counts_work() else "True"


def _held_test(variable: str) -> str:
    # From 3.14 on, Python may lend a variable to a call without counting it. An item of a tuple always counts.
    shared = f"use_count(storage_address({variable})) > 1 and has_holders({variable})"
    return f"refs(({variable},)[0]) > 2 or {shared}"


def fingerprint_source(buffer: str, views: str, count: int) -> str:
    """Source for a number that changes when someone takes hold of a buffer's memory, or moves it."""
    each = (f"refs({views}[{i}]) + {views}[{i}].data_ptr()" for i in range(count))
    return " + ".join([f"{buffer}.uses.value", f"refs({buffer}.storage)", *each])


@cache
def fingerprint_function(count: int) -> Callable[[Any, list[Tensor]], int]:
    return eval(f"lambda buffer, views: {fingerprint_source('buffer', 'views', count)}", dict(NAMES))


@cache
def counts_work() -> bool:
    """If not, every tensor counts as held. Without the GIL, a thread could trade one kind of hold for another."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
    return holds(lambda: has_gil() and all(_trials()), "reading from reference counts whether a tensor is still held")


def _sample() -> Tensor:
    with unset_fake_temporarily(), torch.inference_mode(False):
        return torch.empty(1, dtype=torch.float32, device="cpu")


def _as_gradient(tensor: Tensor) -> Tensor:
    """A holder in C++."""
    owner = _sample()
    owner.grad = tensor
    return owner


def _trials() -> Iterator[bool]:
    names = dict(NAMES, sample=_sample, is_passed_on=is_passed_on)
    exec(f"def is_held(hold):\n    x = sample()\n    holder = hold(x)\n    return {_held_test('x')}", names)
    is_held: Any = names["is_held"]
    exec("def is_given_up(hold):\n    x = sample()\n    holder = hold(x)\n    return is_passed_on((x,), 0)", names)
    is_given_up: Any = names["is_given_up"]
    yield not is_held(id) and is_given_up(id) and not is_given_up(_as_gradient)
    views = [_sample()]
    buffer = SimpleNamespace(storage=views[0].untyped_storage())
    buffer.uses, fingerprint = storage_uses(buffer.storage), fingerprint_function(1)
    alone = fingerprint(buffer, views)
    for hold in (lambda x: x, _as_gradient, Tensor.detach, Tensor.untyped_storage):
        holder = hold(views[0])
        yield is_held(hold) and fingerprint(buffer, views) > alone
        del holder
        yield fingerprint(buffer, views) == alone
