"""AOTAutograd, which turns Dynamo's graph into ATen graphs.

Needs: aot_module_simplified, and its settings.
Why: The public wrapper hides the settings, and never uses the cache for another backend than Inductor.
Versions: torch 2.11 to 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxpasses.compat.aot_cache import EntryStore, current_entries
from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.varying_floats import varying_in_updates

with private_apis_for("tracing"):
    from torch._dynamo.utils import counters
    from torch._functorch import config as aot_config
    from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
    from torch._functorch.aot_autograd import aot_module_simplified


def run_aot_autograd(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    compilers: dict[str, Callable[..., Any]],
    *,
    entries: EntryStore | None,
    eager_backward: bool,
    inline_triton_ops: bool,
    **arguments: Any,
) -> Callable[..., Any]:
    """Trace `gm`, or load it from `entries`. `compilers` has one function for each kind of graph."""
    forward = compilers["forward"]
    if entries is not None:
        forward = SerializableAOTDispatchCompiler(object, forward)  # type: ignore[type-var]
    settings = {
        "cse": False,  # it would merge cut ops
        "force_non_lazy_backward_lowering": eager_backward or aot_config.force_non_lazy_backward_lowering,
        "decompose_custom_triton_ops": inline_triton_ops and aot_config.decompose_custom_triton_ops,
        "bundled_autograd_cache": False,
        "force_autograd_cache": False,
    }
    counters["aot_autograd"]["total"] += 1  # DDP's optimizer learns from this that the first call will be a fake one
    token = current_entries.set(entries)
    try:
        with aot_config.patch(settings), varying_in_updates():
            wrapped: Any = aot_module_simplified(
                gm,
                inputs,
                fw_compiler=forward,
                bw_compiler=compilers["backward"],
                inference_compiler=compilers["inference"],
                keep_inference_input_mutations=True,
                **arguments,
            )
    finally:
        current_entries.reset(token)
    wrapped.serialize = None  # or `aot_compile` would take it for a function that torch knows how to save
    return wrapped
