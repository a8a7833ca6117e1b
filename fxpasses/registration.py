"""Makes `backend="fxpasses"` work from a source tree, which has no entry point."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from typing import Any

NAME = "fxpasses"


def register_backend() -> None:
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        return
    if "torch" not in sys.modules and _is_command_line():
        return  # it calls the backend directly, and must answer --help without importing torch
    from torch._dynamo import list_backends, register_backend

    def backend(*args: Any, **kwargs: Any) -> Any:
        from fxpasses.backend import backend

        return backend(*args, **kwargs)

    if NAME not in list_backends():
        register_backend(backend, NAME)


def _is_command_line() -> bool:
    arguments = sys.orig_argv
    return arguments[1:3] == ["-m", NAME] or os.path.basename(sys.argv[0]) == NAME
