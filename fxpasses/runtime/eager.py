"""Runs an Executable that has no launch plans one op at a time, through every layer of the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxpasses.executable.definition import Executable
from fxpasses.executable.literals import resolve, unwrap
from fxpasses.executable.stages import CallOp, CheckShape, CopyIfHeld, ValueRef
from fxpasses.ops.nests import map_leaves
from fxpasses.runtime.tensors import require_shape


def run_eagerly(executable: Executable, args: list[Any], invoke: Callable[[Any, Any, Any], Any]) -> list[Any]:
    """`invoke(op, args, kwargs)` makes each call."""
    frame = dict(enumerate(args)) | {value: unwrap(constant) for value, constant in executable.constants.items()}
    args.clear()
    for step in executable.steps:
        match step:
            case CallOp():
                given, named = map_leaves(
                    lambda x: frame[x.index] if isinstance(x, ValueRef) else unwrap(x), (step.args, step.kwargs)
                )
                frame[step.result] = invoke(resolve(step.op), given, named)
            case CheckShape():
                require_shape(frame[step.value], step.sizes, step.origin)
            case _:
                assert isinstance(step, CopyIfHeld)
                frame[step.value] = frame[step.value].clone()
        for value in executable.dead[step]:
            del frame[value]
    return [frame[output.value] for output in executable.outputs]
