"""Dynamo's memory of what it has compiled.

Needs: Each code object's cache entries, and the record of the sizes that were seen.
Why: `explain` must leave the user's own compiled functions as they were.
Versions: torch 2.11 to 2.16. An entry is emptied through its `extra_state` until 2.14, and by a function in 2.16.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fxpasses.compat.probing import private_apis_for

with private_apis_for("`explain`"):
    from torch._C._dynamo import eval_frame
    from torch._dynamo import config, convert_frame, guards, pgo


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
