"""Ops as objects, and what the dispatcher knows of them.

Needs: The classes of torch._ops, an op's schema, the dispatcher's tables, and torch's functions of symbolic numbers.
Why: torch has no public way to read a schema, or to list ops and their kernels.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from typing import Any

import torch

from fxpasses.compat.probing import private_apis_for

with private_apis_for("finding ops"):
    from torch._C import DispatchKey
    from torch._library.custom_ops import OPDEFS, CustomOpDef
    from torch._library.simple_registry import singleton
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _OpNamespace

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

# What graphs and torch's printer call in the place of `math`'s functions, as torch._sym_sqrt.
SYMBOLIC_MATH = {f"torch.{name}": function for name, function in vars(torch).items() if name.startswith("_sym_")}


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


def namespace_name(module: object) -> str | None:
    """As "mylib", for `torch.ops.mylib`."""
    return module.name if isinstance(module, _OpNamespace) else None


def fake_function(op: OpOverload) -> Any:
    """What was given to `register_fake`, if anything."""
    if definition := OPDEFS.get(op.name()):
        return definition._abstract_fn
    kernel = singleton.find(op.name()).fake_impl.kernel
    return kernel and kernel.func


def has_out_argument(op: OpOverload) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def is_composite(op: OpOverload) -> bool:
    """Whether the dispatcher replaces the op with the ops that it is written in."""
    name, key = op.name(), DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_triton_op(op: OpOverload) -> bool:
    from torch._library.triton import triton_ops_to_kernels

    return packet_name(op) in triton_ops_to_kernels


def is_inlined(op: OpOverload) -> bool:
    """Whether tracing replaces the op with the ops that it calls. Unlike eager, it has rewrites in Python too."""
    return op._can_decompose()


def has_autocast_rule(op: OpOverload) -> bool:
    return any(op.has_kernel_for_dispatch_key(key) for key in (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA))


def unwrapped(target: Any) -> Any:
    """What an op object itself calls."""
    return target._op if type(target) is OpOverload else target
