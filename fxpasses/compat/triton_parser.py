"""A patch: Triton parses one kernel at a time.

Needs: JITCallable.parse.
Why: Kernels are compiled on several threads. The patch lasts from the first kernel on.
Versions: triton 3.6 to 3.9.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

from fxpasses.compat.probing import private_apis_for

with private_apis_for("compiling kernels"):
    from triton.runtime.jit import JITCallable


@cache
def parse_one_at_a_time() -> None:
    """Python 3.11's `ast.parse` keeps one depth count for all threads, and raises SystemError if two calls overlap."""
    parse, lock = JITCallable.parse, threading.RLock()

    def parse_alone(function: Any) -> Any:
        with lock:
            return parse(function)

    JITCallable.parse = parse_alone
