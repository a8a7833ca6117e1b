"""Where a launch plan's scratch lies, and the order that this puts its steps in.

A *host* is a buffer from outside that the plan may fill while it is vacant: an output before its first write, or a
saved activation after its last read. What no host has room for is packed into one block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from functools import cached_property

from fxpasses.executable.plans import LaunchPlan, LibraryCall
from fxpasses.runtime.arena import Life, pack

# A small buffer is not reused for this many steps, since reuse would order branches that could run side by side.
# Nor is it put in a host, or over another buffer.
SMALL_BYTES, _REUSE_DELAY = 1 << 20, 16
# A graph with branches can take over 20 us longer to launch. So it is made one chain, unless more than a few of its
# steps, and more than one in so many, could run beside the rest.
_FEW_STEPS, _STEPS_A_BRANCH = 2, 32


class ScratchMap:
    def __init__(self, plan: LaunchPlan, nbytes: Callable[[int], int], hosts: Set[int] = frozenset()) -> None:
        self.plan = plan
        self.lodgers: dict[int, tuple[int, int]] = {}  # each one's host, and its offset there
        self.heirs: list[tuple[int, int]] = []  # (earlier, later) wherever one buffer takes over memory from another
        # Buffers that kernels write over one another have one life, under the first one's name.
        self.chains = {buffer: [buffer] for buffer in plan.users if plan.buffers[buffer].role == "scratch"}
        over_hosts = self._join_chains(nbytes, hosts)
        lives = {
            head: Life(head, nbytes(head), plan.users[head][0], plan.users[chain[-1]][-1])
            for head, chain in self.chains.items()
        }
        large = {head: life for head, life in lives.items() if life.nbytes > SMALL_BYTES}
        # Those that write over a host can lie nowhere else. The others go first to the largest, so that few are used.
        own = {host: large.pop(head) for host, head in over_hosts.items()}
        for host in sorted(hosts, key=lambda host: (-nbytes(host), host)):
            if large or host in own:
                self._lodge(host, nbytes(host), large, own.get(host))
        rest = (life for head, life in lives.items() if head not in self.lodgers)
        block = pack(replace(it, last=it.last + _REUSE_DELAY * (it.nbytes <= SMALL_BYTES)) for it in rest)
        self.nbytes = block.nbytes
        self.offsets = {buffer: offset for head, offset in block.offsets.items() for buffer in self.chains[head]}
        self.heirs += [(self.chains[earlier][-1], later) for earlier, later in block.heirs]

    def _join_chains(self, nbytes: Callable[[int], int], hosts: Set[int]) -> dict[int, int]:
        """Returns, for each host that a kernel writes over, the chain that begins there."""
        heads, over_hosts = {buffer: buffer for buffer in self.chains}, {}
        taken, placed = set[int](), set[int]()
        for earlier, later in self._overwrites(hosts):
            is_ours = earlier in heads or earlier in hosts
            if (
                is_ours
                and earlier not in taken
                and later not in placed
                and SMALL_BYTES < nbytes(later) <= nbytes(earlier)
            ):
                taken.add(earlier)
                placed.add(later)
                self.heirs.append((earlier, later))
                if earlier in hosts:
                    over_hosts[earlier] = later
                else:
                    heads[later] = heads[earlier]
                    self.chains[heads[later]] += self.chains.pop(later)
        return over_hosts

    def _overwrites(self, hosts: Set[int]) -> Iterator[tuple[int, int]]:
        plan = self.plan
        for i, step in enumerate(plan.steps):
            pairs = () if isinstance(step, LibraryCall) else step.overwrites
            for earlier, later in sorted(pairs, key=lambda pair: pair[0] not in hosts):
                is_done = plan.users[earlier][-1] == i and plan.buffers[earlier].role != "output"
                if is_done and plan.users[later][0] == i and plan.buffers[later].role == "scratch":
                    yield earlier, later

    def _lodge(self, host: int, room: int, homeless: dict[int, Life], first: Life | None) -> None:
        users, is_output = self.plan.users[host], self.plan.buffers[host].role == "output"
        fitting = [it for it in homeless.values() if (it.last < users[0] if is_output else it.first > users[-1])]
        packing = pack([*filter(None, [first]), *fitting], room)
        for head, offset in packing.offsets.items():
            homeless.pop(head, None)
            self.lodgers.update(dict.fromkeys(self.chains[head], (host, offset)))
            self.heirs.append((self.chains[head][-1], host) if is_output else (host, head))
        self.heirs += [(self.chains[earlier][-1], later) for earlier, later in packing.heirs]

    @cached_property
    def hosts(self) -> frozenset[int]:
        """Those that are used."""
        return frozenset(host for host, _ in self.lodgers.values())

    @cached_property
    def after(self) -> list[list[int]]:
        """For each step of a graph, the fewest earlier steps that it must wait for."""
        plan, users = self.plan, self.plan.users
        waits = [set(step.after) for step in plan.steps]
        for earlier, later in self.heirs:
            for user in users[later]:
                waits[user].update(step for step in users[earlier] if step != user)
        # Library calls share workspaces and take over each other's freed results, so they run in order.
        pending: set[int] = set()
        for i, step in enumerate(plan.steps):
            if isinstance(step, LibraryCall):
                waits[i] |= pending
                pending = {i}
            for buffer in step.buffers:
                if plan.buffers[buffer].role == "result" and users[buffer][-1] == i:
                    pending.update(users[buffer])
        return _fewest(waits)


def _fewest(waits: list[set[int]]) -> list[list[int]]:
    ancestors: list[int] = []  # as bit sets
    result: list[list[int]] = []
    depths: list[int] = []
    for earlier in waits:
        reached = 0
        result.append([])
        for j in sorted(earlier, reverse=True):
            if not reached >> j & 1:
                result[-1].append(j)
                reached |= ancestors[j] | 1 << j
        ancestors.append(reached)
        depths.append(1 + max((depths[j] for j in result[-1]), default=0))
    if len(result) - max(depths, default=0) <= max(_FEW_STEPS, len(result) // _STEPS_A_BRANCH):
        return [[i - 1] if i else [] for i in range(len(result))]
    return result
