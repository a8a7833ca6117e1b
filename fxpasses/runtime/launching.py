"""A launch plan at known sizes: its launches, its library calls, and the order and memory that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.operators import unwrapped
from fxpasses.compat.quick_calls import allocator
from fxpasses.devices.base import KernelTask
from fxpasses.executable.formulas import Number, Symbols, value_at
from fxpasses.executable.helpers import FILL
from fxpasses.executable.kernels import Source, Variant
from fxpasses.executable.layouts import SizedLayout
from fxpasses.executable.literals import resolve, unwrap
from fxpasses.executable.plans import Address, KernelLaunch, LaunchPlan, LibraryCall, TensorRef
from fxpasses.ops.facts import is_collective
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.runtime.arena import Life, pack
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.references import shares_storage
from fxpasses.runtime.scratch import ScratchMap
from fxpasses.runtime.table import SizeTable, contents
from fxpasses.runtime.tensors import conform, view_of, window

# Where each of a plan's buffers is: in a tensor, so many bytes after its address.
Memory = dict[int, tuple[Tensor, int]]

INT32_LIMIT = (1 << 31) - (1 << 20)  # less room for the lanes past the end of the last block


class SizedLaunch:
    def __init__(self, step: KernelLaunch, symbols: Symbols, most: Callable[[Number], int]) -> None:
        self.step, self.symbols = step, symbols
        # Even with nothing to do, it passes on the wait for the kernel before.
        self.programs = max(most(step.programs), 1)
        self.wide = is_wide(step, most)
        self.pointers = [(i, arg) for i, arg in enumerate(step.args) if isinstance(arg, Address)]

    def task(
        self,
        kernels: KernelCache,
        memory: Memory,
        table: SizeTable | None,
        overlaps: bool,
        loose: Set[int] = frozenset(),
    ) -> KernelTask:
        """`loose` buffers may later move to any address, so the kernel must not count on their alignment."""
        arguments, misaligned = [0] * len(self.step.args), []
        for i, pointer in self.pointers:
            root, start = memory[pointer.buffer]
            arguments[i] = root.data_ptr() + start + value_at(pointer.offset, self.symbols)
            if arguments[i] % 16 or pointer.buffer in loose:
                misaligned.append(i)
        for i, cell in self.step.cells.items():
            assert table is not None
            arguments[i] = table.addresses[cell]
        function = kernels.get(self.step.source, Variant(frozenset(misaligned), self.wide))
        return KernelTask(function, self.programs, arguments, overlaps and self.step.waits)


def is_wide(step: KernelLaunch, most: Callable[[Number], int]) -> bool:
    return any(abs(most(bound)) >= INT32_LIMIT for bound in step.reach)


def kernels_of(plans: Iterable[LaunchPlan]) -> Iterator[tuple[Source, Variant]]:
    """Those that they need at the sizes that they were tuned for."""
    for plan in plans:
        most = partial(value_at, symbols=plan.hints)
        yield from ((step.source, Variant(wide=is_wide(step, most))) for step in plan.launches)
        if plan.cells:
            yield FILL, Variant()


class SizedCall:
    def __init__(
        self, step: LibraryCall, symbols: Symbols, kernels: KernelCache, users: Mapping[int, list[int]]
    ) -> None:
        self.step, self.symbols, self.device = step, symbols, kernels.device
        op = resolve(step.op)
        self.function = kernels.backend.adapt(op) or unwrapped(op)
        if is_collective(op):
            self.function = partial(_awaited, self.function)
        # Fake implementations are often loose about results that nobody reads, so those are not looked at.
        self.wanted = [(i, ref) for i, ref in enumerate(step.results) if ref and len(users[ref.buffer]) > 1]
        self.layouts = {id(ref): ref.layout.at(symbols) for ref in step.tensors}

    def arguments(self, memory: Memory) -> tuple[Any, Any]:
        def real(value: Any) -> Any:
            if isinstance(value, TensorRef):
                return view_of(*memory[value.buffer], self.layouts[id(value)])
            return unwrap(value_at(value, self.symbols))

        return map_leaves(real, (self.step.args, self.step.kwargs))

    def __call__(self, args: Any, kwargs: Any) -> list[Tensor]:
        results = self.allocated(self.function(*args, **kwargs))
        if not self.step.opaque:
            return results
        # A custom op may return its argument or a buffer of its own, and either may be written before we read it.
        results = [result.detach() for result in results]  # now any other holder shows in the storage's count
        return [
            conform(result.clone(), self.layouts[id(ref)], self.device, self.step.name)
            if shares_storage(result)
            else result
            for result, (_, ref) in zip(results, self.wanted, strict=True)
        ]

    def allocated(self, returned: Any) -> list[Tensor]:
        """The new tensors among the op's results, laid out as kernels will read them."""
        results = list(leaves(returned))
        return [conform(results[i], self.layouts[id(ref)], self.device, self.step.name) for i, ref in self.wanted]

    def keep(self, results: list[Tensor], memory: Memory) -> None:
        for (_, ref), result in zip(self.wanted, results, strict=True):
            memory[ref.buffer] = result, 0


def _awaited(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its work runs on another stream, which must have joined ours before a later step copies or frees a tensor."""
    results = collective(*args, **kwargs)
    for result in leaves(results):
        if isinstance(result, Tensor):
            torch.ops._c10d_functional.wait_tensor(result)
    return results


Invoke = Callable[[SizedCall, Any], list[Tensor]]
EachStep = Callable[[list[Any]], Iterator[Any]]  # hands out the steps, and so sees when each begins and ends


class SizedPlan:
    """To be recorded for a range, it is given the sizes for its library calls, and `most` for its grids and buffers."""

    def __init__(
        self, plan: LaunchPlan, symbols: Symbols, kernels: KernelCache, most: Callable[[Number], int] | None = None
    ) -> None:
        self.plan, self.symbols, self.kernels = plan, symbols, kernels
        self.most = most or partial(value_at, symbols=symbols)
        self.allocate = allocator(kernels.device)
        self.born: list[list[int]] = [[] for _ in plan.steps]
        self.dead: list[list[int]] = [[] for _ in plan.steps]
        for buffer, users in plan.users.items():
            role = plan.buffers[buffer].role
            if role == "scratch":
                self.born[users[0]].append(buffer)
            if role == "scratch" or (role == "result" and len(users) > 1):
                self.dead[users[-1]].append(buffer)
        self.rehearsed: set[Any] = set()
        self.scratch_maps: dict[frozenset[int], ScratchMap] = {}

    @cached_property
    def steps(self) -> list[SizedLaunch | SizedCall]:
        return [
            SizedLaunch(step, self.symbols, self.most)
            if isinstance(step, KernelLaunch)
            else SizedCall(step, self.symbols, self.kernels, self.plan.users)
            for step in self.plan.steps
        ]

    @cached_property
    def layouts(self) -> dict[int, SizedLayout]:
        return {buffer: self.plan.buffers[buffer].layout.at(self.symbols) for born in self.born for buffer in born}

    def nbytes(self, buffer: int) -> int:
        return self.most(self.plan.buffers[buffer].nbytes)

    def new_table(self, stream: Any) -> SizeTable | None:
        if not self.plan.cells:
            return None
        table = SizeTable(self.plan.cells, self.kernels, stream)
        table.fill(contents(self.plan.cells, self.symbols))
        return table

    def run(
        self, memory: Memory, invoke: Invoke | None = None, hosts: frozenset[int] = frozenset(), each: EachStep = iter
    ) -> None:
        """Runs it with no graph. The scratch that no host takes comes from torch's allocator."""
        lodgers = self.scratch(hosts).lodgers if hosts else {}
        kernels, layouts = self.kernels, self.layouts
        # A kernel that loads the table or the plan's inputs before the one ahead of it ends may overlap only with ours.
        stream, follows_kernel = kernels.backend.stream(kernels.device), False
        table = self.new_table(stream)
        for step, born, dead in zip(each(self.steps), self.born, self.dead, strict=True):
            for buffer in born:
                if buffer in lodgers:
                    host, offset = lodgers[buffer]
                    memory[buffer] = window(memory[host][0], offset, self.nbytes(buffer)), 0
                else:
                    layout = layouts[buffer]
                    memory[buffer] = self.allocate(layout.sizes, layout.strides, layout.dtype), 0
            if isinstance(step, SizedCall):
                step.keep(invoke(step, step.arguments(memory)) if invoke else step(*step.arguments(memory)), memory)
                follows_kernel = False
            else:
                overlaps = follows_kernel or not (table or step.step.loads_early)
                kernels.backend.launch(step.task(kernels, memory, table, overlaps), stream)
                follows_kernel = True
            for buffer in dead:
                del memory[buffer]

    def scratch(self, hosts: frozenset[int] = frozenset()) -> ScratchMap:
        if hosts not in self.scratch_maps:
            self.scratch_maps[hosts] = ScratchMap(self.plan, self.nbytes, hosts)
        return self.scratch_maps[hosts]

    @cached_property
    def library_bytes(self) -> int:
        """An estimate of the most that its library calls' results take at once."""
        results = ((b, users) for b, users in self.plan.users.items() if self.plan.buffers[b].role == "result")
        return pack(Life(b, self.nbytes(b), users[0], users[-1]) for b, users in results).nbytes
