"""What happens when a private API of torch's or Triton's is not as a `compat` module expects it."""

from __future__ import annotations

import importlib.metadata
import platform
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from fxpasses.diagnostics.notices import warn_once
from fxpasses.errors import VersionError

_TESTED = "torch 2.11 to 2.16"
_CHANGED = (ImportError, AttributeError, TypeError)  # a module, a name or a signature


@cache
def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _installed() -> str:
    triton = f"triton {version_of('triton')}" if version_of("triton") else "no triton"
    return f"torch {version_of('torch')} with {triton} on Python {platform.python_version()}"


@contextmanager
def private_apis_for(feature: str) -> Iterator[None]:
    """Explains an error that a `compat` module's own line raises. Those of the code that it calls pass as they are."""
    try:
        yield
    except _CHANGED as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("fxpasses.compat."):
            raise
        raise VersionError(
            f"{_installed()} lacks something that fxpasses needs for {feature}: {error} (in {module}, "
            f"{frame.f_code.co_name}). Upgrade fxpasses, or install one of {_TESTED}, which it was tested with."
        ) from error


def holds(assumption: Callable[[], object], feature: str) -> bool:
    """Tries an assumption for which there is a slower way that is safe, and warns if that must be taken."""
    try:
        if assumption():
            return True
        take_a_slower_way(feature)
    except (*_CHANGED, RuntimeError, AssertionError) as error:
        take_a_slower_way(feature, error)
    return False


def take_a_slower_way(feature: str, error: Exception | None = None) -> None:
    warn_once(
        f"{_installed()} does not allow {feature}{f' ({error!r})' if error else ''}, so fxpasses takes a slower way. "
        f"Upgrade fxpasses, or use one of {_TESTED} on a Python with the GIL."
    )
