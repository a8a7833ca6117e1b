"""Classes that have moved since a release pickled them.

Needs: Nothing private, only a place at the end of sys.meta_path.
Why: A pickle names each class's module, and what users stored must keep opening.
Versions: Pickles of fxpasses 0.1.0.
Probe: tests/released opens pickles that were written then.
On failure: pickle raises ModuleNotFoundError.
"""

from __future__ import annotations

import importlib
import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "fxpasses.codegen.errors": "fxpasses.errors",
    "fxpasses.codegen.target": "fxpasses.executable.target",
    "fxpasses.record": "fxpasses.compiler.report",
    "fxpasses.report": "fxpasses.compiler.report",
    "fxpasses.counters": "fxpasses.diagnostics.counters",
    "fxpasses.partition.names": "fxpasses.ops.cuts",
}
_RECORDS = "fxpasses.diagnostics.records"  # took classes from several of them


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        present = vars(importlib.import_module(_RECORDS)) | vars(importlib.import_module(_MOVED[module.__name__]))
        vars(module).update({name: value for name, value in present.items() if isinstance(value, type)})
