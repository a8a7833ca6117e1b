"""`save`: a compiled model into one file."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path
from typing import IO, Any

from fxpasses.cache.files import replacing
from fxpasses.diagnostics.notices import warn
from fxpasses.errors import NotStorable
from fxpasses.executable.structure import describe
from fxpasses.ops.spans import apartness
from fxpasses.standalone.archive import Parts
from fxpasses.standalone.model import CompiledModel
from fxpasses.standalone.weights import store_weights


def save(model: CompiledModel, path: str | os.PathLike[str] | IO[bytes], *, weights: bool = True) -> None:
    """Compiles every range of sizes, and writes the file. An earlier one stays whole until the new one is.

    With `weights=False` it leaves out those of the state dict, which `load` must then be given.
    """
    if not isinstance(model, CompiledModel):
        raise TypeError(f"save takes what fxpasses.compile or fxpasses.load returned, and got {describe(model)}.")
    if type(weights) is not bool:
        raise TypeError(f"weights must be True or False, and is {describe(weights)}.")
    try:
        if isinstance(path, str | os.PathLike):
            with replacing(Path(path).expanduser()) as file:
                _write(model, file, weights)
        elif hasattr(path, "write"):
            _write(model, path, weights)
        else:
            raise TypeError(f"save takes a path or a binary file, and got {describe(path)}.")
    except NotStorable as reason:
        remedy = " Wrap that part in a torch.library.custom_op." if "another process" in str(reason) else ""
        raise NotStorable(f"The model cannot be saved: {reason}.{remedy}") from reason


def _write(model: CompiledModel, file: IO[bytes], with_weights: bool) -> None:
    interface, origin = model._interface, model._origin
    _require_apart(model)
    kept = [(it, x) for it, x in zip(interface.weights, model._weights) if with_weights or not it.in_state_dict]
    if not with_weights and 0 < len(kept) == len(interface.weights):
        warn(
            "weights=False leaves nothing out, since the model's tensors have no names in a state dict. If a function "
            "closes over a module, compile the module itself, or one of its methods."
        )
    with zipfile.ZipFile(file, "w") as archive:
        parts = Parts(archive)
        manifest: dict[str, Any] = {"interface": interface.to_json(), "options": origin.options, "ops": origin.ops}
        manifest["graph"] = parts.add("graph.json", origin.graph())
        manifest["builds"] = [build.store(parts) for build in model._builds] + [it.store(parts) for it in origin.others]
        manifest["weights"] = store_weights([it for it, _ in kept], [x for _, x in kept], parts)
        parts.finish(manifest)


def _require_apart(model: CompiledModel) -> None:
    """Each weight is loaded into memory of its own, where a write to one would no longer show in another."""
    interface = model._interface
    first = len(interface.dimensions) + len(interface.operands)
    written = {i - first for i in model._builds[0].cases[0].written if i >= first}
    are_apart = apartness(dict(enumerate(model._weights)), written)
    if are_apart and not are_apart(model._weights):
        raise NotStorable("it writes to a buffer that shares memory with another. Give each memory of its own")
