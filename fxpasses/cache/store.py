"""A private, bounded folder of checksummed entries that many processes may share.

An entry is one file, written under a temporary name and renamed, so no lock is needed: a reader sees all of it or
none.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from fxpasses.cache.digests import digest
from fxpasses.errors import FxpassesWarning, OptionError

FORMAT_VERSION = 2
DEFAULT_LIMIT_MB = 2048

_MAGIC = b"fxpasses cache %d\n" % FORMAT_VERSION
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(fxp|\w+\.fxp-part)")
_ABANDONED_AFTER_S = 3600  # by then, an unfinished file's writer is dead
_warned: set[Path] = set()


@dataclass(frozen=True)
class CacheInfo:
    """Where the cache is and how full. `bytes` and `limit` are both in bytes."""

    path: Path
    entries: int
    bytes: int
    limit: int


class DiskStore:
    """Bytes by key. Whatever goes wrong with the disk costs a miss, never an error."""

    def __init__(self, path: Path, limit: int = DEFAULT_LIMIT_MB << 20) -> None:
        self.path = Path(path)
        self.limit = limit
        self._room = 0  # bytes that may be written before the folder is measured again

    def get(self, key: str) -> bytes | None:
        """What was stored under `key`, or None if it is absent or damaged."""
        file = self._file(key)
        try:
            with file.open("rb") as stream:
                if not _is_private(os.fstat(stream.fileno())):
                    return None
                header, data = stream.read(len(_MAGIC) + 32), stream.read()
        except OSError:
            return None
        if header != _header(key, data):
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(file)
        return data

    def put(self, key: str, data: bytes) -> None:
        """Store `data`, and evict the entries used longest ago if the folder passes its limit."""
        content = _header(key, data) + data
        if len(content) > self.limit:
            return
        try:
            self._write(self._file(key), content)
            self._room -= len(content)
            if self._room < 0:
                self._evict()
        except OSError as error:
            _warn_once(self.path, f"cannot be written ({error.strerror or error})")

    def _file(self, key: str) -> Path:
        return self.path / f"{digest(FORMAT_VERSION, key)}.fxp"

    def _write(self, file: Path, content: bytes) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, part = tempfile.mkstemp(prefix=f"{file.stem}.", suffix=".fxp-part", dir=self.path)
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.write(content)
            os.replace(part, file)
        except FileNotFoundError:
            pass  # another process cleared the cache meanwhile
        finally:
            Path(part).unlink(missing_ok=True)

    def _evict(self) -> None:
        files = sorted(_our_files(self.path), key=lambda item: item[1].st_mtime_ns)
        used = sum(status.st_size for _, status in files)
        # Going below the limit keeps a full cache from being measured on every write.
        goal = self.limit * 0.9 if used > self.limit else used
        for file, status in files:
            abandoned = time.time() - status.st_mtime > _ABANDONED_AFTER_S
            if used > goal if file.suffix == ".fxp" else abandoned:
                file.unlink(missing_ok=True)
                used -= status.st_size
        # Other processes write too, so each takes only a share of the free space on trust.
        self._room = (self.limit - used) // 16


def open_store() -> DiskStore | None:
    """The cache that the environment selects, or None if it is switched off or unsafe to use."""
    if os.environ.get("FXPASSES_CACHE", "").strip().lower() in ("0", "off", "false", "no"):
        return None
    path, limit = _folder(), _limit()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        private = _is_private(path.stat())
    except OSError as error:
        _warn_once(path, f"cannot be created ({error.strerror or error})")
        return None
    if not private:
        # Entries hold code, so whoever can write them can run it as this user.
        _warn_once(path, "is not used, because other users can write to it (it must be yours, with `chmod 700`)")
        return None
    return DiskStore(path, limit)


def info() -> CacheInfo:
    """The cache's place and size. Creates nothing."""
    path = _folder()
    files = _our_files(path)
    entries = sum(file.suffix == ".fxp" for file, _ in files)
    return CacheInfo(path, entries, sum(status.st_size for _, status in files), _limit())


def clear() -> None:
    """Remove every entry. Other files in the folder stay."""
    for file, _ in _our_files(_folder()):
        file.unlink(missing_ok=True)


def _folder() -> Path:
    if chosen := os.environ.get("FXPASSES_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)).absolute() / "fxpasses"


def _limit() -> int:
    text = os.environ.get("FXPASSES_CACHE_LIMIT_MB", "").strip() or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal() or int(text) == 0:
        raise OptionError(
            f"FXPASSES_CACHE_LIMIT_MB is {text!r}, but must be a whole number of MiB above 0. "
            "To switch the cache off, set FXPASSES_CACHE=0."
        )
    return int(text) << 20


def _header(key: str, data: bytes) -> bytes:
    return _MAGIC + bytes.fromhex(digest(key, data))


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _our_files(path: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    for file in path.glob("*.fxp*"):
        if _OUR_FILE.fullmatch(file.name):
            with contextlib.suppress(FileNotFoundError):  # renamed or evicted by another process
                found.append((file, file.stat()))
    return found


def _warn_once(path: Path, problem: str) -> None:
    if path not in _warned:
        _warned.add(path)
        message = (
            f"The fxpasses cache at {path} {problem}, so later processes will compile again. "
            "Point FXPASSES_CACHE_DIR at another folder, or set FXPASSES_CACHE=0."
        )
        warnings.warn(message, FxpassesWarning, stacklevel=3)
