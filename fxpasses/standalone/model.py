"""What `compile` and `load` return. A call is checked in full once for each set of sizes, and then by its likeness."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxpasses.compat.address_guard import address_test
from fxpasses.compat.layout_guard import likeness_test
from fxpasses.compat.quick_calls import autocast_is_on
from fxpasses.compat.tensor_internals import in_dual_level, is_transformed
from fxpasses.diagnostics.notices import runs_eagerly, warn_once
from fxpasses.errors import DeviceError, InputError
from fxpasses.executable.definition import TensorType
from fxpasses.executable.formulas import Symbols
from fxpasses.executable.interface import Interface
from fxpasses.executable.kernels import POINTER_ALIGNMENT
from fxpasses.ops.spans import Check, apartness
from fxpasses.runtime.tensors import conform
from fxpasses.standalone.builds import Build, Run
from fxpasses.standalone.checking import checked_sizes, operands_of
from fxpasses.standalone.weights import require_unchanged

if TYPE_CHECKING:
    from fxpasses.compiler.report import Report
    from fxpasses.partition.plan import Plan
    from fxpasses.standalone.stored import Contents

_REMEMBERED = 4096


@dataclass(frozen=True)
class Origin:
    """What a file needs besides the builds, to make another."""

    graph: Callable[[], bytes]
    ops: Mapping[str, str]  # the schema of each custom op in the graph
    options: Mapping[str, Any]
    others: Sequence[Contents] = ()  # the builds for other cards, in the file that it was loaded from


@dataclass(frozen=True, slots=True)
class _Admitted:
    """A call that passed every check. Others like it need only these."""

    is_like: Callable[..., bool]
    needs_gradient: bool
    are_apart: Check | None
    may_be_realigned: tuple[int, ...]
    run: Run


class CompiledModel:
    """Call it as the model was called. It is for inference."""

    def __init__(self, interface: Interface, weights: list[Tensor], builds: Sequence[Build], origin: Origin) -> None:
        self._interface, self._weights, self._builds, self._origin = interface, weights, builds, origin
        self._build = next((build for build in builds if not build.is_absent), builds[0])
        self._here = interface.moved_to(self._build.device)
        is_flat = interface.positional == len(interface.arguments) and all(
            nest.kind == "leaf" for nest in interface.arguments.values()
        )
        self._flat_count = len(interface.arguments) if is_flat else -1
        self._ints = [i for i, it in enumerate(interface.operands) if not isinstance(it, TensorType)]
        self._readers = [it.read for it in interface.dimensions]
        self._admitted: dict[tuple[int, ...], _Admitted] = {}
        self._weights_stand: Callable[[list[Any]], bool] = lambda weights: False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        operands = args if len(args) == self._flat_count and not kwargs else operands_of(self._here, args, kwargs)
        if autocast_is_on() or in_dual_level():
            raise InputError(
                "A model from fxpasses.compile was called under autocast or forward-mode differentiation, and would "
                "ignore it. Call it outside. Autocast may stand inside the function that you compile."
            )
        try:
            sizes = tuple([read(operands) for read in self._readers]) if self._readers else ()
            key: tuple[Any, ...] = sizes
            tensors = operands
            if self._ints:
                key += tuple([(type(operands[i]), operands[i]) for i in self._ints])
                tensors = [x for i, x in enumerate(operands) if i not in self._ints]
            known = self._admitted.get(key)
        except (AttributeError, IndexError, TypeError, RuntimeError):
            checked_sizes(self._here, operands)
            raise
        inputs: list[Any] = [*sizes, *operands, *self._weights]
        if (
            known is None
            or not (known.is_like(*tensors) and self._weights_stand(self._weights))
            or (known.needs_gradient and torch.is_grad_enabled())
            or (known.are_apart and not known.are_apart(inputs))
        ):
            return self._here.result.build(iter(self._run_checked(key, operands, inputs)))
        _realign(inputs, known.may_be_realigned)
        return self._here.result.build(iter(known.run(inputs)))

    def _run_checked(self, key: tuple[int, ...], operands: Sequence[Any], inputs: list[Any]) -> Sequence[Any]:
        if self._build.is_absent:
            raise DeviceError(
                "This model was built with `target`, for a card that it is not on. Write it with fxpasses.save, and "
                "run it with fxpasses.load where the card is."
            )
        interface, sizes = self._here, checked_sizes(self._here, operands)
        if any(map(is_transformed, operands)):
            raise InputError(
                "A model from fxpasses.compile cannot run under torch.func. Transform it before compiling."
            )
        if not self._weights_stand(self._weights):
            require_unchanged(interface.weights, self._weights)
            self._admitted.clear()
            self._weights_stand = address_test(range(len(self._weights)), [x.data_ptr() for x in self._weights])
        case, first, given = self._build.case_for(sizes), len(sizes), list(inputs)
        tensors = {i: x for i, x in enumerate(given) if isinstance(x, Tensor)}
        all_apart = apartness(tensors, written := set(case.written))
        if all_apart and not all_apart(given):
            return self._run_eagerly("overlapping_inputs", given[first:])
        copied = self._conform(inputs, sizes)
        if case.viewed.intersection(copied):
            return self._run_eagerly("other_strides", given[first:])

        own = [i for i in tensors if i < first + len(operands)]
        returned = {it[0] for it in case.results if not isinstance(it, int)}
        staying = written | returned | {first + i for i in interface.steady}
        realigned = tuple(i for i in own if i not in staying) if self._build.compiles_nothing else ()
        run = case.at(sizes)
        if not copied:
            # Weights that are only read were compared with those that are written just now, and have not moved since.
            if written.isdisjoint(own):
                tensors = {i: tensors[i] for i in (*own, *case.written)}
            are_apart = apartness(tensors, written) if own else None
            if len(self._admitted) >= _REMEMBERED:
                self._admitted.clear()
            like, needs_gradient = [given[i] for i in own], any(given[i].requires_grad for i in own)
            self._admitted[key] = _Admitted(likeness_test(*like), needs_gradient, are_apart, realigned, run)
        _realign(inputs, realigned)
        leaves = run(list(inputs))
        for i in set(copied).intersection(case.written):
            path = interface.paths[i - first]
            warn_once(
                f"{path} has other strides than its example had, so each call copies it in and out. Lay it out alike."
            )
            with torch.no_grad():
                given[i].copy_(inputs[i])
        return [leaf if isinstance(it, int) or it[1] else given[it[0]] for leaf, it in zip(leaves, case.results)]

    def _conform(self, inputs: list[Any], sizes: Symbols) -> list[int]:
        """Replaces the operands that kernels could not read as they lie, and gives their positions."""
        copied = []
        for i, (path, it) in enumerate(zip(self._here.paths, self._here.operands), len(sizes)):
            if isinstance(it, TensorType):
                with torch.no_grad():
                    inputs[i], given = conform(inputs[i], it.layout.at(sizes), it.device, path), inputs[i]
                copied += [i] * (inputs[i] is not given)
        return copied

    def _run_eagerly(self, reason: str, inputs: Sequence[Any]) -> Sequence[Any]:
        runs_eagerly(reason, None)
        with torch.no_grad():
            return self._build.graph()(*inputs)

    @cached_property
    def report(self) -> Report:
        """What was compiled for the example's sizes."""
        from fxpasses.compiler.report import Report

        return Report((self._build.record(),))

    @property
    def plan(self) -> Plan:
        return self.report.plans[0]

    def state_dict(self) -> dict[str, Tensor]:
        """The weights that calls read and write, by name. They are not copies."""
        return {name: x for it, x in zip(self._interface.weights, self._weights) for name in it.names}

    def __reduce__(self) -> Any:
        raise TypeError("A model from fxpasses.compile cannot be pickled or copied. Use fxpasses.save and load.")

    def __repr__(self) -> str:
        return f"<CompiledModel({', '.join(self._interface.arguments)}) on {self._build.device}>"


def _realign(inputs: list[Any], positions: Sequence[int]) -> None:
    for i in positions:
        if (x := inputs[i]).data_ptr() % POINTER_ALIGNMENT:
            inputs[i] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x.detach())
