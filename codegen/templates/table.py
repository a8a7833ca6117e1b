"""The lookup table: a JSON file that pins, for each card, the choice for each product."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from fxpasses.codegen.templates.expansions import check_parameters
from fxpasses.errors import LookupTableError, TemplateError

VERSION = 1
AT = " at "  # in a key, before the values of its symbolic sizes


@dataclass(frozen=True)
class Entry:
    template: str
    parameters: Mapping[str, int]


class LookupTable:
    """Reads the file once. A file that does not exist is an empty table."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.cards = self._entries(self._document())

    def get(self, card: str, key: str) -> Entry | None:
        """An entry that gives no values to its symbolic sizes serves every range that has none of its own."""
        entries = self.cards.get(_spaced(card), {})
        return entries.get(key) or entries.get(key.partition(AT)[0])

    def record(self, card: str, key: str, entry: Entry) -> None:
        """Adds an entry to what the file holds now, which another process may have added to."""
        path = self.path.resolve()
        draft = path.with_name(path.name + ".new")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(path.name + ".lock")):
                document = self._document()
                self._entries(document)  # a file that we do not understand is never overwritten
                entries = document["cards"].setdefault(_spaced(card), {})
                entries[key] = {"template": entry.template, **entry.parameters}
                with draft.open("w", encoding="utf-8") as file:
                    file.write(json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n")
                    file.flush()
                    os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, draft)
                draft.replace(path)
        except OSError as error:
            raise self._error(f"it cannot be written ({error.strerror})", "Name a file that you can write.") from error
        self.cards = self._entries(document)

    def _error(self, cause: str, remedy: str = "Correct it, or name another file.") -> LookupTableError:
        return LookupTableError(f"The lookup table {self.path} is unusable: {cause}. {remedy}")

    def _document(self) -> Any:
        try:
            data = self.path.read_bytes()
        except FileNotFoundError:
            data = b""
        except OSError as error:
            raise self._error(f"it cannot be read ({error.strerror})") from error
        if not data.removeprefix(b"\xef\xbb\xbf").strip():
            return {"version": VERSION, "cards": {}}
        try:
            return json.loads(data, object_pairs_hook=self._without_repeats)  # detects UTF-8, UTF-16 and a BOM
        except json.JSONDecodeError as error:
            raise self._error(f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})") from error
        except UnicodeDecodeError as error:
            raise self._error(f"byte {error.start} is not UTF-8", "Save it as UTF-8.") from error

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            key = _spaced(key)
            if key in result and result[key] != value:
                raise self._error(f"{key!r} is given twice, with different values", "Delete one of the two.")
            result[key] = value
        return result

    def _entries(self, document: Any) -> dict[str, dict[str, Entry]]:
        version = document.get("version") if isinstance(document, dict) else None
        if type(version) is int and version > VERSION:
            raise self._error(f"it has version {version}, and this release reads {VERSION}", "Upgrade fxpasses.")
        if version != VERSION or isinstance(version, bool) or not isinstance(document.get("cards"), dict):
            raise self._error(f'it must be an object with "version": {VERSION} and an object "cards"')
        for card, entries in document["cards"].items():
            if not isinstance(entries, dict):
                raise self._error(f"the card {card!r} must be an object of entries")
        return {card: {key: self._entry(key, e) for key, e in es.items()} for card, es in document["cards"].items()}

    def _entry(self, key: str, entry: Any) -> Entry:
        if not isinstance(entry, dict) or not isinstance(entry.get("template"), str):
            raise self._error(f'the entry {key!r} must be an object with a "template"')
        given = {name: int(v) if type(v) is float and v.is_integer() else v for name, v in entry.items()}
        del given["template"]
        try:
            return Entry(entry["template"], check_parameters(entry["template"], given))
        except TemplateError as error:
            raise self._error(f"in the entry {key!r}, {error}") from error


def _spaced(key: str) -> str:
    """A stray space would turn an entry into a silent miss."""
    return " ".join(key.split())
