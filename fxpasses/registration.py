"""Makes `backend="fxpasses"` work from a source tree, which has no entry point."""

from __future__ import annotations

import importlib.metadata
import sys
from typing import Any

from fxpasses.diagnostics import notices

NAME = "fxpasses"


def register_backend() -> None:
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        return
    if "torch" not in sys.modules and _is_command_line():
        return  # it calls the backend directly, and must answer --help without importing torch
    from fxpasses.compat.dynamo_backends import list_backends
    from fxpasses.compat.dynamo_backends import register_backend as register

    if NAME not in list_backends():
        register(backend, NAME)


def backend(*args: Any, **kwargs: Any) -> Any:
    """Stands in for the real one, whose import can wait."""
    from fxpasses.backend import backend

    return backend(*args, **kwargs)


backend.reset = notices.forget  # type: ignore[attr-defined]


def _is_command_line() -> bool:
    """While `python -m` imports its module's package, sys.argv has "-m" in the place of the module's name."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in (NAME, f"-m{NAME}")
