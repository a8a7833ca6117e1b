"""The replaying routine with its globals, for one range of sizes and one set of weights' addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.compat.address_guard import address_test
from fxpasses.runtime.buffers import BufferPool, PoolClaim
from fxpasses.runtime.memory import StreamMemory
from fxpasses.runtime.ranges import Fit
from fxpasses.runtime.replay import StageReplayer, Surroundings, UncapturedStage, pooled_roots
from fxpasses.runtime.sizing import SizedExecutable
from fxpasses.runtime.slow_paths import SlowPathMonitor
from fxpasses.runtime.table import SizeTable
from fxpasses.runtime.tensors import window


@dataclass(eq=False)
class ExactStages:
    """The stages that cannot serve a range, by their names in the routine, for one value of each of their symbols."""

    stages: Mapping[str, UncapturedStage]
    uses: int = 0
    moves: int = 0  # how often a pool had given out another buffer when they were last in use


class KeyedWeights(NamedTuple):
    inputs: tuple[int, ...]
    marks: tuple[int, ...]  # their addresses or, if there are none, what else tells this instance from others
    storages: Sequence[StorageWeakRef]


class Binding:
    """Between calls of different sizes only the table and the tensors' shapes change. No address does."""

    def __init__(
        self,
        fit: Fit,
        sizing: SizedExecutable,
        weights: KeyedWeights,
        stream: Any,
        monitor: SlowPathMonitor,
        at_true_sizes: Callable[[Fit], SizedExecutable],
    ) -> None:
        self.sizing, self.uses = sizing, 0
        self.has_memory = False
        self.weights, self.key = weights.storages, (fit.range, weights.marks)
        self.has_its_weights = address_test(weights.inputs, weights.marks if weights.inputs else ())
        self.at_true_sizes = at_true_sizes
        self.fit: Fit | None = None  # the sizes that the table and the globals hold
        self.shapes: dict[str, Any] | None = None
        table, start = SizeTable(fit.tuned.cells, sizing.kernels, stream), sizing.crossing.nbytes
        self.around = Surroundings(frozenset(weights.inputs), table, start, monitor, partial(at_true_sizes, fit))
        self.names: dict[str, Any] = {**fit.tuned.names.fixed, "moves": 0}
        self.run = fit.tuned.routine(self.around.weights, False).function(self.names)
        self.ranged = self._replayers({i: run for i, run in sizing.runs.items() if not run.step.exact})
        self.exact: dict[tuple[int, ...], ExactStages] = {}
        self.exact_positions = [i for i, step in sizing.steps.items() if step.exact]
        self.unrecorded = ExactStages({f"stage{i}": UncapturedStage(i, self.around) for i in self.exact_positions})
        self.chosen: ExactStages | None = None
        self.names.update({**self.ranged, **self.unrecorded.stages})

    def _replayers(self, runs: Mapping[int, Any]) -> dict[str, StageReplayer]:
        return {f"stage{i}": StageReplayer(i, self.around, run) for i, run in runs.items()}

    @property
    def is_dead(self) -> bool:
        """Whether its weights are gone. A module's go together, so one stands for all."""
        return bool(self.weights) and self.weights[-1].expired()

    def leave_memory(self) -> None:
        self.has_memory, self.around.memory = False, None
        for root in self.sizing.crossing.offsets:
            self.names[f"x{root}"] = None
        for number in self.sizing.executable.pool_layouts:
            self.names.update(dict.fromkeys([f"claim{number}", f"buffer{number}", f"views{number}"]))
        for stage in self._stages():
            stage.leave_memory()

    def _stages(self) -> list[UncapturedStage]:
        return [*self.ranged.values(), *(stage for each in self.exact.values() for stage in each.stages.values())]

    def enter_memory(self, memory: StreamMemory, pools: Mapping[int, BufferPool]) -> None:
        executable, sizing = self.sizing.executable, self.sizing
        self.around.memory = memory
        for stage in self._stages():  # an interrupt may have kept them from hearing that they left the last
            stage.leave_memory()
        for root, offset in sizing.crossing.offsets.items():
            self.names[f"x{root}"] = window(memory.arena, offset, sizing.nbytes(root))
        claims = {number: PoolClaim(number, pools[number]) for number in executable.pool_layouts}
        for i, step in sizing.steps.items():
            for root in pooled_roots(executable, step):
                claims[executable.pooled[root][0]].stages.append(f"stage{i}")
        for claim in claims.values():
            self.names.update(claim.names())
        self.has_memory = True

    def resize(self, fit: Fit) -> None:
        self.fit = None  # until all is done, in case of an interrupt
        if fit.names is not self.shapes:
            self.shapes = None
            self.names.update(fit.names)
            self.shapes = fit.names
        self.around.table.fill(fit.table)
        self.around.at_true_sizes = partial(self.at_true_sizes, fit)
        self.fit = fit

    def add_exact(self, fit: Fit, uses: int) -> ExactStages:
        runs = self.sizing.runs_at(fit.symbols, self.exact_positions)
        self.exact[fit.exact] = ExactStages(self._replayers(runs), uses)
        return self.exact[fit.exact]

    def choose(self, exact: ExactStages) -> None:
        """Puts these stages into the routine. They have not heard of buffers that moved while others were in it."""
        if self.chosen is not None:
            self.chosen.moves = self.names["moves"]
        self.chosen = None
        if exact.moves != self.names["moves"]:
            for stage in exact.stages.values():
                stage.forget_addresses()
        self.names.update(exact.stages)
        self.chosen = exact

    def record_ahead(self, weights: Sequence[Any]) -> None:
        """Records the stages that serve the whole range. `weights` holds a call's weights, by position."""
        executable, names = self.sizing.executable, self.names
        for number in executable.pool_layouts:
            names[f"claim{number}"].renew(names)
        stand_in = self.around.table.memory.new_empty(1)
        roots = {i: weights[i] for i in self.around.weights}
        roots |= {root: names[f"x{root}"] for root in (*executable.constants, *self.sizing.crossing.offsets)}
        for root in executable.pooled.keys() & executable.buffers.keys():
            roots[root] = names[f"buffer{executable.pooled[root][0]}"].base
        for stage in self.ranged.values():
            stage.record_ahead([roots.get(root, stand_in) for root in stage.run.step.values], stand_in)
