"""The saved file as a container: a zip of parts, and a manifest with the size and the hash of each. It needs no torch.

A part's name is only ever a key. The first member marks the format, so that a file whose end is lost is still known.
"""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from fxpasses.errors import FormatError, FxpassesError

VERSION = 1

_MARK, _MANIFEST, _SEAL = "fxpasses-model", "manifest.json", "manifest.sha256"
_NAME_OFFSET = 30  # of the first member's name in a zip
_MOST_INFLATION = 200  # we do not compress, but a tool that repacked the file may have


def is_saved_model(file: IO[bytes]) -> bool:
    file.seek(_NAME_OFFSET)
    return file.read(len(_MARK)) == _MARK.encode()


class Parts:
    """Writes an archive, one part at a time."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.index: dict[str, dict[str, Any]] = {}
        self._write(_MARK, b"")

    def add(self, kind: str, content: bytes) -> str:
        """Gives the part's name, which is that of an earlier one with the same content."""
        entry = {"bytes": len(content), "sha256": _hash(content)}
        name = next((name for name, it in self.index.items() if it == entry), f"{len(self.index)}-{kind}")
        if name not in self.index:
            self.index[name] = entry
            self._write(name, content)
        return name

    def finish(self, manifest: Mapping[str, Any]) -> None:
        text = json.dumps({"version": VERSION, **manifest, "parts": self.index}, indent=1).encode()
        self._write(_MANIFEST, text)
        self._write(_SEAL, _hash(text).encode())

    def _write(self, name: str, content: bytes) -> None:
        self.archive.writestr(zipfile.ZipInfo(name), content)  # with no date, so that equal models give equal files


class Archive:
    """Reads one. Whatever it hands out has been checked against its hash."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self.size = name, file.seek(0, os.SEEK_END)
        try:
            self.zip = zipfile.ZipFile(file)
            self.zip.getinfo(_MANIFEST)
        except Exception as error:  # zipfile has many ways to meet damage
            if is_saved_model(file) or self.size < _NAME_OFFSET + len(_MARK):
                raise self.damaged("its table of contents is missing or broken", "cut short or altered") from error
            raise FormatError(
                f"{name} is not a file from fxpasses.save. For one from torch.export.save, call fxpasses.compile on "
                "torch.export.load(path)."
            ) from error
        text = self._member(_MANIFEST)
        with self.parsing():
            self.manifest: dict[str, Any] = json.loads(text)
            if (version := self.manifest["version"]) > VERSION:
                raise FormatError(
                    f"{name} has version {version} of the format, which is newer than this release's {VERSION}. "
                    "Upgrade fxpasses."
                )
            if self._member(_SEAL) != _hash(text).encode():
                raise self.damaged("its manifest does not match its hash")
            for part, entry in self.manifest["parts"].items():
                if self.zip.getinfo(part).file_size != entry["bytes"]:
                    raise self.damaged(f"its part {part!r} is not of the size that the manifest gives")

    def read(self, part: str) -> bytes:
        content = self._member(part)
        with self.parsing():
            if _hash(content) != self.manifest["parts"][part]["sha256"]:
                raise self.damaged(f"its part {part!r} does not match its hash")
        return content

    def _member(self, name: str) -> bytes:
        try:
            info = self.zip.getinfo(name)
            if max(info.file_size / _MOST_INFLATION, info.compress_size) > self.size:
                raise ValueError("it claims more bytes than the file could hold")
            with self.zip.open(info) as member:
                return member.read(info.file_size + 1)
        except MemoryError:
            raise
        except Exception as error:
            raise self.damaged(f"its part {name!r} cannot be read ({error})") from error

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Around code that takes the manifest apart."""
        try:
            yield
        except FxpassesError:
            raise
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
            raise self.damaged(f"its manifest makes no sense ({error!r})") from error

    def damaged(self, how: str, state: str = "damaged or altered") -> FormatError:
        return FormatError(f"{self.name} was {state}: {how}. Copy it again, or save the model again.")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
