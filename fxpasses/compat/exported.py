"""Exported programs, and tracing them again outside Dynamo.

Needs: A program's guards, its wrappers for grad mode and autocast, its serial form, Dynamo's lock, symbols and a
    tracing context of our own, and, as a patch that lasts for one export, the function that records an op.
Why: torch.export.save pickles, and its module checks inputs by running generated Python. AOTAutograd expects Dynamo.
    An export runs some ops on the real tensors that a model closes over.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxpasses.compat.fake_tensors import FakeTensorMode, real_tensors
from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.pytrees import tree_map_only
from fxpasses.compat.quick_calls import without_autocast

with private_apis_for("compiling exported programs"):
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.source import ConstantSource
    from torch._export.serde import schema, serialize
    from torch._export.verifier import TrainingIRVerifier
    from torch._guards import TracingContext, tracing
    from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
    from torch.export import graph_signature
    from torch.fx.experimental import proxy_tensor

__all__ = ["wrap_with_autocast", "wrap_with_set_grad_enabled"]

_ARGUMENTS: dict[type, Any] = {
    torch.SymInt: graph_signature.SymIntArgument,
    torch.SymFloat: graph_signature.SymFloatArgument,
    torch.SymBool: graph_signature.SymBoolArgument,
}


def guards_of(program: ExportedProgram) -> list[str]:
    """As "L['x'].size()[0] % 2 == 0"."""
    return list(program._guards_code)


def graph_to_json(gm: fx.GraphModule, ranges: Mapping[Any, Any]) -> Any:
    """The document that torch.export.save would write for a program whose weights are all inputs."""

    def argument(node: fx.Node) -> Any:
        return _ARGUMENTS.get(type(node.meta["val"]), graph_signature.TensorArgument)(node.name)

    inputs = [InputSpec(InputKind.USER_INPUT, argument(node), None) for node in gm.graph.find_nodes(op="placeholder")]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, argument(node), None) for node in gm.graph.output_node().args[0]]  # type: ignore[union-attr, arg-type]
    signature, calls = ExportGraphSignature(inputs, outputs), [ModuleCallEntry("")]
    program = ExportedProgram(gm, gm.graph, signature, {}, dict(ranges), calls, verifiers=[TrainingIRVerifier])
    program._guards_code = []  # they are Python source, and the Interface has them as formulas
    return json.loads(
        serialize._to_json_bytes(serialize.ExportedProgramSerializer().serialize(program).exported_program)
    )


def graph_from_json(document: Any) -> fx.GraphModule:
    """torch evaluates the formulas in it and writes its names into Python, so the caller must have checked them."""
    stored = serialize._dict_to_dataclass(schema.ExportedProgram, document)
    return serialize.ExportedProgramDeserializer().deserialize(stored, {}, {}).graph_module


@contextmanager
def outside_any_trace() -> Iterator[None]:
    """Tracing patches torch for the whole process, so one thread does it at a time. The caller's modes do not count."""
    with compile_lock, tracing(None), real_tensors(), torch.inference_mode(False), torch.no_grad(), without_autocast():
        yield


@contextmanager
def without_constant_folding() -> Iterator[None]:
    """Makes an export treat a tensor that is no argument, parameter or buffer as it treats a buffer.

    Left alone, it runs `count.add_(1)` on the user's tensor, and keeps the answer to `count.item()` for ever. It does
    neither with a view of the tensor, so each op is given one.
    """
    record, aten = proxy_tensor.proxy_call, torch.ops.aten

    def record_on_views(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        def view(x: Tensor) -> Any:
            is_real = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_quantized
            return record(mode, aten.alias.default, pre_dispatch, (x,), {}) if is_real else x

        if op not in (aten.lift_fresh.default, aten.lift_fresh_copy.default):  # these bring in a literal
            args, kwargs = tree_map_only(Tensor, view, (args, kwargs))
        return record(mode, op, pre_dispatch, args, kwargs)

    proxy_tensor.proxy_call = record_on_views  # type: ignore[assignment]
    try:
        yield
    finally:
        proxy_tensor.proxy_call = record


@contextmanager
def fresh_trace() -> Iterator[FakeTensorMode]:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with outside_any_trace(), tracing(TracingContext(mode)):
        yield mode


def new_symbol(mode: Any, name: str, hint: int, low: int | None, high: int | None) -> torch.SymInt:
    shapes, source = mode.shape_env, ConstantSource(name)
    create = shapes.create_symbol if low is not None and low >= 2 else shapes.create_unspecified_symbol
    symbol = create(hint, source, DimDynamic.DYNAMIC)
    bounds = shapes.var_to_range[symbol]
    shapes.constrain_symbol_range(symbol, bounds.lower if low is None else low, bounds.upper if high is None else high)
    return shapes.create_symintnode(symbol, hint=hint, source=source)


def guards_so_far(mode: Any) -> list[Any]:
    return [guard.expr for guard in mode.shape_env.guards]
