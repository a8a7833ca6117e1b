"""Random programs, checked against running them and against brute force that shares no code with the partitioner."""

import itertools
import operator
import random
from dataclasses import dataclass

import pytest
import torch
from torch import fx

from fxpasses.partition import apply_partition_pass
from fxpasses.partition.mincut import EARLY, FORBIDDEN, LATE, Cutter
from tests.partition.ops import assert_same_behaviour, capturable, part, trace

aten = torch.ops.aten
CUTS = ["part::baz", "part::pair", "part::bump", "part::peek"]


@dataclass
class Op:
    """What the generator knows about an op that it wrote."""

    kind: str  # "cut", "kernel" or "view"
    needs: set  # the ops whose results it takes
    reads: set  # storages
    writes: set
    random: bool = False


def random_program(seed, length):
    """A graph over 4x4 tensors with two inputs, and its ops."""
    rng, graph, ops = random.Random(seed), fx.Graph(), []
    values = [graph.placeholder("x"), graph.placeholder("y")]
    storage, maker = {value: value for value in values}, {}

    def emit(kind, target, *args, writes=None, base=None, results=1, is_random=False):
        inputs = [arg for arg in args if isinstance(arg, fx.Node)]
        node = graph.call_function(target, args)
        made = [node] if results == 1 else [graph.call_function(operator.getitem, (node, i)) for i in range(results)]
        for value in made:
            storage[value], maker[value] = storage[base] if base else value, len(ops)
        reads = set() if kind == "view" else {storage[value] for value in inputs}
        needs = {maker[value] for value in inputs if value in maker}
        ops.append(Op(kind, needs, reads, {storage[writes]} if writes else set(), is_random))
        values.extend(made)

    for _ in range(length):
        a, b = rng.choice(values), rng.choice(values)
        match rng.choice("sin sin add add t slice mul_ add_ rand baz baz pair bump peek".split()):
            case "sin":
                emit("kernel", aten.sin.default, a)
            case "add":
                emit("kernel", aten.add.Tensor, a, b)
            case "t":
                emit("view", aten.t.default, a, base=a)
            case "slice":
                emit("view", aten.slice.Tensor, a, 0, 0, 4, base=a)
            case "mul_":
                emit("kernel", aten.mul_.Scalar, a, 1.5, writes=a, base=a)
            case "add_" if storage[a] is not storage[b]:
                emit("kernel", aten.add_.Tensor, a, b, writes=a, base=a)
            case "rand":
                emit("kernel", aten.bernoulli.p, a, 0.5, is_random=True)
            case "baz":
                emit("cut", part.baz.default, a)
            case "pair":
                emit("cut", part.pair.default, a, results=2)
            case "bump":
                emit("cut", part.bump.default, a, b, writes=a, results=0)
            case "peek":
                emit("cut", part.peek.default, a, results=0)
    graph.output(tuple(rng.sample(values, min(4, len(values)))))
    return fx.GraphModule(torch.nn.Module(), graph), ops


def fewest_partitions(ops):
    """Search every legal order, remembering only which ops have run and whether a partition is open."""

    def must_follow(i, j):
        a, b = ops[i], ops[j]
        both_ordered = (a.kind == "cut" or a.random) and (b.kind == "cut" or b.random)
        return i in b.needs or both_ordered or a.writes & (b.reads | b.writes) or b.writes & a.reads

    before = [{i for i in range(j) if must_follow(i, j)} for j in range(len(ops))]
    best = {(frozenset(), False): 0}
    for _ in ops:
        reached = {}
        for (done, is_open), count in best.items():
            for j, op in enumerate(ops):
                if j not in done and before[j] <= done:
                    state = (done | {j}, op.kind == "kernel" or (is_open and op.kind == "view"))
                    cost = count + (op.kind == "kernel" and not is_open)
                    reached[state] = min(cost, reached.get(state, cost))
        best = reached
    return min(best.values())


def two_tensors():
    return torch.randn(4, 4), torch.randn(4, 4)


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 120, 40)], ids=str)
def test_split_equals_the_original_with_the_fewest_partitions(seeds):
    for seed in seeds:
        gm, ops = random_program(seed, length=14)
        split = apply_partition_pass(gm, CUTS, example_inputs=two_tensors())
        assert_same_behaviour(split, gm, two_tensors)
        assert len(capturable(split)) == fewest_partitions(ops), f"seed {seed}\n{gm.code}\n{split.plan}"


@pytest.mark.parametrize("seed", range(5))
def test_longer_programs_with_any_kind_of_metadata(seed):
    def overlapping():
        x = torch.randn(4, 4)
        return x, x.t()

    gm, _ = random_program(seed, length=40)
    for traced in (gm, trace(gm, *two_tensors()), trace(gm, *two_tensors(), tracing_mode="real")):
        assert_same_behaviour(apply_partition_pass(traced, CUTS), gm, two_tensors)
    gm.graph.eliminate_dead_code(lambda node: node.target is not aten.add_.Tensor or bool(node.users))
    for node in gm.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        node.target = aten.add.Tensor  # in place, it would refuse operands that overlap
    gm.recompile()
    assert_same_behaviour(apply_partition_pass(gm, CUTS), gm, overlapping)
    assert_same_behaviour(apply_partition_pass(gm, CUTS, example_inputs=overlapping()), gm, overlapping)


def side_work(seed):
    """A spine of three partitions, and six ops of different sizes that hang off it."""
    rng, graph = random.Random(seed), fx.Graph()
    spine = graph.placeholder("x")
    values, movable = [spine], []
    for _ in range(3):
        values.append(spine := graph.call_function(aten.sin.default, (spine,)))
        for _ in range(2):
            movable.append(graph.call_function(aten.new_ones.default, (rng.choice(values), [rng.randint(1, 30)])))
            values.append(movable[-1])
        spine = graph.call_function(aten.cat.default, ([spine, *rng.sample(movable, rng.randint(0, 2))],))
        values.append(spine := graph.call_function(part.baz.default, (spine,)))
    graph.output((spine, *movable))
    return trace(fx.GraphModule(torch.nn.Module(), graph), torch.randn(8))


def bytes_crossing(stage):
    """Over both boundaries, the tensors made before one and used after it."""
    last_use = {node: max((stage[user] for user in node.users if user in stage), default=0) for node in stage}
    return sum(node.meta["val"].numel() * 4 * max(0, last_use[node] - stage[node]) for node in stage)


@pytest.mark.parametrize("seed", range(15))
def test_bytes_crossing_are_the_fewest(seed):
    gm = side_work(seed)
    split = apply_partition_pass(gm, "part::baz")
    nodes = {node.name: node for node in gm.graph.nodes}
    chosen, stage = {next(iter(gm.graph.nodes)): 0}, -1
    for partition in split.plan.partitions:
        stage += partition.capturable
        chosen.update({nodes[node.name]: stage for node in partition.nodes})
    assert stage == 2

    def legal(stages):
        return all(stages[a] + (a.target is part.baz.default) <= stages[n] for n in stages for a in n.all_input_nodes)

    movable = gm.graph.find_nodes(op="call_function", target=aten.new_ones.default)
    choices = ({**chosen, **dict(zip(movable, stages))} for stages in itertools.product(range(3), repeat=len(movable)))
    assert bytes_crossing(chosen) == min(bytes_crossing(stages) for stages in choices if legal(stages))


@pytest.mark.parametrize("seed", range(10))
def test_a_network_with_a_hub_is_cut_as_networkx_cuts_it_whole(seed):
    rng = random.Random(seed)
    edges = [(EARLY, 0, rng.randint(1, 200))]
    for vertex in range(1, 80, 2):
        edges += [(0, vertex, FORBIDDEN), (vertex, vertex + 1, rng.randint(1, 9)), (EARLY, vertex, rng.randint(1, 5))]
        edges.append((vertex + 1, LATE, rng.randint(1, 9)))
    cost, early = Cutter().cut(edges)
    assert cost == Cutter().cut(edges, hubs=0)[0]
    assert cost == sum(c for a, b, c in edges if a in early | {EARLY} and b not in early | {EARLY})
