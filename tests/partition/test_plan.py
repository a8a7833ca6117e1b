"""The plan as data, its fingerprints and its verifier."""

import dataclasses
import pickle

import pytest
import torch

from fxpasses.errors import VerificationError
from fxpasses.partition import Plan, apply_partition_pass, resolve_cuts
from fxpasses.partition.dataflow import Dataflow
from fxpasses.partition.facts import Facts
from fxpasses.partition.verify import verify
from tests.partition.ops import compiled_graph, part, trace


def program(x):
    y = x.sin()
    part.bump(y, x)
    return part.baz(y.cos())


def plan_of(fn, *args, **kwargs):
    return apply_partition_pass(trace(fn, *args, **kwargs), ["part::bump", "part::baz"]).plan


def fingerprint(fn, *args):
    return plan_of(fn, *args).partitions[0].fingerprint


def test_a_plan_is_plain_data():
    plan = plan_of(program, torch.ones(3, 1), tracing_mode="symbolic")
    assert Plan.from_json(plan.to_json()) == pickle.loads(pickle.dumps(plan)) == plan
    assert plan.to_json() == plan_of(program, torch.ones(3, 1), tracing_mode="symbolic").to_json()
    (given,) = plan.to_dict()["inputs"]
    assert (
        given["shape"][0].startswith("s") and given["shape"][1] == 1 and given["nbytes"] == 12 and not given["mutated"]
    )
    with pytest.raises(ValueError, match="version 99"):
        Plan.from_json('{"version": 99}')


def test_the_table_has_a_row_for_each_partition():
    lines = str(plan_of(program, torch.ones(512))).splitlines()
    assert lines[0] == "2 capturable partitions (2 distinct) and 2 cuts on cpu"
    assert lines[3].split()[:7] == ["cut_0", "1", "4.0", "KiB", "0", "B", "part::bump.default"]


def test_nodes_know_their_module():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Tanh()))
    graphs = (torch.export.export(model, (torch.ones(2),)), torch.fx.symbolic_trace(model))
    assert {apply_partition_pass(gm, []).plan.partitions[0].nodes[0].module for gm in graphs} == {"0.0"}
    gm = compiled_graph(lambda x: model(x), torch.ones(2), aot=True)
    assert apply_partition_pass(gm, []).plan.partitions[0].nodes[0].module == "model.0.0"


def test_fingerprints_tell_apart_what_is_not_interchangeable():
    def times(constant):
        return lambda a, b: (a - b) * constant

    x, y = torch.ones(4, 4), torch.ones(4, 4)
    variants = [
        *((times(c), x, y) for c in (1, 1.0, True, 0.0, -0.0)),
        (lambda a, b: (a - b) * a, x, y),
        (lambda a, b: (a - b) * b, x, y),
        (lambda a, b: (a - b) * b, x, y.t()),
        (lambda a, b: (a - b) * b, x, y.double()),
        (lambda a, b: (a - b) * b, x, y[:1]),
        (lambda a, b: (a - b) * b, x, x.view(4, 4)),
        (lambda a, b: ((c := a - b) * b, c), x, y),
    ]
    assert len({fingerprint(*variant) for variant in variants}) == len(variants)


def test_offsets_count_only_where_an_op_depends_on_them():
    cache = torch.ones(3, 4)
    assert fingerprint(lambda x: x.sin(), cache[1]) == fingerprint(lambda y: y.sin(), cache[2])
    absolute = [fingerprint(lambda x: x.as_strided((2,), (1,), 8).sin(), row) for row in (cache[1], cache[2])]
    assert absolute[0] != absolute[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: (p[0], p[2], p[1], p[3]), "cos runs before bump"),
        (lambda p: (p[1], p[0], p[2], p[3]), "nothing before it provides"),
        (lambda p: (p[0], p[2], p[3]), "bump never runs"),
        (lambda p: (*p, p[3]), "baz runs twice"),
        (lambda p: (*p[:3], dataclasses.replace(p[3], capturable=True, reasons=())), "baz is captured"),
        (lambda p: (*p[:3], dataclasses.replace(p[3], inputs=())), "baz reads cos"),
        (lambda p: (*p[:3], dataclasses.replace(p[3], outputs=())), "the graph returns baz"),
    ],
)
def test_the_verifier_refuses_a_damaged_plan(damage, message):
    gm, cuts = trace(program, torch.ones(2)), resolve_cuts(["part::bump", "part::baz"])
    plan = apply_partition_pass(gm, cuts).plan
    flow = Dataflow(gm.graph, cuts, torch.device("cpu"), Facts())
    with pytest.raises(VerificationError, match=message):
        verify(dataclasses.replace(plan, partitions=damage(plan.partitions)), flow)
