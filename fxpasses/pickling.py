"""Pickles programs and scripts, with ops by name."""

from __future__ import annotations

import io
import pickle
from typing import Any

from torch import fx

from fxpasses.codegen import compat
from fxpasses.codegen.ir.program import EFFECTS


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, compat.OpOverload):
            return compat.find_op, (compat.op_name(thing),)
        if thing is EFFECTS:
            return _effects, ()
        if isinstance(thing, compat.HigherOrderOperator | compat.OpOverloadPacket | fx.GraphModule):
            raise pickle.PicklingError(f"{thing} has a meaning only in this process")
        return NotImplemented


def _effects() -> Any:
    return EFFECTS


def dumps(thing: Any) -> bytes | None:
    """None if it holds control flow, a user's Triton kernel or an object that cannot be stored."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(thing)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return file.getvalue()
