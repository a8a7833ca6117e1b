"""A patch: steps in while AOTAutograd traces. Only tracers read these tables, so eager code sees no change.

Needs: FX's set of effectful functions, an op's Python kernels, and FunctionalTensorMode's dispatch.
Why: Named ops must stay whole, and writes must keep their strides. Each patch lasts while one graph is traced.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.compat.operators import OpOverload, is_inlined
from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.pytrees import tree_map_only

with private_apis_for("tracing"):
    from torch._C import DispatchKey
    from torch._guards import TracingContext
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
    from torch.fx.node import _side_effectful_functions

__all__ = ["FunctionalTensor"]


@contextlib.contextmanager
def kept_alive(targets: Iterable[Callable[..., Any]]) -> Iterator[None]:
    """Keep FX's dead code elimination away from calls of `targets`."""
    added = set(targets) - _side_effectful_functions
    _side_effectful_functions.update(added)
    try:
        yield
    finally:
        _side_effectful_functions.difference_update(added)


@contextlib.contextmanager
def intercepted(op: OpOverload, handler: Callable[..., Any]) -> Iterator[None]:
    """Call `handler(original, *args, **kwargs)` where the traced program would inline or functionalize `op`."""
    kernels, modes = dict(op.py_kernels), dict(op.python_key_table)
    composite = DispatchKey.CompositeImplicitAutograd

    def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Beneath both of these modes, the caller is a fake implementation, and nothing is recorded.
        keys = torch._C._TorchDispatchModeKey
        if all(torch._C._get_dispatch_mode(key) is None for key in (keys.FUNCTIONAL, keys.PROXY)):
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    if is_inlined(op):
        for key in {composite} | ({DispatchKey.Autograd} & kernels.keys()):
            op.py_kernels[key] = functools.partial(hook, kernels.get(key, functools.partial(op._op_dk, composite)))
    else:
        op.python_key_table[FunctionalTensorMode] = lambda mode, *args, **kwargs: handler(op, *args, **kwargs)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels, op.python_key_table = kernels, modes
        op._dispatch_cache.clear()


@contextlib.contextmanager
def intercepted_writes(handler: Callable[..., Any]) -> Iterator[None]:
    """Call `handler(run, op, args, kwargs)` for each op that writes to an argument. `run()` functionalizes it."""
    original = FunctionalTensorMode.__torch_dispatch__

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(original, mode, op, types, args, kwargs)
        return handler(run, op, args, kwargs or {}) if op._schema.is_mutable else run()

    FunctionalTensorMode.__torch_dispatch__ = dispatch  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        FunctionalTensorMode.__torch_dispatch__ = original  # type: ignore[method-assign]


def overwrite(tensor: FunctionalTensor, new: torch.Tensor) -> None:
    """Give a tensor that is being traced, and all its aliases, a new value."""
    tensor.replace_(new)
    tensor.commit_update()
    tensor.sync()


def call_native(op: OpOverload, *args: Any) -> Any:
    """A composite op as eager runs it, past the rewrites that torch has for it and its parts, and past autograd."""
    with torch._C._AutoDispatchBelowAutograd():
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args)


@contextlib.contextmanager
def beneath_tracing(arguments: Any) -> Iterator[Any]:
    """Suspend the trace, and give the fake tensors behind `arguments`."""
    fakes = tree_map_only(FunctionalTensor, lambda tensor: tensor.from_functional(), arguments)
    with real_tensors(), TracingContext.get().fake_mode, torch.no_grad():  # type: ignore[union-attr]
        yield fakes
