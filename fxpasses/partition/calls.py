"""Which operators a node calls, read from its target alone, and what their schemas promise."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxpasses.partition import compat
from fxpasses.partition.compat import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxpasses.partition.names import op_name


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


SIZE_QUERIES = aten(
    "size stride numel dim storage_offset is_contiguous sym_size sym_stride sym_numel sym_storage_offset "
    "sym_is_contiguous element_size is_floating_point is_complex _assert_tensor_metadata"
)
ALLOCATIONS = aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
ALLOCATIONS |= {"prims::empty_strided", "prims::empty_permuted"}
SIZE_CHECKS = aten("_assert_scalar sym_constrain_range sym_constrain_range_for_size")
# These return their argument's storage, though their schemas do not say so.
UNDECLARED_VIEWS = aten("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
# These are declared as views, but copy when they have to.
VIEWS_THAT_MAY_COPY = aten(
    "reshape reshape_as flatten ravel contiguous to pin_memory resolve_conj resolve_neg coalesce"
)
FUNCTIONALIZING_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")

# Python spellings whose ATen op has another name.
_RENAMED = {
    **dict.fromkeys("float double half bfloat16 long int short char byte bool type cpu cuda".split(), "to"),
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{"truediv": "div", "itruediv": "div_", "floordiv": "floor_divide", "ifloordiv": "floor_divide_"},
    **{"mod": "remainder", "imod": "remainder_", "invert": "bitwise_not", "setitem": "index_put_"},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "tolist": "item", "numpy": "item"},
    **{"iand": "bitwise_and_", "ior": "bitwise_or_", "ixor": "bitwise_xor_", "unique": "_unique2"},
}


@dataclass(frozen=True)
class Traits:
    """What holds for every call of one overload."""

    name: str  # the packet's
    label: str  # the overload's
    tagged_unsafe: bool
    namespace: str
    positions: Mapping[str, int]
    written: tuple[str, ...]  # argument names
    aliased: tuple[str, ...]
    is_view: bool
    launches: bool
    reads: bool  # whether it looks at elements, and not only at sizes
    random: bool
    composite: bool
    changes_metadata: bool
    returns_tuple: bool
    returns_nothing: bool


@functools.cache
def traits(op: OpOverload) -> Traits:
    schema, name = compat.schema(op), compat.packet_name(op)
    annotated = [(a.name, a.alias_info.is_write) for a in schema.arguments if a.alias_info]
    written = tuple(argument for argument, is_write in annotated if is_write)
    aliased = tuple(argument for argument, _ in annotated) if any(r.alias_info for r in schema.returns) else ()
    if name in UNDECLARED_VIEWS or name.endswith("::wait_tensor"):
        aliased = (schema.arguments[0].name,)
    changes_metadata = torch.Tag.inplace_view in op.tags
    is_view = op.namespace in ("aten", "prims") and bool(aliased) and not written and name not in VIEWS_THAT_MAY_COPY
    touches_no_element = is_view or name in SIZE_QUERIES or name in ALLOCATIONS or name in SIZE_CHECKS
    return Traits(
        name=name,
        label=op_name(op),
        tagged_unsafe=torch.Tag.cudagraph_unsafe in op.tags,
        namespace=op.namespace,
        positions={a.name: index for index, a in enumerate(schema.arguments)},
        written=written,
        aliased=aliased,
        is_view=is_view,
        launches=not (touches_no_element or changes_metadata),
        reads=not touches_no_element,
        random=torch.Tag.nondeterministic_seeded in op.tags or name.startswith("inductor_prims::seed"),
        composite=compat.is_composite(op),
        changes_metadata=changes_metadata,
        returns_tuple=len(schema.returns) > 1 or any(isinstance(r.type, torch.ListType) for r in schema.returns),
        returns_nothing=not schema.returns,
    )


@dataclass(slots=True)
class Call:
    """One call of an overload. Its arguments hold nodes, or fake tensors if it was seen by running a node."""

    op: OpOverload
    traits: Traits
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def argument(self, name: str, default: Any = None) -> Any:
        position = self.traits.positions.get(name)
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self.kwargs.get("input", default) if name == "self" else default)

    def written(self) -> list[Any]:
        names = self.traits.written
        # Batch norms update their running statistics without declaring it.
        if "running_mean" in self.traits.positions and (self.argument("training") or self.argument("use_input_stats")):
            names += ("running_mean", "running_var")
        return [self.argument(name) for name in names]

    def is_random(self) -> bool:
        """Attention and dropout are tagged as random even where their arguments turn that off."""
        if not self.traits.random:
            return False
        if "dropout_p" in self.traits.positions and self.argument("dropout_p", 0) == 0:
            return False
        return self.argument("train", self.kwargs.get("training")) is not False


def hop_name(node: fx.Node) -> str | None:
    """The name of the higher-order op that a node calls, if it calls one."""
    return node.target.name() if isinstance(node.target, HigherOrderOperator) else None


def declared_calls(node: fx.Node) -> tuple[Call, ...]:
    """The call that a node spells, seen through wrappers. Where its overload is open, one for each candidate."""
    if node.op not in ("call_function", "call_method"):
        return ()
    target, args = node.target, node.args
    if isinstance(target, OpOverload):
        return (Call(target, traits(target), args, node.kwargs),)
    wrapper = hop_name(node)
    if wrapper in FUNCTIONALIZING_WRAPPERS or wrapper in ("run_and_save_rng_state", "graphsafe_run_with_rng_state"):
        return calls_of(args[0], args[1:], node.kwargs)
    if wrapper in ("with_effects", "run_with_rng_state"):
        return calls_of(args[1], args[2:], node.kwargs)
    return calls_of(target, args, node.kwargs)


def calls_of(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call, ...]:
    target = compat.unwrap_custom_op(target)
    if isinstance(target, OpOverload):
        return (Call(target, traits(target), args, kwargs),)
    packet = packet_of(target)
    if packet is None:
        return ()
    candidates = compat.overloads(packet)
    if isinstance(target, OpOverloadPacket):
        fitting = [op for op in candidates if _fits(op, args, kwargs)]
    else:  # a Python function's arguments need not follow the schema
        fitting = [op for op in candidates if compat.has_out_argument(op) == (kwargs.get("out") is not None)]
    return tuple(Call(op, traits(op), args, kwargs) for op in fitting or candidates)


def packet_of(target: Any) -> OpOverloadPacket | None:
    """The packet behind an op, a torch function, a Python operator or a Tensor method's name."""
    target = compat.unwrap_custom_op(target)
    if isinstance(target, OpOverload):
        return target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        return target
    if isinstance(target, str):
        return _aten_packet(target)
    if isinstance(target, HigherOrderOperator) or not (is_torch_function(target) or is_python_operator(target)):
        return None
    return None if target is operator.getitem else _aten_packet(getattr(target, "__name__", ""))


def is_torch_function(target: Any) -> bool:
    module = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    return module.partition(".")[0] == "torch"


def is_python_operator(target: Any) -> bool:
    return getattr(target, "__module__", None) in ("_operator", "math") or any(
        target is builtin for builtin in (getattr, len, int, float, bool, min, max, abs, round)
    )


@functools.cache
def _aten_packet(name: str) -> OpOverloadPacket | None:
    return compat.find_packet("aten", _RENAMED.get(name, name)) if name.isidentifier() else None


def _fits(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the arguments could be this overload's. A node could be anything."""
    parameters = compat.schema(op).arguments
    positional = [p.name for p in parameters if not p.kwarg_only]
    given = {**dict(zip(positional, args, strict=False)), **kwargs}
    if len(args) > len(positional) or not given.keys() <= {p.name for p in parameters}:
        return False
    for parameter in parameters:
        if parameter.name not in given:
            if not parameter.has_default_value():
                return False
        elif isinstance(parameter.type, torch.TensorType) and op.namespace != "aten":  # ATen wraps numbers
            if not isinstance(given[parameter.name], (fx.Node, torch.Tensor)):
                return False
    return True
