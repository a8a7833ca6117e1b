"""`compile`: a program in, a CompiledModel out, with no Dynamo."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.quick_calls import autocast_is_on
from fxpasses.compiler.cliffs import warn_of_ignored_settings
from fxpasses.devices import DeviceBackend, backend_for, backend_under
from fxpasses.devices.cuda import allows_tf32
from fxpasses.devices.offline import OfflineBackend, cards_named
from fxpasses.errors import InputError, OptionError
from fxpasses.executable.structure import describe
from fxpasses.frontend import stored_graph
from fxpasses.frontend.exporting import asks_for_two, export, leading_parameters, named_cuts
from fxpasses.frontend.flattening import FlatProgram, flatten
from fxpasses.graphs.nodes import graphs_of
from fxpasses.ops.cuts import CutSet, resolve_cuts
from fxpasses.options import parse_options
from fxpasses.passes.users.protocol import user_passes
from fxpasses.standalone.building import LiveBuild
from fxpasses.standalone.fitting import custom_ops, stored_options
from fxpasses.standalone.model import CompiledModel, Origin


@private_apis_for("compiling exported programs")
def compile(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    target: str | list[str] | None = None,
) -> CompiledModel:
    """Compiles an exported program, an FX graph, a module or a function for inference.

    The examples and `dynamic_shapes` are as torch.export takes them. An exported program has its own. `target` names
    cards to build for, as "sm_90", and needs none of them to be there.
    """
    if target is not None:
        cards_named(target)
    refuse_autocast()
    given = parse_options(options, mode, {}).split_ops
    cuts = resolve_cuts(named_cuts(model) if given is None else given)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise OptionError("An exported program's sizes are settled. Pass dynamic_shapes to torch.export.export.")
        program = flatten(model)
    elif callable(model):
        args, kwargs = _examples(example_inputs, example_kwargs)
        exported = export(model, args, kwargs, dynamic_shapes, cuts)
        program = flatten(exported, leading_parameters(model), asks_for_two(dynamic_shapes))
    else:
        raise TypeError(
            f"compile takes an exported program, an FX graph, a module or a function, not {describe(model)}."
        )
    return compile_flat(program, cuts, options, mode, target)


def refuse_autocast() -> None:
    if autocast_is_on():
        raise InputError("A model was compiled ahead under autocast. Put that inside the function that you compile.")


def _examples(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(args, Mapping) and kwargs is None:  # a tokenizer's is no dict
        return (), dict(args)
    if not isinstance(args, tuple | list | Tensor | None) or not isinstance(kwargs, Mapping | None):
        raise TypeError(f"example_inputs must be a tuple of arguments, such as (x,), and is {describe(args)}.")
    if args is None and kwargs is None:
        raise TypeError("compile needs example_inputs, a tuple of arguments such as (x,), to export this model.")
    return (args,) if isinstance(args, Tensor) else tuple(args or ()), kwargs or {}


def compile_flat(
    program: FlatProgram, cuts: CutSet, options: Any, mode: str | None, target: Any = None
) -> CompiledModel:
    warn_of_ignored_settings()
    gm, interface, builds = program.gm, program.interface, []
    device = interface.device
    wanted = parse_options(options, mode, backend_for(device).option_defaults)
    places = [] if target is None else [_place_for(card, device) for card in cards_named(target)]
    if target is None or wanted.interpret:
        places.append((device, backend_under(device, wanted.interpret)))
    for place, backend in places:
        if wanted.autotune and isinstance(backend, OfflineBackend):
            raise OptionError(f"Autotuning times kernels, and so needs the model to be on an {backend.name} card.")
        build = LiveBuild(gm, interface, program.weights, place, backend, replace(wanted, split_ops=cuts))
        build.add_case(interface.example)
        builds.append(build)
    ops = custom_ops(node.target for module in graphs_of(gm) for node in module.graph.nodes)
    stored = stored_options(wanted, cuts.reasons, (it.name for it in user_passes(wanted.passes or ())))
    origin = Origin(cache(partial(stored_graph.dumps, gm, program.ranges)), ops, stored)
    return CompiledModel(interface, program.weights, builds, origin)


def _place_for(card: Any, device: torch.device) -> tuple[torch.device, DeviceBackend]:
    """The card itself does the work, if the model is on one of that kind."""
    if device.type == "cuda" and torch.cuda.is_available():
        if (backend := backend_for(device)).binary_family(device) == card.platform:
            return device, backend
    place = device if device.type == "cuda" else torch.device("cuda", 0)
    return place, OfflineBackend(card.platform, card, allows_tf32())
