"""Imports the user's modules for the command line, by dotted name or by path."""

from __future__ import annotations

import hashlib
import importlib
import importlib.abc
import importlib.util
import inspect
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


def import_name(name: str) -> ModuleType:
    """Imports a dotted name, as `python -m` would from here."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name)


def import_file(path: Path) -> ModuleType:
    """Imports exactly this file. It runs once, however it was or will be imported."""
    file = path.resolve()
    _search_first(file.parent, path.parent.resolve())  # they differ for a symbolic link
    for module in list(sys.modules.values()):
        if _leads_to(inspect.getattr_static(module, "__spec__", None), file):  # static, so lazy modules stay asleep
            return module
    name = _module_name(path.stem, file)
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # where pickle, dataclasses and Dynamo look
    alias = _Alias(module, file)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), alias)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.meta_path.remove(alias)
        sys.modules.pop(name, None)
        raise
    return module


def _search_first(*folders: Path) -> None:
    """As for a script, except that the standard library stays ahead: torch imports much of it only when compiling."""
    library = Path(os.__file__).parent
    standard = [entry for entry in sys.path if Path(entry) == library or Path(entry).name in ("lib-dynload", "DLLs")]
    sys.path[:] = dict.fromkeys([*standard, *map(str, folders), *sys.path])


def _module_name(stem: str, file: Path) -> str:
    """The file's own name if `import` finds it by that, or else one that no other module has."""
    if stem.isidentifier() and stem not in sys.modules and _leads_to(importlib.util.find_spec(stem), file):
        return stem
    return f"_file_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"


def _leads_to(spec: object, file: Path) -> bool:
    origin = spec.origin if isinstance(spec, ModuleSpec) and spec.has_location else None
    return origin is not None and os.path.exists(origin) and file.samefile(origin)


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers any import that leads to `file`, such as `package.model`, with the module that has run already."""

    def __init__(self, module: ModuleType, file: Path) -> None:
        self.module, self.file = module, file

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if target is None and _leads_to(PathFinder.find_spec(name, path), self.file):  # a reload has a target
            return ModuleSpec(name, self, origin=str(self.file))
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self.module
