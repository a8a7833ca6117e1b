"""Writes a file so that it holds either all of its new content or all of its old."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Keeps an earlier file's permissions, and writes through a symbolic link."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            earlier = path.stat()
        except FileNotFoundError:
            earlier = None
        if earlier and not path.is_file():
            path.write_bytes(content)  # a pipe or a device has nothing to lose, and must not be replaced
        elif earlier and not os.access(path, os.W_OK):  # a rename would not ask
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        else:
            _replace(path.resolve(), content, earlier)
    except OSError as error:  # it may name the draft, or no file at all
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace(path: Path, content: bytes, earlier: os.stat_result | None) -> None:
    draft = path.with_name(f".fxpasses-{secrets.token_hex(8)}.part")  # tempfile's files would ignore the umask
    try:
        with draft.open("xb") as file:
            if earlier:
                if sys.platform != "win32":
                    with suppress(OSError):  # only root may give a file away, but any member may keep its group
                        os.chown(draft, earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
