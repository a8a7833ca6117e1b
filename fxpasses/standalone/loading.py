"""`load`: a saved file in, a CompiledModel out. If the file's code fits, nothing here imports the compiler."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxpasses.devices import DeviceBackend, backend_under
from fxpasses.diagnostics.notices import warn
from fxpasses.errors import DeviceError, NotStorable, OpNameError, PassError
from fxpasses.executable.interface import Interface
from fxpasses.executable.structure import describe
from fxpasses.ops.cuts import CutSet, NamedCut, Rule, resolve_cuts
from fxpasses.options import Options, parse_options
from fxpasses.standalone.archive import Archive
from fxpasses.standalone.builds import Build
from fxpasses.standalone.fitting import OF_ONE_MACHINE, circumstances, differences, require_ops, stored_options
from fxpasses.standalone.model import CompiledModel, Origin
from fxpasses.standalone.stored import Contents, StoredBuild
from fxpasses.standalone.weights import gather_weights, given_weights

if TYPE_CHECKING:
    from fxpasses.compiler.report import Report

File = str | os.PathLike[str] | IO[bytes]


def load(
    path: File,
    *,
    weights: Any = None,
    device: torch.device | str | None = None,
    options: Mapping[str, Any] | None = None,
) -> CompiledModel:
    """Opens a file from `save`. Its kernels are code, so trust it as you would a library.

    `weights` is a state dict or a module, whose tensors are read in place. `options` go over the stored ones.
    """
    given = given_weights(weights)
    with _opened(path) as archive, torch.inference_mode(False), torch.no_grad():
        file = _SavedModel(archive)
        place = _device(device, [it.device_type for it in file.builds], given, archive.name)
        settings = file.options(options, place)
        backend = backend_under(place, settings.interpret)
        cuts = None if settings.split_ops is None else resolve_cuts(settings.split_ops)
        reasons = file.reasons if cuts is None else cuts.reasons
        passes, key = (file.passes, None) if settings.passes is None else _names_and_key(settings)
        here = circumstances(backend, place, settings, reasons, key)
        nearest = min(file.builds, key=lambda it: (it.card != here["card"], len(differences(it.built_for, here))))
        causes = differences(nearest.built_for, here)
        require_ops(file.ops if causes else nearest.ops, archive.name)
        interface = file.interface.moved_to(place)
        tensors = gather_weights(interface.weights, given, archive, file.weights)

    live = partial(file.live_build, tensors, place, backend, settings)
    if causes:
        warn(
            f"{archive.name} was built for {' and '.join(causes)}, so it is compiled again from its graph, which takes "
            "as long as it did at first. To start quickly next time, save the loaded model."
        )
        build = live()
        build.add_case(interface.example)
    else:
        with archive.parsing():
            build = StoredBuild(nearest, interface, backend, settings, cuts or CutSet(), live)
    # Saving it again keeps the builds for other cards, unless those are of another release.
    others = [it for it in file.builds if it.card != here["card"] and it.is_of_this_release]
    origin = Origin(lambda: file.graph, file.ops, stored_options(settings, reasons, passes), others)
    return CompiledModel(file.interface, tensors, [build], origin)


class _SavedModel:
    """The manifest taken apart, with every part but the weights. It does not keep the file open."""

    def __init__(self, archive: Archive) -> None:
        self.name, manifest = archive.name, archive.manifest
        with archive.parsing():
            self.interface = Interface.from_json(manifest["interface"])
            self.weights = {part: list(names) for part, names in manifest["weights"].items()}
            parts = {name: archive.read(name) for name in manifest["parts"] if name not in self.weights}
            self.graph, self.ops = parts[manifest["graph"]], dict(manifest["ops"])
            self.builds = [Contents(entry, parts) for entry in manifest["builds"]]
            self.stored_options = dict(manifest["options"])
            self.reasons = dict(self.stored_options.pop("split_ops"))
            self.passes = list(self.stored_options.pop("passes", ()))
            self.templates = tuple(self.stored_options["templates"] or ()) or None
            if not self.builds or self.stored_options.keys() & OF_ONE_MACHINE:
                raise ValueError("it has no build, or has an option that is never stored")

    def options(self, given: Any, device: torch.device) -> Options:
        stored = self.stored_options | ({} if device.type == "cpu" else {"interpret": False})
        options = parse_options(given, None, stored | {"templates": None})  # to check these imports the compiler
        return options if "templates" in (given or {}) else replace(options, templates=self.templates)

    def live_build(
        self, weights: list[Tensor], device: torch.device, backend: DeviceBackend, options: Options
    ) -> Build:
        from fxpasses.frontend import stored_graph
        from fxpasses.standalone.building import LiveBuild

        require_ops(self.ops, self.name)
        if self.passes and options.passes is None and _names_and_key(options)[0] != self.passes:
            raise PassError(
                f"{self.name} must be compiled again, and a file cannot hold its passes, {', '.join(self.passes)}. "
                'Give them to load, as options={"passes": [...]}, or give an empty list to do without.'
            )
        if options.split_ops is None:
            options = replace(options, split_ops=CutSet(tuple(map(_cut, self.reasons.items()))))
        return LiveBuild(stored_graph.loads(self.graph), self.interface, weights, device, backend, options)


def _names_and_key(options: Options) -> tuple[list[str], str]:
    """Of the passes. Those that have no key equal no others."""
    from fxpasses.passes.users.keys import passes_key
    from fxpasses.passes.users.protocol import user_passes

    passes = user_passes(options.passes or ())
    try:
        return [it.name for it in passes], passes_key(passes) if passes else ""
    except NotStorable:
        return [it.name for it in passes], "none"


def _cut(stored: tuple[str, str | None]) -> NamedCut:
    """An op that was named, and that the graph never calls, need not be registered."""
    name, reason = stored
    try:
        return resolve_cuts(Rule(name, reason=reason)).entries[0]
    except OpNameError:
        return NamedCut(name, ())


def report_of(path: File) -> Report:
    """Of the file's first build. It needs neither the card nor the custom ops."""
    from fxpasses.compiler.report import Report

    with _opened(path) as archive, archive.parsing():
        entry = archive.manifest["builds"][0]
        parts = {name: archive.read(name) for name in (entry["plan"], entry["cases"][0]["executable"])}
        return Report((Contents(entry, parts).record(),))


@contextmanager
def _opened(path: File) -> Iterator[Archive]:
    if isinstance(path, str | os.PathLike):
        with Path(path).expanduser().open("rb") as file:
            yield Archive(file, os.fspath(path))
    elif hasattr(path, "seek"):
        yield Archive(path, "The file")
    else:
        raise TypeError(f"load takes a path or a binary file, and got {describe(path)}.")


def _device(asked: Any, kinds: Sequence[str], given: Mapping[str, Any], file: str) -> torch.device:
    """The one that was asked for, or else the first kind in the file that this machine has: where the weights are."""
    for kind in kinds if asked is None else [asked]:
        try:
            device = torch.device(kind)
            if device.type in ("cpu", "meta") or torch.get_device_module(device).is_available():
                held = (x.device for x in given.values() if isinstance(x, Tensor) and x.device.type == device.type)
                return torch.empty(0, device=next(held, device) if device.index is None else device).device
        except RuntimeError:  # torch knows no such device
            continue
    if asked is not None:
        raise DeviceError(f"This machine has no device {str(asked)!r} to load {file} on.")
    raise DeviceError(
        f"{file} was built for {' and '.join(dict.fromkeys(kinds))}, which this machine lacks. To compile it again for "
        'the CPU, pass device="cpu".'
    )
