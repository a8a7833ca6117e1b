"""torch's own route: `aot_compile` gets a CompiledModel, and keeps our file inside its own."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxpasses.compat.aot_autograd import SerializableCallable
from fxpasses.errors import InputError
from fxpasses.standalone.loading import load
from fxpasses.standalone.model import CompiledModel
from fxpasses.standalone.saving import save


class SavableFunction(SerializableCallable):
    """Users' files name this class and its module."""

    def __init__(self, model: CompiledModel) -> None:
        self.model = model

    @classmethod
    def of(cls, gm: fx.GraphModule, inputs: Sequence[Any], options: Any, mode: str | None) -> SavableFunction:
        from fxpasses.frontend.flattening import flatten
        from fxpasses.frontend.reexporting import export_dynamos_graph
        from fxpasses.ops.cuts import resolve_cuts
        from fxpasses.options import parse_options
        from fxpasses.standalone.compiling import compile_flat, refuse_autocast

        refuse_autocast()
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            raise InputError(
                "fxpasses compiles ahead of time only for inference, and a weight or an argument needs a gradient. "
                "Call aot_compile, and the result, under torch.no_grad()."
            )
        cuts = resolve_cuts(parse_options(options, mode, {}).split_ops)
        return cls(compile_flat(flatten(export_dynamos_graph(gm, inputs, cuts)), cuts, options, mode))

    def __call__(self, *args: Any) -> Any:
        return self.model(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavableFunction) -> bytes:
        save(fn.model, file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavableFunction:
        return cls(load(io.BytesIO(data)))
