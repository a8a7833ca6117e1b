"""A build that was read from a file. Each case and range is decoded when a call first meets it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from fxpasses.cache.digests import source_digest
from fxpasses.devices import DeviceBackend
from fxpasses.diagnostics.notices import warn_once
from fxpasses.errors import CompileError, FormatError
from fxpasses.executable.definition import Executable, TensorType
from fxpasses.executable.formulas import Symbols
from fxpasses.executable.interface import Interface
from fxpasses.executable.kernels import Source, Variant
from fxpasses.executable.plans import LaunchPlan
from fxpasses.executable.serial import from_bytes
from fxpasses.executable.verifier import verify_executable
from fxpasses.ops.cuts import CutSet
from fxpasses.options import Options
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.runner import Runner
from fxpasses.standalone.archive import Parts
from fxpasses.standalone.builds import Build, Case

if TYPE_CHECKING:
    from torch import fx

    from fxpasses.compiler.report import GraphRecord


class Contents:
    """One build's entry in the manifest, and the file's parts."""

    def __init__(self, entry: Mapping[str, Any], parts: Mapping[str, bytes]) -> None:
        self.entry, self.parts = entry, parts
        self.built_for, self.ops = dict(entry["built_for"]), dict(entry["ops"])
        self.card, self.device_type = self.built_for["card"], entry["device"].partition(":")[0]
        self.is_of_this_release = self.built_for["fxpasses"] == source_digest()

    def store(self, parts: Parts) -> dict[str, Any]:
        def copied(name: str) -> str:
            return parts.add(name.partition("-")[2], self.parts[name])

        def case(it: Mapping[str, Any]) -> dict[str, Any]:
            ranges = [{**each, "plans": copied(each["plans"])} for each in it["ranges"]]
            return {"case": copied(it["case"]), "executable": copied(it["executable"]), "ranges": ranges}

        entry = self.entry
        others = {name: copied(entry[name]) for name in ("plan", "binaries")}
        return {**entry, **others, "cases": list(map(case, entry["cases"]))}

    def record(self) -> GraphRecord:
        """Only the release that wrote an Executable can read it. Any can read the plan."""
        from fxpasses.compiler.describing import describe
        from fxpasses.compiler.report import GraphRecord
        from fxpasses.partition.plan import Plan

        plan, code = Plan.from_json(self.parts[self.entry["plan"]]), {}
        if self.is_of_this_release:
            code = describe(from_bytes(self.parts[self.entry["cases"][0]["executable"]], Executable), plan)
        return GraphRecord("inference", self.entry["device"], plan, code, bool(code), {})


class StoredBuild(Build):
    compiles_nothing = True

    def __init__(
        self,
        contents: Contents,
        interface: Interface,
        backend: DeviceBackend,
        options: Options,
        cuts: CutSet,
        live: Callable[[], Build],
    ) -> None:
        """`live` reads the stored graph, which takes seconds."""
        super().__init__()
        self.contents, self.interface, self.device = contents, interface, interface.device
        self.options, self.cuts, self.live = options, cuts, cache(live)
        entry, devices = contents.entry, {contents.entry["device"]: self.device}
        self.read = read = cache(partial(_read, contents.parts, devices))
        self.kernels = StoredKernels(backend, self.device, read(entry["binaries"], dict))
        for it in entry["cases"]:
            if not {it["executable"], *(each["plans"] for each in it["ranges"])} <= contents.parts.keys():
                raise LookupError("a case lacks its code")
            guards, written, results, tokens = read(it["case"], tuple)
            self.cases.append(Case(guards, written, results, tokens, cache(partial(self._start, it, tokens))))

    def _start(self, entry: Mapping[str, Any], tokens: int) -> Runner:
        executable = _verified(self.read(entry["executable"], Executable))
        _require_same_inputs(executable, self.interface, tokens)
        rules = executable.whole.conditions if executable.whole else ()
        conditions = self.cuts.conditions(rules)
        if missing := set(rules) - {it.name for it in self.cuts.entries if it.capture_if}:
            conditions = ()
            warn_once(
                f"A file cannot hold the `capture_if` of {', '.join(sorted(missing))}, so steps run in pieces. Pass "
                'the same rules to load, as options={"split_ops": [...]}.'
            )
        plans = StoredPlans(executable, entry["ranges"], self.read)
        return Runner(executable, self.kernels, self.options.for_running(conditions), plans if plans.sizes else None)

    def add_case(self, sizes: Symbols) -> Case:
        warn_once(
            "The file holds no code for these sizes, so they are compiled now, from its graph. To have them stored, "
            "call what fxpasses.compile returned at such sizes before you save it."
        )
        return self.live().case_for(sizes)

    def case_for(self, sizes: Symbols) -> Case:
        (case := super().case_for(sizes)).runner()  # while no other thread can start it too
        return case

    def graph(self) -> fx.GraphModule:
        return self.live().graph()

    def record(self) -> GraphRecord:
        return self.contents.record()

    def store(self, parts: Parts) -> dict[str, Any]:
        return self.contents.store(parts)


def _read(parts: Mapping[str, bytes], devices: Mapping[str, torch.device], part: str, kind: type) -> Any:
    return from_bytes(parts[part], kind, devices)


def _verified(executable: Executable) -> Executable:
    try:
        return verify_executable(executable)
    except CompileError as error:
        raise FormatError(f"The file was altered, for its code is not valid. {error}") from error


def _require_same_inputs(executable: Executable, interface: Interface, tokens: int) -> None:
    """Calls are checked against the manifest, and kernels index by the Executable."""
    described = [*interface.dimensions, *interface.operands, *(it.type for it in interface.weights)]
    inputs = executable.inputs[tokens:]
    if len(inputs) != len(described):
        raise FormatError("The file was altered: its manifest and its code disagree on the inputs. Save it again.")
    for it, own in zip(described, inputs):
        if isinstance(it, TensorType) and own.type:
            sizes = zip(it.layout.sizes, own.type.layout.sizes)
            fits = it.layout.dtype is own.type.layout.dtype and len(it.layout.sizes) == len(own.type.layout.sizes)
            if fits and all(a == b for a, b in sizes if type(a) is int):
                continue
        elif not isinstance(it, TensorType) and not own.type:
            continue
        raise FormatError(f"The file was altered: its manifest and its code disagree on {own.name}. Save it again.")


class StoredKernels(KernelCache):
    """A binary goes to the device when it is first launched."""

    def __init__(
        self, backend: DeviceBackend, device: torch.device, binaries: Mapping[tuple[str, Variant], Any]
    ) -> None:
        super().__init__(backend, device, backend.target(device))
        self.stored = binaries

    def prepare(self, kernels: Iterable[tuple[Source, Variant]], built: Executable | None = None) -> None:
        pass

    def get(self, source: Source, variant: Variant) -> Any:
        if (key := (source.name, variant)) not in self.functions:
            if key in self.stored:
                self.functions[key] = self.backend.load(self.stored[key], self.device)
            else:
                warn_once(
                    "A tensor does not begin on 16 bytes, or needs 64-bit indices, and the file holds no kernels for "
                    "that, so they are compiled now. Clone such a tensor, or give its Dim a `max`."
                )
                super().prepare([(source, variant)])
        return self.functions[key]


class StoredPlans:
    """The runtime's PlanSource. Sizes beyond the last range run its plans, which are right at every size."""

    def __init__(self, executable: Executable, ranges: Iterable[Mapping[str, Any]], read: Callable[..., Any]) -> None:
        self.executable, self.read = executable, read
        self.parts = {tuple(sorted(it["tops"].items())): it["plans"] for it in ranges}
        self.sizes = frozenset(name for tops in self.parts for name, _ in tops)
        self.tops = {n: sorted({dict(tops)[n] for tops in self.parts}) for n in sorted(self.sizes)}

    def plans_at(self, tops: Symbols) -> Mapping[str, LaunchPlan]:
        nearest = ((n, next((top for top in known if top >= tops[n]), known[-1])) for n, known in self.tops.items())
        plans: Mapping[str, LaunchPlan] = self.read(self.parts[tuple(nearest)], dict)
        _verified(self.executable.with_plans(plans))
        return plans
