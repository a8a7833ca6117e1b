"""What AOTAutograd knows of the graph that is being compiled.

Needs: The tracing context's fw_metadata, the descriptors on inputs and outputs, and the mark for sizes that vary.
Why: Weights, writes and aliases are recorded nowhere else.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError. Without the mark, graphs with symbolic outputs go through AOTAutograd's wrappers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxpasses.compat.probing import private_apis_for

with private_apis_for("tracing"):
    from torch._functorch import config as aot_config
    from torch._functorch._aot_autograd import descriptors, runtime_wrappers
    from torch._functorch._aot_autograd.schemas import OutputType
    from torch._guards import TracingContext

# mark_dynamic(tensor, dims) tells the next graph that takes the tensor which of its sizes vary.
_MARKERS = "mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper"
mark_dynamic: Any = next((vars(runtime_wrappers)[name] for name in _MARKERS if name in vars(runtime_wrappers)), None)


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def autocast_dtypes() -> dict[str, torch.dtype]:
    devices = torch._C._autocast_supported_devices()
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


def tracing_settings() -> list[object]:
    """The global state that AOTAutograd's result depends on."""
    cuda, shape_env = torch.backends.cuda, TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    return [
        *(torch.__version__, torch.version.git_version, torch.get_default_dtype(), autocast_dtypes()),
        *map(torch.get_autocast_dtype, torch._C._autocast_supported_devices()),  # a region may inherit these
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, torch.compiler.config.cache_key_tag),
        *(torch._dynamo.config.specialize_float, shape_env and shape_env.settings),
        *(setting for _, setting in sorted(aot_config.get_config_copy().items())),
    ]


def is_static(placeholder: fx.Node, static_arguments: frozenset[int]) -> bool:
    """Whether an ATen graph's input is a module's own tensor, or one of these arguments of Dynamo's graph."""
    origin = placeholder.meta.get("desc")
    while isinstance(origin, descriptors.SubclassGetAttrAOTInput):
        origin = origin.base
    if isinstance(origin, descriptors.PlainAOTInput):
        return origin.idx in static_arguments
    return isinstance(origin, (descriptors.ParamAOTInput, descriptors.BufferAOTInput))


def argument_behind(placeholder: fx.Node) -> int | None:
    """The position among the arguments of Dynamo's graph of what an ATen graph's input is, if it is one of them."""
    origin = placeholder.meta.get("desc")
    return origin.idx if isinstance(origin, descriptors.PlainAOTInput) else None


def written_afterwards(forward: fx.Graph) -> list[fx.Node]:
    """The inputs whose new values the graph returns, for AOTAutograd to copy into them where autograd sees it."""
    outputs = forward.output_node().meta.get("desc", ())
    written = [out.mutated_input for out in outputs if isinstance(out, descriptors.InputMutationAOTOutput)]
    return [node for node in forward.find_nodes(op="placeholder") if node.meta.get("desc") in written]


def donate_nothing() -> None:
    """An activation is overwritten only once nobody holds it, so torch need not refuse `retain_graph`."""
    if donated := _metadata().bw_donated_idxs:
        donated.clear()


def outputs_rebuilt_from_inputs() -> frozenset[int]:
    """The outputs of the forward being compiled that are, in eager, an input or a view of one."""
    meta = _metadata()
    first = len(meta.tokens) + meta.num_mutated_inp_runtime_indices
    kinds = (OutputType.is_input, OutputType.alias_of_input)
    return frozenset(first + i for i, output in enumerate(meta.output_info) if output.output_type in kinds)


def mutates_inputs() -> bool:
    return any(info.mutates_data or info.mutates_metadata for info in _metadata().input_info)


def written_inputs(count: int) -> frozenset[int] | None:
    """Which of Dynamo's `count` arguments the graph being compiled writes, or None if merging has mixed them up."""
    inputs = _metadata().input_info
    written = frozenset(i for i, info in enumerate(inputs) if info.mutates_data)
    return written if len(inputs) == count or not written else None


def direct_call_writes() -> tuple[int, ...] | None:
    """The inputs that the graph being compiled writes, or None if it needs AOTAutograd's wrappers."""
    meta = _metadata()
    needs_wrappers = (
        TracingContext.get().fakify_first_call
        or aot_config.functionalize_rng_ops
        or meta.tokens
        or meta.num_mutated_inp_runtime_indices
        or meta.num_outputs_aliased
        or meta.num_intermediate_bases
        or (meta.dynamic_outputs and mark_dynamic is None)
        or meta.grad_enabled_mutation is not None
    )
    return None if needs_wrappers else tuple(meta.mutated_graph_handled_indices_seen_by_autograd)


def dynamic_outputs() -> tuple[tuple[int, set[int]], ...]:
    """Each output that a direct call must mark, with its symbolic dimensions."""
    return tuple((i, output.dynamic_dims) for i, output in enumerate(_metadata().output_info) if output.dynamic_dims)


def takes_arguments_as_given(graph: fx.Graph, count: int) -> bool:
    """Whether AOTAutograd neither merged, unpacked nor added inputs, and wraps no output in a subclass."""
    inputs = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    outputs = graph.output_node().meta.get("desc", [None])
    kinds = descriptors.PlainAOTOutput, descriptors.SavedForBackwardsAOTOutput
    plain_outputs = all(isinstance(output, kinds) for output in outputs)
    return plain_outputs and inputs == [descriptors.PlainAOTInput(i) for i in range(count)]
