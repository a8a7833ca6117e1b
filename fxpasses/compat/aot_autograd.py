"""AOTAutograd, which turns Dynamo's graph into ATen graphs.

Needs: aot_module_simplified, its settings and its context, and the class of what `aot_compile` can save.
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
    from torch._dynamo.aot_compile_types import SerializableCallable
    from torch._dynamo.utils import counters
    from torch._functorch import config as aot_config
    from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._guards import TracingContext

__all__ = ["SerializableCallable"]


def is_inside_dynamo() -> bool:
    return TracingContext.try_get() is not None


def is_ahead_of_time() -> bool:
    """Whether `aot_compile` is the backend's caller. It says so only through the settings that it changes."""
    return aot_config.bypass_autograd_cache_key and aot_config.force_autograd_cache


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
    return wrapped
