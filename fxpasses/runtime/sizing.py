"""An Executable at known sizes: the globals of its host routine, and the memory that replaying it takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fxpasses.executable.definition import Executable
from fxpasses.executable.formulas import Formula, Number, Symbols, symbols_used, value_at
from fxpasses.executable.literals import unwrap
from fxpasses.executable.stages import CheckLayout, MakeView, RunPlan
from fxpasses.runtime import scratch
from fxpasses.runtime.arena import Life, Packing, pack
from fxpasses.runtime.buffers import is_given_up
from fxpasses.runtime.capture_safety import CaptureSafety
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.launching import EachStep, Memory, SizedCall, SizedPlan
from fxpasses.runtime.tensors import LayoutChecker, require_memory

_REMEMBERED_NAMES = 1024
_ALWAYS_STAGED_BYTES = 1 << 20  # copying this much costs less than the chance of recording again

Recipe = tuple[Any, ...]  # the kind of a global, what it is made from, and for a check, whom it blames


class HostNames:
    """The routine's globals that say what its tensors look like. Repeated layers share the work for each size."""

    def __init__(self, executable: Executable) -> None:
        recipes: dict[str, Recipe] = {f"shape{root}": ("shape", it.layout) for root, it in executable.buffers.items()}
        recipes |= {f"x{i}": ("number", it) for i, it in executable.constants.items() if type(it) is Formula}
        for pool, layouts in executable.pool_layouts.items():
            recipes |= {f"layouts{pool}": ("layouts", tuple(layouts)), f"views{pool}": ("views", tuple(layouts))}
        for step in executable.steps:
            if isinstance(step, MakeView):
                recipes[f"layout{step.value}"] = "layout", step.layout
            elif isinstance(step, CheckLayout):
                recipes[f"check{step.value}"] = "check", step.layout, step.origin
        self.fixed = {f"x{i}": unwrap(it) for i, it in executable.constants.items() if type(it) is not Formula}
        varying: dict[Recipe, list[str]] = defaultdict(list)
        for name, recipe in recipes.items():
            if symbols_used(recipe):
                varying[recipe].append(name)
            else:
                self.fixed[name] = _made(recipe, executable.device, {})
        self.symbols = sorted(symbols_used(list(varying)))
        self._at = lru_cache(_REMEMBERED_NAMES)(partial(_all_made, varying, executable.device, self.symbols))

    def at(self, symbols: Symbols) -> dict[str, Any]:
        """Those that are not `fixed`. It is the same object for as long as the symbols that they use are the same."""
        return self._at(tuple([symbols[name] for name in self.symbols]))


def _all_made(
    recipes: dict[Recipe, list[str]], device: torch.device, symbols: Sequence[str], values: tuple[int, ...]
) -> dict[str, Any]:
    known, made = dict(zip(symbols, values, strict=True)), {}
    for recipe, names in recipes.items():
        made.update(dict.fromkeys(names, _made(recipe, device, known)))
    return made


def _made(recipe: Recipe, device: torch.device, symbols: Symbols) -> Any:
    match recipe:
        case "number", formula:
            return value_at(formula, symbols)
        case "shape", layout:
            sized = layout.at(symbols)
            return sized.sizes, sized.strides, sized.dtype
        case "layout", layout:
            return layout.at(symbols)
        case "layouts", layouts:
            return tuple([layout.at(symbols) for layout in layouts])
        case "check", layout, origin:
            return LayoutChecker(layout.at(symbols), device, origin)
    return ()  # no buffer shows these views, so the routine asks its pool for the right ones


def is_ours(executable: Executable, root: int) -> bool:
    """Whether it is a constant, or lives in memory that we keep from call to call."""
    return root in executable.constants or (root in executable.buffers and executable.buffers[root].home != "escaping")


def staged_at_first(executable: Executable, step: RunPlan, nbytes: Callable[[int], int]) -> set[int]:
    """What library calls get a copy of: others' tensors that need padding, and small ones that are likely to move."""

    def is_staged(buffer: int) -> bool:
        root = step.places[buffer][0]
        if is_ours(executable, root):
            return False
        is_steady = root < len(executable.inputs) and executable.inputs[root].role != "argument"
        return buffer in step.padded_buffers or (not is_steady and nbytes(buffer) <= _ALWAYS_STAGED_BYTES)

    return {buffer for buffer, can in step.plan.library_buffers.items() if can and is_staged(buffer)}


class SizedRun:
    """Its methods take the tensors of `step.values`."""

    def __init__(self, executable: Executable, step: RunPlan, sized: SizedPlan, safety: CaptureSafety | None) -> None:
        self.executable, self.step, self.sized, self.safety = executable, step, sized, safety
        self.read = [b for b in step.places if step.plan.buffers[b].role == "input" and b in step.plan.users]

    @cached_property
    def starts(self) -> dict[int, int]:
        return {buffer: value_at(start, self.sized.symbols) for buffer, (_, start) in self.step.places.items()}

    def memory(self, roots: Sequence[Tensor]) -> Memory:
        memory = {buffer: (root, start) for (buffer, start), root in zip(self.starts.items(), roots, strict=True)}
        for buffer in self.read:
            require_memory(memory[buffer][0])
        return memory

    @cached_property
    def hosts(self) -> frozenset[int]:
        return frozenset(b for b in self.executable.hosts[self.step] if self.sized.nbytes(b) > scratch.SMALL_BYTES)

    def saved_hosts(self, buffers: Sequence[int]) -> list[tuple[int, int]]:
        """The position among these buffers, and the size, of each saved activation that its scratch would overwrite."""
        used, specs = self.sized.scratch(self.hosts).hosts if self.hosts else (), self.step.plan.buffers
        return [(i, self.sized.nbytes(b)) for i, b in enumerate(buffers) if b in used and specs[b].role == "input"]

    @cached_property
    def overwritten(self) -> list[tuple[int, int]]:
        return self.saved_hosts(list(self.step.places))

    def run(self, roots: Sequence[Tensor], each: EachStep = iter) -> None:
        hosts = self.hosts if all(is_given_up(roots, *place) for place in self.overwritten) else frozenset()
        self.sized.run(self.memory(roots), self.safety.invoke if self.safety else None, hosts, each)

    def rehearse(self, outside: Memory) -> None:
        """Makes each padded call once, on zeros. A library may tune itself for a new size, but not in a capture."""
        sized, step, safety = self.sized, self.step, self.safety
        assert safety is not None
        weights = {b: it for b, it in outside.items() if b in self.read and b not in step.padded_buffers}
        for call in (call for call in sized.steps if isinstance(call, SizedCall) and call.step in step.padded):
            if (key := (call.step.name, *call.layouts.values())) not in sized.rehearsed:
                zeros = partial(torch.zeros, dtype=torch.uint8, device=call.device)
                memory = {b: weights.get(b) or (zeros(sized.nbytes(b)), 0) for b in call.step.buffers}
                safety.invoke(call, call.arguments(memory))
                sized.rehearsed.add(key)


class SizedExecutable:
    """For a range, `symbols` are its tops and `most` gives the room that it needs. See SizedPlan."""

    def __init__(
        self,
        executable: Executable,
        symbols: Symbols,
        kernels: KernelCache,
        safety: CaptureSafety | None,
        most: Callable[[Number], int] | None = None,
    ) -> None:
        self.executable, self.symbols, self.kernels, self.safety = executable, symbols, kernels, safety
        self.most = most or partial(value_at, symbols=symbols)
        self.steps = {i: s.steps[-1] for i, s in enumerate(executable.stages) if isinstance(s.steps[-1], RunPlan)}

    def runs_at(self, exact: Symbols, stages: Sequence[int]) -> dict[int, SizedRun]:
        """The runs of the stages at these positions. Each takes from `exact` the symbols that it needs as they are."""

        @cache
        def sized(plan: Any, names: frozenset[str]) -> SizedPlan:
            return SizedPlan(plan, {**self.symbols, **{name: exact[name] for name in names}}, self.kernels, self.most)

        steps = ((i, self.steps[i]) for i in stages)
        return {i: SizedRun(self.executable, step, sized(step.plan, step.exact), self.safety) for i, step in steps}

    @cached_property
    def runs(self) -> dict[int, SizedRun]:
        return self.runs_at(self.symbols, list(self.steps))

    def nbytes(self, root: int) -> int:
        return self.most(self.executable.buffers[root].nbytes)

    @cached_property
    def crossing(self) -> Packing:
        """The arena begins with the roots that pass between our own stages. Their scratch follows."""
        roots = [root for root, buffer in self.executable.buffers.items() if buffer.home == "private"]
        return pack(Life(root, self.nbytes(root), *self.executable.lives[root]) for root in roots)

    @cached_property
    def needs(self) -> dict[Hashable, int]:
        """Bytes for the crossing roots, for scratch, for library calls' results, and by its number for each pool."""

        def library_bytes(run: SizedRun) -> int:
            staged = staged_at_first(self.executable, run.step, run.sized.nbytes)
            return run.sized.library_bytes + sum(map(run.sized.nbytes, staged & run.step.padded_buffers))

        needs: dict[Hashable, int] = {
            "crossing": self.crossing.nbytes,
            "scratch": max(run.sized.scratch(run.hosts).nbytes for run in self.runs.values()),
            "library": max(map(library_bytes, self.runs.values())),
        }
        for root, buffer in self.executable.buffers.items():
            if buffer.pool is not None:
                needs[buffer.pool] = max(needs.get(buffer.pool, 0), self.nbytes(root))
        return needs
