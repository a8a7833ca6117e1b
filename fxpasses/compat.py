"""The private parts of torch that `explain` and the backend's way in use."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fxpasses.versions import private_apis_for

with private_apis_for("its backend and `explain`"):
    from torch._C._dynamo import eval_frame
    from torch._dynamo import OptimizedModule, config, convert_frame, guards, list_backends, pgo, register_backend
    from torch._dynamo.exc import BackendCompilerFailed

__all__ = ["BackendCompilerFailed", "leaving_no_trace", "list_backends", "register_backend", "uncompiled"]


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name, None)


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    return model._orig_mod if isinstance(model, OptimizedModule) else model


@contextmanager
def leaving_no_trace(backend: Callable[..., Any]) -> Iterator[None]:
    """Lets `backend` compile as if Dynamo had seen nothing, and then has Dynamo forget it.

    Dynamo keeps compiled code on the user's own code objects, whatever the backend. Left there, ours would hold its
    memory and use up the user's recompile limit, and the sizes that we saw would turn the user's next compile dynamic.
    """
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    try:
        # Errors must surface: falling back to eager would give a report that is empty for no stated reason.
        with config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize, suppress_errors=False):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        with convert_frame.compile_lock:
            for code in filter(None, [reference() for reference in convert_frame.input_codes.seen]):
                entries = eval_frame._debug_get_cache_entry_list(code)
                ours = [entry for entry in entries if getattr(entry.backend, "compiler_fn", None) is backend]
                if ours and len(ours) == len(entries):
                    eval_frame.reset_code(code)
                    continue
                # Beside the user's entries, ours can be emptied but not removed. An entry counts towards the limit
                # only for frames that hold its id-matched objects, so the empty one names an object that none holds.
                for entry in ours:
                    emptied = guards.DeletedGuardManagerWrapper("compiled only for fxpasses.explain")
                    emptied.id_matched_objs = {"<explain>": weakref.ref(leaving_no_trace)}
                    if invalidate := getattr(eval_frame, "_invalidate_cache_entry", None):
                        invalidate(entry.guard_manager, emptied)
                    elif state := entry.guard_manager.extra_state:
                        state.invalidate(entry, emptied)
