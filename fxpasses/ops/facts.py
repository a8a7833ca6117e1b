"""What an op writes, aliases, draws and waits for. The passes, the partitioner, lowering and the runtime all ask here.

`op_facts` has what holds for every call of an op, and `OpCall` what depends on the arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.compat.operators import OpOverload, is_composite, packet_name, schema
from fxpasses.ops import tables
from fxpasses.ops.names import op_name
from fxpasses.ops.nests import leaves


@dataclass(frozen=True)
class OpFacts:
    """What holds for every call of one overload."""

    name: str  # the packet's
    label: str  # the overload's
    namespace: str
    positions: Mapping[str, int]
    defaults: Mapping[str, Any]
    builtin: bool  # one of torch's own. Any other may keep its arguments, or return memory that it owns.
    composite: bool
    # Writes
    written: tuple[str, ...]  # argument names
    changes_metadata: bool
    undeclared_effects: bool
    # Aliases
    aliased: tuple[str, ...]
    tagged_may_alias: bool  # a composite that may return or write an argument, as dropout does
    is_view: bool
    only_allocates: bool  # its result holds whatever its memory held
    # Draws
    random: bool
    # Waits
    tagged_unsafe: bool
    tagged_data_dependent: bool
    collective: bool
    awaits_collective: bool
    makes_sparse: bool
    # Work
    launches: bool
    reads: bool  # whether it looks at elements, and not only at sizes
    returns_tuple: bool
    returns_nothing: bool


@functools.cache
def op_facts(op: OpOverload) -> OpFacts:
    declared, name, tags = schema(op), packet_name(op), set(op.tags)
    annotated = [(a.name, a.alias_info.is_write) for a in declared.arguments if a.alias_info]
    written = tuple(argument for argument, is_write in annotated if is_write)
    aliased = tuple(argument for argument, _ in annotated) if any(r.alias_info for r in declared.returns) else ()
    awaits = name.endswith("::wait_tensor")
    if name in tables.UNDECLARED_VIEWS or awaits:
        aliased = (declared.arguments[0].name,)
    builtin, changes_metadata = op.namespace in ("aten", "prims"), torch.Tag.inplace_view in tags
    is_view = builtin and bool(aliased) and not written and name not in tables.VIEWS_THAT_MAY_COPY
    only_allocates = name in tables.ALLOCATIONS
    touches_no_element = is_view or only_allocates or name in tables.SIZE_QUERIES or name in tables.SIZE_CHECKS
    return OpFacts(
        name=name,
        label=op_name(op),
        namespace=op.namespace,
        positions={a.name: index for index, a in enumerate(declared.arguments)},
        defaults={a.name: a.default_value for a in declared.arguments},
        builtin=builtin,
        composite=is_composite(op),
        written=written,
        changes_metadata=changes_metadata,
        undeclared_effects=name.startswith(tables.UNDECLARED_EFFECTS),
        aliased=aliased,
        tagged_may_alias=torch.Tag.maybe_aliasing_or_mutating in tags,
        is_view=is_view,
        only_allocates=only_allocates,
        random=torch.Tag.nondeterministic_seeded in tags or name.startswith("inductor_prims::seed"),
        tagged_unsafe=torch.Tag.cudagraph_unsafe in tags,
        tagged_data_dependent=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
        collective=op.namespace in tables.COLLECTIVE_NAMESPACES,
        awaits_collective=awaits,
        makes_sparse=name.startswith(tables.SPARSE_RESULTS),
        launches=not (touches_no_element or changes_metadata),
        reads=not touches_no_element,
        returns_tuple=len(declared.returns) > 1 or any(isinstance(r.type, torch.ListType) for r in declared.returns),
        returns_nothing=not declared.returns,
    )


def is_view_op(target: Any) -> bool:
    """The first two tests spare every start from working out the facts of each op that has a decomposition."""
    may_be = isinstance(target, OpOverload) and (target.is_view or packet_name(target) in tables.UNDECLARED_VIEWS)
    return bool(may_be) and op_facts(target).is_view


def is_builtin(target: Any) -> bool:
    return isinstance(target, OpOverload) and op_facts(target).builtin


def is_collective(target: Any) -> bool:
    return isinstance(target, OpOverload) and op_facts(target).collective


def only_allocates(target: Any) -> bool:
    return isinstance(target, OpOverload) and op_facts(target).only_allocates


def per_dimension(setting: Any, rank: int) -> list[Any]:
    """A window's size, stride or padding, where one number may stand for every dimension."""
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * rank if len(values) == 1 else values


class OpCall:
    """One call of an overload. Its arguments may be tensors, or whatever stands for them in the caller's stage."""

    __slots__ = ("op", "facts", "args", "kwargs")

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.op, self.facts, self.args, self.kwargs = op, op_facts(op), args, kwargs

    def argument(self, name: str, default: Any = None) -> Any:
        position = self.facts.positions.get(name)
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self.kwargs.get("input", default) if name == "self" else default)

    def by_name(self) -> dict[str, Any]:
        """Every argument, with defaults filled in."""
        return {name: self.argument(name, default) for name, default in self.facts.defaults.items()}

    def written(self) -> list[Any]:
        names = self.facts.written
        # Batch norms update their running statistics without declaring it.
        if "running_mean" in self.facts.positions and (self.argument("training") or self.argument("use_input_stats")):
            names += ("running_mean", "running_var")
        return [self.argument(name) for name in names]

    def draws(self) -> bool:
        """Attention and dropout are tagged as random even where their arguments turn that off."""
        if not self.facts.random:
            return False
        if "dropout_p" in self.facts.positions and self.argument("dropout_p", 0) == 0:
            return False
        return self.argument("train", self.kwargs.get("training")) is not False

    def row_operands(self, rank: int) -> list[Any] | None:
        """Those that may be given more rows, of any values, with no effect on the others. None if it mixes rows."""
        name, named = self.facts.name, self.by_name()
        if name in tables.ALONG_A_DIMENSION:
            return [named["self"]] if rank > 1 and named["dim"] not in (0, -rank) else None
        if name not in tables.ROW_WISE or named.get("dropout_p"):
            return None
        return [value for key, value in named.items() if key not in tables.SHARED_BY_ROWS or name.endswith("bmm")]

    def waits(self, value: Callable[[Any], Any]) -> bool:
        """Whether the host waits for a value from the device. `value` gives an argument's fake value."""
        name = self.facts.name
        if name in tables.MASKED_WRITES:
            return self._has_mask(value)
        if name == "aten::histc":  # with no range, it looks for one
            return bool(self.argument("min", 0) == self.argument("max", 0))
        if name in tables.TENSOR_AS_NUMBER:
            return any(isinstance(value(self.argument(key)), torch.Tensor) for key in tables.TENSOR_AS_NUMBER[name])
        return name in tables.SCALAR_READS or name in tables.SYNCHRONIZING

    def waits_for_a_shape(self, value: Callable[[Any], Any]) -> bool:
        """Whether the shape of its result depends on the data."""
        name = self.facts.name
        if name == "aten::index":
            return self._has_mask(value)
        if name == "aten::where":
            return len(self.args) + len(self.kwargs) == 1
        if name == "aten::one_hot":
            return bool(self.argument("num_classes", -1) == -1)
        if name == "aten::repeat_interleave":
            repeats = value(self.argument("repeats"))
            return not isinstance(repeats, (int, torch.SymInt)) and self.argument("output_size") is None
        return name in tables.DATA_DEPENDENT_SHAPES

    def _has_mask(self, value: Callable[[Any], Any]) -> bool:
        indices = map(value, leaves(self.argument("indices")))
        return any(isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8) for index in indices)
