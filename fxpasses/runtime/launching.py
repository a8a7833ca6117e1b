"""A launch plan at known sizes: its launches, its library calls, and the order and memory that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from functools import cached_property
from typing import Any

from torch import Tensor

from fxpasses.compat.operators import unwrapped
from fxpasses.compat.quick_calls import allocator
from fxpasses.devices.base import KernelTask
from fxpasses.executable.formulas import Symbols, value_at
from fxpasses.executable.kernels import Source, Variant
from fxpasses.executable.layouts import SizedLayout
from fxpasses.executable.literals import resolve, unwrap
from fxpasses.executable.plans import Address, KernelLaunch, LaunchPlan, LibraryCall, TensorRef
from fxpasses.ops.nests import leaves, map_leaves
from fxpasses.runtime.arena import Life, Packing, pack
from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.references import shares_storage
from fxpasses.runtime.tensors import conform, view_of

# Where each of a plan's buffers is: in a tensor, so many bytes after its address.
Memory = dict[int, tuple[Tensor, int]]

INT32_LIMIT = (1 << 31) - (1 << 20)  # less room for the lanes past the end of the last block
# A small buffer is not reused for this many steps, since reuse would order branches that could run side by side.
_SMALL_BYTES, _REUSE_DELAY = 1 << 20, 16


class SizedLaunch:
    def __init__(self, step: KernelLaunch, symbols: Symbols) -> None:
        self.step = step
        self.programs: int = value_at(step.programs, symbols)
        self.wide = any(abs(value_at(bound, symbols)) >= INT32_LIMIT for bound in step.reach)
        self.pointers = [(i, arg) for i, arg in enumerate(step.args) if isinstance(arg, Address)]
        kinds = (float if kind == "fp64" else int for kind in step.source.signature)
        self.numbers = [
            0 if isinstance(arg, Address) else kind(value_at(arg, symbols))
            for arg, kind in zip(step.args, kinds, strict=True)
        ]

    def task(self, kernels: KernelCache, memory: Memory, overlaps: bool, loose: Set[int] = frozenset()) -> KernelTask:
        """`loose` buffers may later move to any address, so the kernel must not count on their alignment."""
        arguments, misaligned = self.numbers.copy(), []
        for i, pointer in self.pointers:
            root, start = memory[pointer.buffer]
            arguments[i] = root.data_ptr() + start + pointer.offset
            if arguments[i] % 16 or pointer.buffer in loose:
                misaligned.append(i)
        function = kernels.get(self.step.source, Variant(frozenset(misaligned), self.wide))
        return KernelTask(function, self.programs, arguments, overlaps and self.step.waits)


def kernels_of(plans: Iterable[LaunchPlan]) -> list[tuple[Source, Variant]]:
    """Those that the traced sizes need."""
    launches = (SizedLaunch(step, plan.traced) for plan in plans for step in plan.launches)
    return [(launch.step.source, Variant(wide=launch.wide)) for launch in launches]


class SizedCall:
    def __init__(
        self, step: LibraryCall, symbols: Symbols, kernels: KernelCache, users: Mapping[int, list[int]]
    ) -> None:
        self.step, self.symbols, self.device = step, symbols, kernels.device
        op = resolve(step.op)
        self.function = kernels.backend.adapt(op) or unwrapped(op)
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


class SizedPlan:
    def __init__(self, plan: LaunchPlan, symbols: Symbols, kernels: KernelCache) -> None:
        self.plan, self.symbols, self.kernels = plan, symbols, kernels
        self.allocate = allocator(kernels.device)
        self.steps: list[SizedLaunch | SizedCall] = [
            SizedLaunch(step, symbols)
            if isinstance(step, KernelLaunch)
            else SizedCall(step, symbols, kernels, plan.users)
            for step in plan.steps
        ]
        self.born: list[list[tuple[int, SizedLayout]]] = [[] for _ in self.steps]
        self.dead: list[list[int]] = [[] for _ in self.steps]
        for buffer, users in plan.users.items():
            spec = plan.buffers[buffer]
            if spec.role == "scratch":
                self.born[users[0]].append((buffer, spec.layout.at(symbols)))
            if spec.role == "scratch" or (spec.role == "result" and len(users) > 1):
                self.dead[users[-1]].append(buffer)

    def nbytes(self, buffer: int) -> int:
        return value_at(self.plan.buffers[buffer].nbytes, self.symbols)

    def run(self, memory: Memory, invoke: Callable[[SizedCall, Any], list[Tensor]] | None = None) -> None:
        """Runs it with no graph, on scratch memory from torch's allocator."""
        kernels = self.kernels
        # A kernel that loads the plan's inputs before the one ahead of it ends may overlap only with one of ours.
        stream, follows_kernel = kernels.backend.stream(kernels.device), False
        for step, born, dead in zip(self.steps, self.born, self.dead, strict=True):
            for buffer, layout in born:
                memory[buffer] = self.allocate(layout.sizes, layout.strides, layout.dtype), 0
            if isinstance(step, SizedCall):
                step.keep(invoke(step, step.arguments(memory)) if invoke else step(*step.arguments(memory)), memory)
                follows_kernel = False
            elif step.programs:
                kernels.backend.launch(step.task(kernels, memory, follows_kernel or not step.step.loads_early), stream)
                follows_kernel = True
            for buffer in dead:
                del memory[buffer]

    def _packed(self, role: str, delay: int) -> Packing:
        users = self.plan.users
        sizes = {buffer: self.nbytes(buffer) for buffer in users if self.plan.buffers[buffer].role == role}
        return pack(Life(b, n, users[b][0], users[b][-1] + delay * (n <= _SMALL_BYTES)) for b, n in sizes.items())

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
        users, waits = self.plan.users, [set(step.after) for step in self.plan.steps]
        for earlier, later in self.scratch.heirs:
            for user in users[later]:
                waits[user].update(users[earlier])
        # Library calls share workspaces and take over each other's freed results, so they run in order.
        pending: set[int] = set()
        for i, step in enumerate(self.steps):
            if isinstance(step, SizedCall):
                waits[i] |= pending
                pending = {i}
            pending.update(
                user for buffer in self.dead[i] if self.plan.buffers[buffer].role == "result" for user in users[buffer]
            )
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
