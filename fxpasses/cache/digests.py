"""Hashes for keys."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path


def digest(*parts: object) -> str:
    """A hash of bytes, and of values whose `repr` is the same in every process."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        hasher.update(b"%d %d:" % (isinstance(part, bytes), len(data)))
        hasher.update(data)
    return hasher.hexdigest()


@functools.cache
def source_digest() -> str:
    """A hash of this package's source, so that an edited checkout never loads what the old code made."""
    root = Path(__file__).parent.parent
    # `codegen` is a link in a checkout, and Path.rglob does not follow links.
    walk = os.walk(root, followlinks=True)
    files = sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
    return digest(*(part for file in files for part in (file.relative_to(root).as_posix(), file.read_bytes())))
