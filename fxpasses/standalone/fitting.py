"""What stored binaries depend on, and whether they fit this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import torch

from fxpasses.cache.digests import digest, source_digest
from fxpasses.compat.operators import OpOverload, schema
from fxpasses.devices import CudaBackend, DeviceBackend
from fxpasses.devices.offline import OfflineBackend
from fxpasses.devices.toolchain import code_of, settings_of
from fxpasses.errors import OpNameError
from fxpasses.ops.facts import is_builtin
from fxpasses.ops.names import find_op, op_name
from fxpasses.options import Options

OF_ONE_MACHINE = {"cache", "dump_dir", "lookup_table"}  # the options that a file never holds
_WORDS = {
    "fxpasses": "another build of fxpasses",
    "torch": "torch {}",
    "card": "{}",
    "backend": "another version of the device's backend",
    "settings": "other settings of the device's backend",
    "options": "other options",
    "passes": "other passes",
    "tf32": "TensorFloat-32 products",
    "any_order": "algorithms that need not be deterministic",
}
_LIBERTIES = ("tf32", "any_order")  # code that did not take them fits whether or not they are granted


def circumstances(
    backend: DeviceBackend, device: torch.device, options: Options, cuts: Iterable[str], passes: str | None = None
) -> dict[str, Any]:
    """`cuts` are the names of the ops to cut at, and `passes` is the key of the user's, or None for any."""
    target, family = backend.target(device), backend.binary_family(device)
    backend = CudaBackend() if isinstance(backend, OfflineBackend) else backend
    kind: type = type(backend)
    return {
        "fxpasses": source_digest(),
        "torch": torch.__version__.partition("+")[0],  # a build for the CPU may compile for one with CUDA
        "card": family or (target.name if target else f"ATen on {device.type}"),
        "backend": code_of(kind),
        "settings": digest(device.type, settings_of(backend), None if family else target),
        "options": digest(options.templates, options.verify, sorted(set(cuts))),
        "passes": passes,
        "tf32": bool(target and target.tf32),
        "any_order": bool(target) and not torch.are_deterministic_algorithms_enabled(),
    }


def differences(stored: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    """What the code was built for, where that is not so here."""
    keys = [key for key in _WORDS if here[key] not in (None, stored.get(key))]
    keys = [key for key in keys if key not in _LIBERTIES or stored.get(key)]
    implied = {"backend", "settings", *_LIBERTIES} if {"fxpasses", "card"}.intersection(keys) else ()
    return [_WORDS[key].format(stored.get(key)) for key in keys if key not in implied]


def stored_options(options: Options, reasons: Mapping[str, str | None], passes: Iterable[str]) -> dict[str, Any]:
    """Of cuts and of passes, only the names can be stored."""
    kept = {it.name: getattr(options, it.name) for it in fields(Options) if it.name not in OF_ONE_MACHINE}
    return kept | {"split_ops": reasons, "passes": list(passes)}


def custom_ops(ops: Iterable[Any]) -> dict[str, str]:
    """The schema of each that is neither torch's nor ours, by name."""
    custom = (op for op in ops if isinstance(op, OpOverload) and not is_builtin(op) and op.namespace != "fxpasses")
    return {op_name(op): str(schema(op)) for op in custom}


def require_ops(ops: Mapping[str, str], file: str) -> None:
    for name, stored in ops.items():
        try:
            found = str(schema(find_op(name)))
        except OpNameError:
            raise OpNameError(
                f"{file} calls the custom op {name.removesuffix('.default')}, which is not registered. Import the "
                "module that defines it before you load the file."
            ) from None
        if found != stored:
            raise OpNameError(
                f"{file} was compiled for the op {stored}, which is now {found}. Compile the model again."
            )
