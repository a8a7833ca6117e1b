"""Naming the ops to cut."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from fxpasses.errors import OpNameError
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.ops.names import op_name
from fxpasses.partition import Rule, apply_partition_pass
from tests.partition.ops import (
    assert_same_behaviour,
    compiled_graph,
    cuts,
    decorated,
    kinds,
    ops_of,
    part,
    pattern,
    trace,
)

BOTH, DEFAULT, V2 = {part.baz.default, part.baz.v2}, {part.baz.default}, {part.baz.v2}


def sandwich(x):
    return part.baz(x + 1) + 1


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("part::baz", BOTH),
        ("part.baz", BOTH),
        ("torch.ops.part.baz", BOTH),
        ("  part::baz\n", BOTH),
        (part.baz, BOTH),
        ("part::baz.default", DEFAULT),
        (part.baz.default, DEFAULT),
        ("part::baz.v2", V2),
        ("part::baz.v2.v2", V2),
        ("torch.ops.part.baz.v2", V2),
        (Rule("part::baz.v2"), V2),
        (decorated, {part.decorated.default}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_spellings(spelling, expected):
    assert resolve_cuts(spelling).overloads == resolve_cuts([spelling]).overloads == expected
    assert all(map(resolve_cuts(spelling).names, expected))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("part::bazz", "Did you mean 'part::baz'"),
        ("prat::baz", "Did you mean 'part::baz'"),
        ("baz", "not an op name.*'part::baz'"),
        ("part::baz.v3", "'part::baz.v2'"),
        ("part::baz, part::pair", "one op to a string"),
        ("", "not an op name"),
        (torch.mm, "Did you mean 'aten::mm'"),
        (3, "not a registered operator"),
    ],
)
def test_bad_names_say_what_to_write(bad, message):
    with pytest.raises(OpNameError, match=message):
        resolve_cuts([bad])


def test_key_ignores_order_and_spelling_but_not_meaning():
    assert resolve_cuts(["part.baz", part.pair]).key == resolve_cuts(["part::pair", "part::baz"]).key
    assert resolve_cuts("part::baz").key != resolve_cuts("part::baz.default").key
    assert resolve_cuts(Rule("part::baz", when=lambda x: True)).key is None


def test_op_name():
    assert [op_name(op) for op in (torch.ops.aten.mm.default, part.baz)] == ["aten::mm.default", "part::baz"]


@pytest.mark.parametrize("tracer", [fx.symbolic_trace, lambda fn: trace(fn, torch.ones(2))], ids=["packet", "overload"])
@pytest.mark.parametrize(("name", "expected"), [("part::baz", "PcPcP"), ("part::baz.v2", "PcP")])
def test_an_overload_matches_only_itself(tracer, name, expected):
    def fn(x):
        return part.baz(part.baz.default(x + 1).sin(), 3.0) + 1

    assert pattern(apply_partition_pass(tracer(fn), name)) == expected


def test_unused_names_are_listed():
    split = apply_partition_pass(trace(sandwich, torch.ones(2)), ["part::baz", "part::pair", "aten::linear"])
    assert split.plan.unused == ("part::pair", "aten::linear")
    assert "aten::linear" in split.plan.notes[0]


def test_inductors_list_is_read_on_each_call():
    from torch._inductor import config

    gm = trace(sandwich, torch.ones(2))
    for names, expected in ((["part::baz"], "PcP"), ([], "P"), (["part::baz.default"], "PcP")):
        with config.patch(custom_should_partition_ops=names):
            assert pattern(apply_partition_pass(gm)) == expected
            assert pattern(apply_partition_pass(gm, [])) == "P"


@pytest.mark.parametrize("v2", [True, False])
def test_names_and_rules_see_through_functionalization(v2):
    from torch._inductor import config

    def fn(cache, x):
        part.bump(cache[0], x + 1)
        part.bump(cache, cache.sin())
        return cache.cos()

    def make_args():
        return torch.randn(2, 3), torch.randn(3)

    with config.patch(enable_auto_functionalized_v2=v2):
        gm = compiled_graph(fn, *make_args(), aot=True)
    assert pattern(apply_partition_pass(gm, "part::bump")) == "PcPcP"
    split = apply_partition_pass(gm, Rule("part::bump", when=lambda x, y: x.shape == (3,)))
    assert pattern(split) == "PcP"
    assert_same_behaviour(split, gm, make_args)


def test_names_match_inside_control_flow():
    def fn(x):
        x = torch.cond(x.sum() > 0, lambda x: part.baz(x), lambda x: x.cos(), (x,))
        return torch.while_loop(lambda x: x.sum() < 9, lambda x: (part.pair(x)[0],), (x.abs(),))[0] + 1

    gm = compiled_graph(fn, torch.ones(3), aot=True)
    split = apply_partition_pass(gm, ["part::baz", "part::pair"])
    assert kinds(split) == ["control_flow", "named"] * 2 and not split.plan.unused
    assert not split.graph.find_nodes(op="get_attr")
    assert_same_behaviour(split, gm, lambda: (torch.randn(3),))


def test_a_rule_gets_defaults_and_gives_its_reason():
    def fn(x):
        for layer in range(3):
            x = part.baz.v2(x.sin(), layer=layer)
        return x.cos()

    rule = Rule("part::baz", when=lambda x, by, layer: by == 2 and layer == 0, reason="the first layer reads a file")
    for gm in (trace(fn, torch.ones(2)), fx.symbolic_trace(fn)):
        (cut,) = cuts(apply_partition_pass(gm, rule))
        assert "part::baz.v2: the first layer reads a file" in str(cut.reasons[0])


def test_a_rule_that_needs_missing_metadata_cuts_and_says_so():
    gm, rule = fx.symbolic_trace(sandwich), Rule("part::baz", when=lambda x: x.ndim == 7)
    split = apply_partition_pass(gm, rule)
    assert pattern(split) == "PcP" and any("predicate for part::baz" in line for line in split.plan.unchecked)
    split = apply_partition_pass(gm, rule, example_inputs=(torch.ones(2),))
    assert pattern(split) == "P" and not split.plan.unchecked and not split.plan.unused


def test_a_broken_rule_is_named():
    with pytest.raises(OpNameError, match="rule for part::baz raised TypeError"):
        apply_partition_pass(trace(sandwich, torch.ones(2)), Rule("part::baz", when=lambda: True))
    with pytest.raises(OpNameError, match="must be a function"):
        Rule("part::baz", when=True)


TRACERS = {
    "symbolic_trace": lambda fn, x: fx.symbolic_trace(fn),
    "make_fx": trace,
    "dynamo": compiled_graph,
    "aot": lambda fn, x: compiled_graph(fn, x, aot=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("shape", [(1, 2, 4, 8), (4, 8)], ids=["fused", "math"])
def test_attention_is_cut_even_once_inlined(tracer, shape):
    def fn(x):
        q = x.sin()
        return F.scaled_dot_product_attention(q, q, q).cos()

    if tracer == "make_fx" and len(shape) == 2:  # it records nothing, and no fused kernel gives the call away
        with pytest.raises(OpNameError, match="the graph has aten::_safe_softmax"):
            apply_partition_pass(trace(fn, torch.ones(shape)), "aten::scaled_dot_product_attention")
        return
    split = apply_partition_pass(TRACERS[tracer](fn, torch.ones(shape)), "aten::scaled_dot_product_attention")
    assert pattern(split) == "PcP" and not split.plan.unused
    assert [len(split.plan.partitions[i].nodes) for i in (0, 2)] == [1, 1]


def test_a_predicate_on_an_inlined_op_is_refused():
    gm = compiled_graph(lambda x: F.linear(x, x), torch.ones(2, 2), aot=True)
    with pytest.raises(OpNameError, match="Write the rule for aten::"):
        apply_partition_pass(gm, Rule("aten::linear", when=lambda *args: True))


def test_a_decomposed_op_is_cut():
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.SiLU(), torch.nn.Tanh())
    split = apply_partition_pass(torch.export.export(model, (torch.ones(2),)).run_decompositions(), "aten::silu")
    assert pattern(split) == "PcP" and ops_of(split.plan.partitions[2]) == ["tanh"]


@pytest.mark.parametrize("name", ["aten::addmm", "aten::linear"])
def test_an_op_inside_a_module_is_found_with_example_inputs(name):
    gm = fx.symbolic_trace(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(2, 2), torch.nn.Tanh()))
    assert any("named ones included" in line for line in apply_partition_pass(gm, name).plan.unchecked)
    assert pattern(apply_partition_pass(gm, name, example_inputs=(torch.ones(3, 2),))) == "PcP"
