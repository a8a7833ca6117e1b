"""verify=True: runs each partition's ops with ATen as well, on copies, and compares.

Custom ops and random ops run once, in our launch plan. The ATen run is handed what they gave there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpasses.errors import VerificationError
from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import value_at
from fxpasses.executable.plans import TensorRef
from fxpasses.ops.closeness import difference, tolerance_for
from fxpasses.ops.copies import cloned, on_copied_storages, zero_storage
from fxpasses.ops.facts import only_allocates
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves
from fxpasses.runtime.eager import run_eagerly
from fxpasses.runtime.launching import Memory, SizedCall
from fxpasses.runtime.sizing import SizedRun
from fxpasses.runtime.tensors import view_of


def verified(run: SizedRun, name: str, reference: Executable) -> Callable[[Sequence[Tensor]], None]:
    plan, symbols = run.step.plan, run.sized.symbols
    written = {i for i, buffer in enumerate(plan.buffers) if buffer.role == "input" and buffer.written}

    def tensor(ref: Any, memory: Memory) -> Any:
        return (
            view_of(*memory[ref.buffer], ref.layout.at(symbols))
            if isinstance(ref, TensorRef)
            else value_at(ref, symbols)
        )

    def step(roots: Sequence[Tensor]) -> None:
        memory = run.memory(roots)
        for buffer, (root, _) in memory.items():
            if plan.buffers[buffer].role == "output":
                zero_storage(root)  # as the ATen run does with `empty`
        copies = _with_copies_of(memory, written)
        effects: dict[str, deque[Any]] = {}

        def invoke(call: SizedCall, arguments: Any) -> list[Tensor]:
            returned = call.function(*arguments[0], **arguments[1])
            if call.step.opaque or call.step.random:
                effects.setdefault(call.step.name, deque()).append((*cloned((returned, arguments)), call.step.mutates))
            return call.allocated(returned)

        run.sized.run(dict(memory), invoke)
        inputs = [tensor(ref, copies) for ref in plan.inputs]
        expected = run_eagerly(reference, list(inputs), partial(_invoke_aten, effects))
        pairs = [(f"output {i}", tensor(ref, memory), expected[i]) for i, ref in enumerate(plan.outputs)]
        for ref, after in zip(plan.inputs, inputs, strict=True):
            if isinstance(ref, TensorRef) and ref.buffer in written:
                pairs.append((f"written input {plan.buffers[ref.buffer].name}", tensor(ref, memory), after))
        tolerance = tolerance_for({plan.buffers[buffer].layout.dtype for buffer in plan.users})
        for what, ours, theirs in pairs:
            if isinstance(ours, Tensor) and (fault := difference(ours, theirs, tolerance)):
                raise VerificationError(
                    f"{name} is the first partition that differs from eager: in its {what}, {fault}. "
                    "The option dump_dir writes out its ops and its kernels."
                )

    return step


def _with_copies_of(memory: Memory, buffers: Set[int]) -> Memory:
    changing = [root for buffer, (root, _) in memory.items() if buffer in buffers]
    copies = on_copied_storages([root for root, _ in memory.values()], changing)
    return {buffer: (copy, start) for (buffer, (_, start)), copy in zip(memory.items(), copies, strict=True)}


def _invoke_aten(effects: dict[str, deque[Any]], op: Any, args: Any, kwargs: Any) -> Any:
    if recorded := effects.get(op_name(op)):
        result, afterwards, mutates = recorded.popleft()
        for ours, after in zip(leaves((args, kwargs)), leaves(afterwards), strict=True):
            if mutates and isinstance(ours, Tensor) and not torch.equal(ours, after) and 0 not in ours.stride():
                ours.copy_(after)
        return result
    result = op(*args, **kwargs)
    if only_allocates(op):
        zero_storage(result)
    return result
