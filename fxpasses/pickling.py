"""Pickles programs and scripts, with ops by name."""

from __future__ import annotations

import io
import logging
import pickle
import sys
from types import FunctionType
from typing import Any

import torch
from torch import fx

from fxpasses.codegen.errors import CompileError
from fxpasses.codegen.ir.program import EFFECTS
from fxpasses.compat.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxpasses.ops.names import find_op, op_name

log = logging.getLogger("fxpasses.cache")

_KNOWN = {"fxpasses", "torch", "sympy", "mpmath", *sys.stdlib_module_names}


class _OfThisProcess(Exception):
    """The graph holds something that would mean nothing to another process."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, OpOverload):
            return find_op, (op_name(thing),)
        if thing is EFFECTS:
            return _effects, ()
        if _is_of_this_process(thing):
            raise _OfThisProcess(f"it holds a {type(thing).__name__}")
        return NotImplemented


def _is_of_this_process(thing: Any) -> bool:
    """Control flow, a user's Triton kernel, and the objects and functions that a user's program passes to an op."""
    if isinstance(thing, HigherOrderOperator | OpOverloadPacket | fx.GraphModule | torch.Generator):
        return True
    if type(type(thing)).__name__.startswith("pybind11"):  # a process group, or an object of a C++ class
        return True
    owner = thing if isinstance(thing, type | FunctionType) else type(thing)
    package = str(owner.__module__).partition(".")[0]
    return package not in _KNOWN or (package != "fxpasses" and "<" in owner.__qualname__)


def _effects() -> Any:
    return EFFECTS


def dumps(thing: Any) -> bytes | None:
    """None if it cannot be stored by its nature. Any other failure is our bug."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(thing)
    except _OfThisProcess as reason:
        log.debug("not storing the code: %s", reason)
        return None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CompileError(
            f"fxpasses could not store its compiled code: {error}. Please report it. The option cache=False avoids it."
        ) from error
    return file.getvalue()
