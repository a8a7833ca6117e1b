"""Writes a file so that it holds either all of its new content or all of its old."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields the file to write. Keeps an earlier file's permissions, and writes through a symbolic link."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            earlier = path.stat()
        except FileNotFoundError:
            earlier = None
        if earlier and not path.is_file():
            with path.open("wb") as file:  # a pipe or a device has nothing to lose, and must not be replaced
                yield file
        elif earlier and not os.access(path, os.W_OK):  # a rename would not ask
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        else:
            yield from _replace(path.resolve(), earlier)
    except OSError as error:  # it may name the draft, or no file at all
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace(path: Path, earlier: os.stat_result | None) -> Iterator[BinaryIO]:
    draft = path.with_name(f".fxpasses-{secrets.token_hex(8)}.part")  # tempfile's files would ignore the umask
    try:
        with draft.open("xb") as file:
            if earlier:
                if sys.platform != "win32":
                    with suppress(OSError):  # only root may give a file away, but any member may keep its group
                        os.chown(draft, earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
