"""The plan as data, its fingerprints and its verifier."""

import dataclasses
import json
import pickle
import random
import re

import pytest
import torch

from fxpasses.errors import VerificationError
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.partition import Plan, ValueInfo, apply_partition_pass
from fxpasses.partition.dataflow import Dataflow
from fxpasses.partition.facts import Facts
from fxpasses.partition.verify import verify
from tests.partition.ops import compiled_graph, part, trace
from tests.viz.samples import decoder, hostile, towers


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


def test_unusual_plans_open_whole():
    broadcast = Plan((), inputs=(ValueInfo("x", "float64", (2**62,), 2**65),))
    unchecked = apply_partition_pass(torch.fx.symbolic_trace(program), []).plan
    for plan in (broadcast, unchecked, Plan(()), decoder(2), towers(2), hostile("\x1b\ud800é").plan):
        assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_opens_as_editors_save_it(encoding):
    plan = hostile().plan
    text = json.dumps(plan.to_dict(), indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert Plan.from_json(text.encode(encoding)) == plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ('{"version": 1, "partitions": [', "not JSON.*line 1 column 31"),
        (b"\x80", "not JSON"),
        pytest.param("[" * 200_000, "not JSON", id="deep"),
        ("[]", "top level must be an object, but is a list"),
        ("null", "top level must be an object, but is null"),
        ("{}", "found version None"),
        ('{"version": true}', "found version True"),
        ('{"version": 1}', "partitions is missing"),
    ],
)
def test_what_is_no_plan_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(text)


def places(holder, path=""):
    """Every value at any depth, as its path, the list or dict that holds it, and its key there."""
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        inner = f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}".lstrip(".")
        yield inner, holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key], inner)


def damage_at_random(data, rng):
    """Makes one change that no plan can hold, and returns the path of the field."""
    path, holder, key = rng.choice([place for place in places(data) if place[0] != "version"])
    value, kind = holder[key], rng.choice(["missing", "extra", "wrong", "wrong"])
    if kind == "missing" and isinstance(holder, dict):
        del holder[key]
    elif kind == "extra" and isinstance(value, dict):
        value["extra"] = 0
        return f"{path}.extra"
    else:
        wrong = [1.5, float("nan"), -1, 10**400]
        wrong += [other for other in (True, {}, []) if type(other) is not type(value) and key != "shape"]
        if "shape" not in path:
            wrong += [0] if type(value) is not int else []
            wrong += ["absent"] if key == "producer" or not isinstance(value, str | None) else []
        if key not in ("source", "module", "hint", "dtype", "shape", "producer"):
            wrong.append(None)
        holder[key] = rng.choice(wrong)
    return path


def test_any_damage_is_refused_by_the_name_of_its_field():
    rng = random.Random(0)
    for plan in (plan_of(program, torch.ones(3, 1), tracing_mode="symbolic"), decoder(1), hostile().plan):
        text = plan.to_json()
        for _ in range(500):
            data = json.loads(text)
            path = damage_at_random(data, rng)
            with pytest.raises(ValueError, match=rf"damaged: {re.escape(path)}[ .].*Write it again"):
                Plan.from_json(json.dumps(data))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("partitions[1].name", "partition_0"),
        ("partitions[0].capturable", False),
        ("partitions[1].capturable", True),
        ("partitions[1].inputs[0].producer", "partition_1"),
        ("partitions[2].outputs[0].producer", "partition_0"),
        ("outputs[0].producer", "partition_9"),
    ],
)
def test_partitions_must_agree_with_each_other(path, value):
    data = decoder(1).to_dict()
    (holder, key), *_ = [place for found, *place in places(data) if found == path]
    holder[key] = value
    with pytest.raises(ValueError, match=re.escape(f"damaged: {path} ")):
        Plan.from_json(json.dumps(data))


def test_users_text_stays_text_when_printed():
    text = "é\x1b[2J\x9b\r\n\u202e\ud800"
    plan = dataclasses.replace(hostile(text).plan, device=text)
    first, cut = plan.partitions
    plan = dataclasses.replace(plan, partitions=(dataclasses.replace(first, fingerprint=text), cut))
    with pytest.raises(ValueError) as refusal:
        Plan.from_json(json.dumps(plan.to_dict() | {text: 0}))
    lines = str(plan).split("\n")
    assert len(lines) == 7 and lines[2].index("0 B") == lines[3].index("0 B")
    for line in [*lines, *map(str, (cut, *cut.nodes, *cut.reasons, *cut.inputs, refusal.value))]:
        assert line.isprintable()
    assert str(cut.nodes[0]) == r"é\x1b[2J\x9b\r\n\u202e\ud800"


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
