"""Place the steps that could run in several partitions so that the fewest bytes cross.

The cost is the sum, over the boundaries between stages, of the storages made before a boundary and used after it.
One boundary is a minimum cut. The best cuts of different boundaries nest, so solving the middle one splits the steps
into two halves that are solved on their own, and each step takes part in only logarithmically many cuts.
"""

from __future__ import annotations

from fxpasses.partition.dataflow import GRAPH_INPUT, Dataflow, FlowStep, Storage
from fxpasses.partition.mincut import EARLY, FORBIDDEN, LATE, Cutter, Edge

# Three ranks of cost, each out of reach of any sum of the next: bytes, moving a kernel, moving a view.
_PER_BYTE, _PER_KERNEL, _PER_VIEW = 2**64, 2**32, 1


def place(flow: Dataflow, low: list[int], high: list[int], preferred: list[int]) -> list[int]:
    """A stage for each step, between its `low` and its `high`. Ties go to its `preferred` stage."""
    movable = [step for step in flow.steps if low[step.index] < high[step.index]]
    if not movable:
        return low
    placer = _Placer(flow, movable, list(low), list(high), list(preferred))
    placer.solve(movable, 0, max(high))
    return placer.low


class _Placer:
    def __init__(self, flow: Dataflow, movable: list[FlowStep], low: list[int], high: list[int], preferred: list[int]):
        self.low, self.high, self.preferred = low, high, preferred
        self.cutter = Cutter()
        self.touched: dict[int, list[Storage]] = {}
        self.needed_until: dict[Storage, int] = {}  # the stage that a storage must reach, wherever the rest goes
        for step in movable:
            storages = dict.fromkeys(flow.storage_of[node] for node in (*step.inputs, *step.nodes))
            self.touched[step.index] = [storage for storage in storages if storage.nbytes and not storage.is_weight]
            for storage in self.touched[step.index]:
                if storage not in self.needed_until:
                    self.needed_until[storage] = max((low[user] for user in storage.users), default=-1)
            if _belongs_with_consumer(step, flow):
                preferred[step.index] = high[step.index]

    def solve(self, steps: list[FlowStep], first: int, last: int) -> None:
        """Narrow the steps' ranges, which lie within `first` to `last`, to one stage each."""
        low, high = self.low, self.high
        steps = [step for step in steps if low[step.index] < high[step.index]]
        if not steps:
            return
        boundary = (first + last) // 2
        open_steps = [step for step in steps if low[step.index] <= boundary < high[step.index]]
        _, early = self.cutter.cut(self.network(open_steps, boundary))
        for step in open_steps:
            if step.index in early:
                high[step.index] = boundary
            else:
                low[step.index] = boundary + 1
                for storage in self.touched[step.index]:
                    self.needed_until[storage] = max(self.needed_until[storage], boundary + 1)
        self.solve([step for step in steps if high[step.index] <= boundary], first, boundary)
        self.solve([step for step in steps if low[step.index] > boundary], boundary + 1, last)

    def network(self, steps: list[FlowStep], boundary: int) -> list[Edge]:
        edges: list[Edge] = []
        undecided = {step.index for step in steps}
        users: dict[Storage, list[int]] = {}
        for step in steps:
            index = step.index
            tie = _PER_KERNEL if step.effects.launches else _PER_VIEW
            edges.append((EARLY, index, tie) if self.preferred[index] <= boundary else (index, LATE, tie))
            edges += [(index, earlier, FORBIDDEN) for earlier in step.after if earlier in undecided]
            for storage in self.touched[index]:
                indices = users.setdefault(storage, [])
                if storage.maker != index:
                    indices.append(index)
        for joint, (storage, indices) in enumerate(users.items(), start=len(self.low)):
            maker, cost = storage.maker if storage.maker in undecided else EARLY, storage.nbytes * _PER_BYTE
            if self.needed_until[storage] > boundary:
                if maker != EARLY:
                    edges.append((maker, LATE, cost))
            elif len(indices) == 1:
                edges.append((maker, indices[0], cost))
            elif indices:  # through a joint, so that it is paid for once however many users are late
                edges.append((maker, joint, cost))
                edges += [(joint, index, FORBIDDEN) for index in indices]
        return edges


def _belongs_with_consumer(step: FlowStep, flow: Dataflow) -> bool:
    """Views of inputs and weights, and tensors made from nothing: made late, they keep repeated layers alike."""
    if step.effects.launches:
        return (
            not step.effects.random
            and step.nodes[0].op != "call_module"
            and all(
                flow.storage_of[node].maker != GRAPH_INPUT and flow.step_of[node].effects.is_size
                for node in step.inputs
            )
        )
    return step.effects.base is None or flow.storage_of[step.nodes[0]].maker == GRAPH_INPUT
