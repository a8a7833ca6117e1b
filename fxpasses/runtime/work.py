"""A program at known sizes: its launches, its library calls, and the order and memory that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from functools import cached_property
from typing import Any

from torch import Tensor

from fxpasses.codegen.compiler import Variant
from fxpasses.codegen.ir.launch import Launch, Pointer
from fxpasses.codegen.ir.program import Buffer, Call, Program, View, predecessors
from fxpasses.codegen.ir.sizes import TRACED, evaluate
from fxpasses.compat.operators import unwrapped
from fxpasses.compat.quick_calls import allocator
from fxpasses.devices import KernelTask
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.runtime.arena import Life, Packing, pack
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.references import shares_storage
from fxpasses.runtime.tensors import Layout, Symbols, conform

# Where each buffer is: in a tensor, so many bytes after its address.
Memory = dict[Buffer, tuple[Tensor, int]]

INT32_LIMIT = (1 << 31) - (1 << 20)  # less room for the lanes past the end of the last block
# A small buffer is not reused for this many steps, since reuse would order branches that could run side by side.
_SMALL_BYTES, _REUSE_DELAY = 1 << 20, 16


class SizedLaunch:
    def __init__(self, step: Launch, symbols: Symbols) -> None:
        self.step = step
        self.programs: int = evaluate(step.programs, symbols)
        self.wide = any(abs(evaluate(bound, symbols)) >= INT32_LIMIT for bound in step.reach)
        self.pointers = [(i, arg) for i, arg in enumerate(step.args) if isinstance(arg, Pointer)]
        kinds = (float if kind == "fp64" else int for kind in step.source.signature)
        self.numbers = [
            0 if isinstance(arg, Pointer) else kind(evaluate(arg, symbols))
            for arg, kind in zip(step.args, kinds, strict=True)
        ]

    def task(self, kernels: Kernels, memory: Memory, overlaps: bool, loose: Set[Buffer] = frozenset()) -> KernelTask:
        """`loose` buffers may later move to any address, so the kernel must not count on their alignment."""
        arguments, misaligned = self.numbers.copy(), []
        for i, pointer in self.pointers:
            root, start = memory[pointer.buffer]
            arguments[i] = root.data_ptr() + start + pointer.offset
            if arguments[i] % 16 or pointer.buffer in loose:
                misaligned.append(i)
        function = kernels.get(self.step.source, Variant(frozenset(misaligned), self.wide))
        return KernelTask(function, self.programs, arguments, overlaps and self.step.waits)


def compile_programs(kernels: Kernels, programs: Iterable[Program]) -> None:
    """Compiles, together, the kernels that the traced sizes need."""
    distinct = {id(program): program for program in programs}.values()
    launches = [step for program in distinct for step in program.steps if isinstance(step, Launch)]
    kernels.prepare((step.source, Variant(wide=SizedLaunch(step, TRACED).wide)) for step in launches)


class SizedCall:
    def __init__(self, step: Call, symbols: Symbols, kernels: Kernels, users: Mapping[Buffer, list[int]]) -> None:
        self.step, self.symbols, self.device = step, symbols, kernels.device
        self.function = kernels.backend.adapt(step.target) or unwrapped(step.target)
        # Fake implementations are often loose about results that nobody reads, so those are not looked at.
        self.wanted = [(i, view) for i, view in enumerate(step.results) if view and len(users[view.buffer]) > 1]
        views = [view for view in leaves((step.args, step.kwargs, step.results)) if isinstance(view, View)]
        self.layouts = {id(view): Layout.of(view).at(symbols) for view in views}

    def arguments(self, memory: Memory) -> tuple[Any, Any]:
        def real(value: Any) -> Any:
            return (
                self.layouts[id(value)].on(*memory[value.buffer])
                if isinstance(value, View)
                else evaluate(value, self.symbols)
            )

        return map_leaves(real, (self.step.args, self.step.kwargs))

    def __call__(self, args: Any, kwargs: Any) -> list[Tensor]:
        results = self.allocated(self.function(*args, **kwargs))
        if not self.step.opaque:
            return results
        # A custom op may return its argument or a buffer of its own, and either may be written before we read it.
        results = [result.detach() for result in results]  # now any other holder shows in the storage's count
        return [
            conform(result.clone(), self.layouts[id(view)], self.device, self.step.name)
            if shares_storage(result)
            else result
            for result, (_, view) in zip(results, self.wanted, strict=True)
        ]

    def allocated(self, returned: Any) -> list[Tensor]:
        """The new tensors among the op's results, laid out as kernels will read them."""
        results = list(leaves(returned))
        return [conform(results[i], self.layouts[id(view)], self.device, self.step.name) for i, view in self.wanted]

    def keep(self, results: list[Tensor], memory: Memory) -> None:
        for (_, view), result in zip(self.wanted, results, strict=True):
            memory[view.buffer] = result, 0


class Work:
    def __init__(self, program: Program, symbols: Symbols, kernels: Kernels) -> None:
        self.program, self.symbols, self.kernels = program, symbols, kernels
        self.allocate = allocator(kernels.device)
        self.users: dict[Buffer, list[int]] = {}
        for i, step in enumerate(program.steps):
            for buffer in step.buffers:
                self.users.setdefault(buffer, []).append(i)
        self.steps: list[SizedLaunch | SizedCall] = [
            SizedLaunch(step, symbols) if isinstance(step, Launch) else SizedCall(step, symbols, kernels, self.users)
            for step in program.steps
        ]
        self.born: list[list[Buffer]] = [[] for _ in self.steps]
        self.dead: list[list[Buffer]] = [[] for _ in self.steps]
        for buffer, users in self.users.items():
            if buffer.role == "scratch":
                self.born[users[0]].append(buffer)
            if buffer.role == "scratch" or (buffer.role == "result" and len(users) > 1):
                self.dead[users[-1]].append(buffer)
        self.calls = [step for step in program.steps if isinstance(step, Call)]

    def nbytes(self, buffer: Buffer) -> int:
        return evaluate(buffer.nbytes, self.symbols)

    def run(self, memory: Memory, invoke: Callable[[SizedCall, Any], list[Tensor]] | None = None) -> None:
        """Runs it with no graph, on scratch memory from torch's allocator."""
        kernels = self.kernels
        # A kernel that loads the program's inputs before the one ahead of it ends may overlap only with one of ours.
        stream, follows_kernel = kernels.backend.stream(kernels.device), False
        for step, born, dead in zip(self.steps, self.born, self.dead, strict=True):
            for buffer in born:
                memory[buffer] = self.allocate((evaluate(buffer.numel, self.symbols),), (1,), buffer.dtype), 0
            if isinstance(step, SizedCall):
                step.keep(invoke(step, step.arguments(memory)) if invoke else step(*step.arguments(memory)), memory)
                follows_kernel = False
            elif step.programs:
                kernels.backend.launch(step.task(kernels, memory, follows_kernel or not step.step.loads_early), stream)
                follows_kernel = True
            for buffer in dead:
                del memory[buffer]

    def _packed(self, role: str, delay: int) -> Packing:
        sizes = {buffer: self.nbytes(buffer) for buffer in self.users if buffer.role == role}
        return pack(
            Life(b, n, self.users[b][0], self.users[b][-1] + delay * (n <= _SMALL_BYTES)) for b, n in sizes.items()
        )

    @cached_property
    def scratch(self) -> Packing:
        return self._packed("scratch", _REUSE_DELAY)

    @cached_property
    def library_bytes(self) -> int:
        """An estimate of the most that its library calls' results take at once."""
        return self._packed("result", 0).nbytes

    @cached_property
    def after(self) -> list[list[int]]:
        """For each step of a graph, the fewest earlier steps that it must wait for."""
        waits = predecessors(self.program.steps)
        for earlier, later in self.scratch.heirs:
            for user in self.users[later]:
                waits[user].update(self.users[earlier])
        # Library calls share workspaces and take over each other's freed results, so they run in order.
        pending: set[int] = set()
        for i, step in enumerate(self.steps):
            if isinstance(step, SizedCall):
                waits[i] |= pending
                pending = {i}
            pending.update(user for buffer in self.dead[i] if buffer.role == "result" for user in self.users[buffer])
        ancestors: list[int] = []  # as bit sets
        result: list[list[int]] = []
        for earlier in waits:
            reached = 0
            result.append([])
            for j in sorted(earlier, reverse=True):
                if not reached >> j & 1:
                    result[-1].append(j)
                    reached |= ancestors[j] | 1 << j
            ancestors.append(reached)
        return result


def library_buffers(program: Program) -> Mapping[Buffer, bool]:
    """The inputs and outputs that library calls touch, each with whether a copy of it would serve as well."""
    written = frozenset().union(*(step.writes for step in program.steps))
    touched = (buffer for step in program.steps if isinstance(step, Call) for buffer in step.buffers)
    return {b: b.role == "output" or b.storage not in written for b in touched if b.role in ("input", "output")}
