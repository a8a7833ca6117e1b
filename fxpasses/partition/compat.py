"""Every private torch API that partitioning uses."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.versions import private_apis_for

with private_apis_for("partitioning"):
    from torch._library.custom_ops import CustomOpDef
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "pytree",
]

# Operators


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def packet_name(op: OpOverload | OpOverloadPacket) -> str:
    """As "aten::add"."""
    return str(op._schema.name if isinstance(op, OpOverload) else op._qualified_op_name)


def overloads(packet: OpOverloadPacket) -> tuple[OpOverload, ...]:
    """A packet's overloads, less those that only TorchScript can call (`aten::add` on lists, say)."""
    found = tuple(getattr(packet, name) for name in packet.overloads())
    return tuple(op for op in found if torch._C._dispatch_has_kernel(op.name())) or found


def find_packet(namespace: str, name: str) -> OpOverloadPacket | None:
    if not torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"):
        return None
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return packet if isinstance(packet, OpOverloadPacket) else None


def registered_names() -> list[str]:
    return sorted({name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()})


def unwrap_custom_op(op: object) -> object:
    """The overload behind what `torch.library.custom_op` returns; anything else is unchanged."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def has_out_argument(op: OpOverload) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def is_composite(op: OpOverload) -> bool:
    """Whether the dispatcher replaces the op with the ops that it is written in."""
    name, key = op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_triton_op(op: OpOverload) -> bool:
    from torch._library.triton import triton_ops_to_kernels

    return packet_name(op) in triton_ops_to_kernels


def has_ordered_effect(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import _get_effect

    return _get_effect(op) is not None


def inductor_split_ops() -> list[str]:
    from torch._inductor import config

    return list(getattr(config, "custom_should_partition_ops", ()))


def functionalized_arguments(op: OpOverload, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The op's own arguments, from those of `auto_functionalized_v2`, which passes bases in place of views."""
    from torch._higher_order_ops.auto_functionalize import get_mutable_args, read_view_information_from_args

    arguments = dict(kwargs)
    bases = arguments.pop("_all_bases")
    names, types = get_mutable_args(op)

    def rebuild(view: Any) -> Any:
        if isinstance(view, list):
            return [rebuild(item) for item in view]
        if view is None:
            return None
        base = bases[view.base_index]
        return view.regenerate_view(bases) if isinstance(base, torch.Tensor) else base

    views = read_view_information_from_args(names, types, arguments, bases)
    return {**arguments, **{name: rebuild(view) for name, view in views.items()}}


def triton_kernel_identity(kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """What a user kernel's node leaves in a table of this process: its source, configs and constants."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernel: Any = kernel_side_table.get_kernel(kwargs["kernel_idx"])
    configs = [str(config) for config in getattr(kernel, "configs", ())]
    while not hasattr(kernel, "cache_key") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    constants = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
    return getattr(kernel, "cache_key", kernel), configs, {name: repr(value) for name, value in constants.items()}


# Fake tensors and symbols


def new_fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # A fallback kernel is the real kernel, run on zeros.
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops in `mode`, without leaving it symbols that its owner would have to account for."""
    symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with mode, symbols, torch.no_grad():
        yield


def forget_constant(tensor: torch.Tensor) -> torch.Tensor:
    """A fake tensor that knows its value would run real kernels."""
    if isinstance(tensor, FakeTensor):
        tensor.constant = None
    return tensor


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as one of them lives. A sparse tensor equals only itself."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_symbolic(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def has_unbacked_symbols(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(value))


def size_hint(size: int | torch.SymInt) -> int:
    """A size's example value, without adding a guard. One that depends on data counts as 1."""
    hint = size if isinstance(size, int) else size.node.hint
    return 1 if hint is None else int(hint)


def expression(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return value.node.expr


# Modules and graphs


def is_marked_static(dynamo_input: fx.Node) -> bool:
    return bool(dynamo_input.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_input_check(node: fx.Node) -> bool:
    """Whether this is the call by which `ExportedProgram.module()` checks its inputs' sizes."""
    return node.op == "call_module" and node.target == "_guards_fn"


def flatten_inputs(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """One value for each placeholder, from arguments that follow the module's call signature."""
    return pytree.tree_leaves(list(inputs)) if hasattr(graph._codegen, "pytree_info") else list(inputs)


def copy_signature(source: fx.Graph, target: fx.Graph) -> None:
    target._codegen = copy.copy(source._codegen)


def share_state(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Give `target` the very parameters, buffers and children of `source`, under the same names."""
    target._parameters.update(source._parameters)
    target._buffers.update(source._buffers)
    target._non_persistent_buffers_set.update(source._non_persistent_buffers_set)
    target._modules.update(source._modules)


def attach(module: fx.GraphModule, name: str, value: object) -> None:
    """Set an attribute that `copy.deepcopy` keeps."""
    setattr(module, name, value)
    module.meta[fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY] = {name: value}
