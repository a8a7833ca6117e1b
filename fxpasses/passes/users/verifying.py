"""verify=True: runs the graph as it was before and after each pass, with ATen and on copies, and compares.

A custom op or a random op is handed what it gave in the real call, if it got the same arguments there. So only the
ops that a pass has removed or changed are run an extra time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.fake_tensors import TorchDispatchMode
from fxpasses.compat.operators import OpOverload
from fxpasses.compat.tensor_internals import write_count
from fxpasses.errors import VerificationError
from fxpasses.graphs.nodes import attribute, value, written_by
from fxpasses.ops.closeness import difference, tolerance_for
from fxpasses.ops.copies import cloned, on_copied_storages, zero_storage
from fxpasses.ops.facts import OpCall, is_builtin, only_allocates
from fxpasses.ops.nests import leaves

Version = tuple[str, fx.GraphModule]  # the pass that it came of, and the graph


@dataclass(frozen=True)
class _Outcome:
    op: OpOverload
    arguments: list[Any]
    written: list[Any]  # afterwards
    result: Any


def outline(graph: fx.Graph) -> list[Any]:
    """Equal before and after a pass that has changed nothing."""
    held = map(attribute, graph.find_nodes(op="get_attr"))
    constants = [
        outline(it.graph) if isinstance(it, fx.GraphModule) else (id(it), isinstance(it, Tensor) and write_count(it))
        for it in held
    ]
    return [constants, *((node, node.target, repr(node.args), repr(node.kwargs)) for node in graph.nodes)]


class PassCheck:
    def __init__(self, versions: Sequence[Version]) -> None:
        """The first version is the graph before any pass."""
        self.versions = versions
        every = [node for _, gm in versions for node in gm.graph.nodes]
        dtypes = {x.dtype for x in leaves(value(every)) if isinstance(x, Tensor)}
        # A fused op may round another way, and so come to the neighbouring step of a quantized value.
        quantizes = any(map(_quantizes, every))
        tolerance = tolerance_for(dtypes | {torch.bfloat16} if quantizes else dtypes)
        self.compare = partial(_difference, tolerance, quantizes)

    def __call__(self, run: Callable[[list[Any]], Any], args: list[Any]) -> Any:
        inputs = on_copied_storages(args, args)
        with _Listener() as listener:
            results = run(args)
        devices = {x.device.index for x in inputs if isinstance(x, Tensor) and x.is_cuda}
        expected: dict[str, Any] = {}
        for name, gm in self.versions:
            own = on_copied_storages(inputs, inputs)
            with torch.no_grad(), torch.random.fork_rng(devices, device_type="cuda"):  # for the draws in control flow
                outputs = leaves(_Rerun(gm, list(listener.outcomes), self.compare).run(*own))
            found = {f"output {i}": x for i, x in enumerate(outputs)} | {f"input {i}": x for i, x in enumerate(own)}
            for what, theirs in expected.items():
                if isinstance(theirs, Tensor) and (fault := self.compare(found[what], theirs)):
                    raise VerificationError(f"The pass {name} changes the graph's results: in its {what}, {fault}.")
            expected = found
        return results


def _is_narrow(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.itemsize == 1 and x.dtype is not torch.bool


def _quantizes(node: fx.Node) -> bool:
    """Whether it makes or fills a tensor of 8 bits from wider floats."""
    given = [x for x in leaves(value(node.all_input_nodes)) if isinstance(x, Tensor) and not _is_narrow(x)]
    return any(x.is_floating_point() for x in given) and any(map(_is_narrow, leaves(value([node, written_by(node)]))))


def _difference(tolerance: float, quantizes: bool, ours: Tensor, theirs: Tensor) -> str | None:
    if not _is_narrow(ours) or not (quantizes or ours.is_floating_point()):
        return difference(ours, theirs, tolerance)
    step = 1 / 8 if ours.is_floating_point() else 1 / 32  # of the largest: one of fp8's, or a few of an integer's
    return difference(ours.float(), theirs.float(), step)


def _runs_once(op: Any, args: Any, kwargs: Any) -> bool:
    return isinstance(op, OpOverload) and (not is_builtin(op) or OpCall(op, args, kwargs).draws())


class _Listener(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.outcomes: list[_Outcome] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _runs_once(func, args, kwargs := kwargs or {}):
            return func(*args, **kwargs)
        call = OpCall(func, args, kwargs)
        arguments = cloned(list(leaves(call.by_name())))
        result = func(*args, **kwargs)
        self.outcomes.append(_Outcome(func, arguments, *cloned([list(leaves(call.written())), result])))
        return result


class _Rerun(fx.Interpreter):
    def __init__(
        self, gm: fx.GraphModule, outcomes: list[_Outcome], compare: Callable[[Tensor, Tensor], str | None]
    ) -> None:
        super().__init__(gm)
        self.outcomes, self.compare, self.extra_traceback = outcomes, compare, False
        self.blank: dict[int, Any] = {}  # the storages that were only allocated, which held anything in the real call

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if only_allocates(target):
            zero_storage(result := target(*args, **kwargs))
            self.blank[result.untyped_storage().data_ptr()] = result  # held, so that no other gets its address
            return result
        call = OpCall(target, args, kwargs) if isinstance(target, OpOverload) else None
        written = [x for x in leaves(call.written()) if x is not None] if call else []
        known = self._outcome_of(call) if call and _runs_once(target, args, kwargs) else None
        for x in (x for x in written if isinstance(x, Tensor)):
            self.blank.pop(x.untyped_storage().data_ptr(), None)
        if known is None:
            return target(*args, **kwargs)
        for x, after in zip(written, (x for x in known.written if x is not None), strict=True):
            x.copy_(after)
        return cloned(known.result)

    def _outcome_of(self, call: OpCall) -> _Outcome | None:
        given = list(leaves(call.by_name()))
        for i, it in enumerate(self.outcomes):
            if it.op is call.op and len(given) == len(it.arguments) and all(map(self._is_like, given, it.arguments)):
                return self.outcomes.pop(i)
        return None

    def _is_like(self, ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            return type(ours) is type(theirs) and bool(ours == theirs)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        return ours.untyped_storage().data_ptr() in self.blank or not self.compare(ours, theirs)
