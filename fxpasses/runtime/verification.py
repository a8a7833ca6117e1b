"""verify=True: runs each partition's ops with ATen as well, on copies, and compares.

Custom ops and random ops run once, in our program. The ATen run is handed what they gave there.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpasses.codegen.ir.program import Buffer, View
from fxpasses.codegen.ir.sizes import evaluate
from fxpasses.errors import VerificationError
from fxpasses.ops.facts import only_allocates
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.runtime.script import Op, Script, Slot
from fxpasses.runtime.sizing import SizedPiece
from fxpasses.runtime.tensors import Layout
from fxpasses.runtime.work import Memory, SizedCall

# Relative to the largest element. Sums in another order differ by rounding, which grows along a partition.
_TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 2e-3}


def verified(sized: SizedPiece) -> Callable[[Sequence[Tensor]], None]:
    piece, work = sized.piece, sized.work
    written = frozenset().union(*(step.writes for step in piece.program.steps))

    def tensor(view: Any, memory: Memory) -> Any:
        return (
            Layout.of(view).at(work.symbols).on(*memory[view.buffer])
            if isinstance(view, View)
            else evaluate(view, work.symbols)
        )

    def step(roots: Sequence[Tensor]) -> None:
        memory = sized.memory(roots)
        for buffer, (root, _) in memory.items():
            if buffer.role == "output":
                _zero(root)  # as the ATen run does with `empty`
        copies = _with_written_inputs_copied(memory, written)
        effects: dict[str, deque[Any]] = {}

        def invoke(call: SizedCall, arguments: Any) -> list[Tensor]:
            returned = call.function(*arguments[0], **arguments[1])
            if call.step.opaque or call.step.random:
                snapshot = map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, (returned, arguments))
                effects.setdefault(call.step.name, deque()).append((*snapshot, bool(call.step.mutates)))
            return call.allocated(returned)

        work.run(dict(memory), invoke)
        assert piece.reference is not None
        inputs = [tensor(view, copies) for view in piece.program.inputs]
        expected = _run_with_aten(piece.reference, inputs, effects)
        pairs = [(f"output {i}", tensor(view, memory), expected[i]) for i, view in enumerate(piece.program.outputs)]
        for view, after in zip(piece.program.inputs, inputs, strict=True):
            if isinstance(view, View) and view.buffer.storage in written:
                pairs.append((f"written input {view.buffer.name}", tensor(view, memory), after))
        dtypes = {buffer.dtype for buffer in work.users}
        tolerance = next((bound for dtype, bound in _TOLERANCES.items() if dtype in dtypes), 1e-6)
        for what, ours, theirs in pairs:
            if isinstance(ours, Tensor) and (difference := _difference(ours, theirs, tolerance)):
                raise VerificationError(
                    f"{piece.partition} is the first partition that differs from eager: in its {what}, {difference}. "
                    "The option dump_dir writes out its ops and its kernels."
                )

    return step


def _zero(tensor: Tensor) -> None:
    """Clears all of its memory, gaps included."""
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()


def _with_written_inputs_copied(memory: Memory, written: frozenset[Buffer]) -> Memory:
    changing = [root for buffer, (root, _) in memory.items() if buffer.role == "input" and buffer.storage in written]
    storages = {root.untyped_storage().data_ptr(): root.untyped_storage().clone() for root in changing}

    def copy(root: Tensor) -> Tensor:
        storage = storages.get(root.untyped_storage().data_ptr())
        return (
            root
            if storage is None
            else root.new_empty(0).set_(storage, root.storage_offset(), root.shape, root.stride())
        )

    return {buffer: (copy(root), start) for buffer, (root, start) in memory.items()}


def _run_with_aten(script: Script, inputs: list[Any], effects: dict[str, deque[Any]]) -> list[Any]:
    frame = dict(enumerate(inputs)) | dict(script.constants)
    for op in script.stages:
        assert isinstance(op, Op)
        args, kwargs = map_leaves(
            lambda leaf: frame[leaf.index] if isinstance(leaf, Slot) else leaf, (op.args, op.kwargs)
        )
        name = op_name(op.target)
        if effects.get(name):
            frame[op.result], afterwards, mutates = effects[name].popleft()
            for ours, after in zip(leaves((args, kwargs)), leaves(afterwards), strict=True):
                if mutates and isinstance(ours, Tensor) and not torch.equal(ours, after) and 0 not in ours.stride():
                    ours.copy_(after)
        else:
            frame[op.result] = op.target(*args, **kwargs)
            if only_allocates(op.target):
                _zero(frame[op.result])
    return [frame[slot] for slot in script.results]


def _difference(ours: Tensor, theirs: Tensor, tolerance: float) -> str | None:
    if ours.is_floating_point() or ours.is_complex():
        ours, theirs = (x if x.is_complex() else x.double() for x in (ours, theirs))
        largest = theirs.abs().nan_to_num(0, 0, 0).max().item() if theirs.numel() else 0
        same = torch.isclose(ours, theirs, rtol=0, atol=tolerance * largest + math.ulp(0), equal_nan=True)
    else:
        same = ours == theirs
    if same.all():
        return None
    first = tuple((~same).nonzero()[0].tolist())
    example = f"at {list(first)}, {ours[first].item()} should be {theirs[first].item()}"
    return f"{(~same).sum().item()} of {same.numel()} elements differ; {example}"
