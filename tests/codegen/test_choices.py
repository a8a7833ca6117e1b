"""Choices, heuristics and the selector, on one product and with no kernel compiled."""

import json
import math

import pytest
import torch

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import dense_strides
from fxpasses.codegen.ir.program import Program
from fxpasses.codegen.ir.steps import Product, View
from fxpasses.codegen.templates import (
    TEMPLATES,
    Choice,
    Extras,
    Heuristics,
    LookupTable,
    Problem,
    Selector,
    choices,
    generate_choices,
    heuristics,
    override_heuristic,
    register_heuristic,
)
from fxpasses.errors import TemplateError
from fxpasses.executable.target import Target

CARD = Target("cuda", "a card")


def view(name, role, *sizes):
    buffer = Buffer(name, role, torch.bfloat16, math.prod(sizes))
    return View(buffer, torch.bfloat16, sizes, dense_strides(sizes))


def addmm(m=4, n=32, k=4096, alpha=2, beta=0.5):
    a, b, bias = view("a", "input", 1, m, k), view("b", "input", 1, k, n), view("bias", "input", 1, 1, n)
    return Product("addmm", a, b, view("out", "output", 1, m, n), bias, alpha, beta, (("aten::addmm.default", 0),))


def offered(product=None, **kwargs):
    product = product or addmm()
    return generate_choices(product, Problem.of(product, ("relu",), False), CARD, **kwargs)


def decide(selector, *products):
    inputs = tuple(view for product in products for view in (product.a, product.b, product.bias))
    return selector.apply(Program(inputs, tuple(product.out for product in products), products))[1]


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(heuristics, "_REGISTERED", {})


def test_the_templates_have_stable_names():
    assert set(TEMPLATES) == {"decompose_k", "matvec", "tiled", "aten", "online_softmax", "split_keys"}


def test_a_choice_holds_the_ops_arguments_apart_from_its_parameters():
    product = addmm()
    for choice in offered(product):
        assert choice.extras == Extras(alpha=2, beta=0.5, epilogue=("relu",))
        assert (choice.inputs, choice.layout) == ((product.a, product.b, product.bias), product.out)
        assert json.loads(json.dumps(choice.parameters)) == choice.parameters
        assert choice.parameters.keys() == TEMPLATES[choice.template].defaults.keys()


def test_overrides_reach_the_templates_that_take_them():
    splits = {(choice.template, choice.parameters.get("k_split")) for choice in offered(overrides={"k_split": 5})}
    assert ("decompose_k", 5) in splits and ("aten", None) in splits
    assert all(k_split == (5 if template == "decompose_k" else None) for template, k_split in splits)


def test_a_choice_is_built_on_first_use_and_remembers_a_failure(monkeypatch):
    built, expand = [], choices.expand
    monkeypatch.setattr(choices, "expand", lambda name, *rest: built.append(name) or expand(name, *rest))
    good = list(offered(templates=["decompose_k"]))[0]
    bad = Choice("tiled", {"block_m": 3}, good.product, good.problem, CARD)
    assert not built
    assert good.outcome is good.outcome and good.outcome.annotations["choice"] is good
    assert bad.outcome is bad.outcome and isinstance(bad.outcome, TemplateError)
    assert built == ["decompose_k", "tiled"]


@pytest.mark.parametrize("m", [1, 4, 16, 64, 256, 2048])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (32, 32768), (576, 1536), (14336, 4096), (31, 10007)])
def test_the_first_default_choice_can_be_built(m, n, k):
    assert not isinstance(next(offered(addmm(m, n, k))).outcome, TemplateError)


def test_the_most_specific_heuristic_wins():
    def k_split():
        return next(offered(templates=["decompose_k"])).parameters["k_split"]

    for value, where in [(3, {}), (4, {"op": "addmm"}), (5, {"device_type": "cuda"})]:
        register_heuristic("decompose_k", **where)(lambda problem, card, value=value: [{"k_split": value}])
        assert k_split() == value
    register_heuristic("decompose_k", "cuda", "bmm")(lambda problem, card: [{"k_split": 6}])
    with pytest.raises(ZeroDivisionError), override_heuristic("decompose_k", lambda problem, card: [{"k_split": 7}]):
        assert k_split() == 7
        raise ZeroDivisionError
    assert k_split() == 5


def test_nested_overrides_unwind_in_order():
    def outer(problem, card):
        return [{"k_split": 2}]

    with override_heuristic("decompose_k", outer), override_heuristic("decompose_k", lambda *_: [{"k_split": 3}]):
        with override_heuristic("decompose_k", outer):
            assert next(offered(templates=["decompose_k"])).parameters["k_split"] == 2
        assert next(offered(templates=["decompose_k"])).parameters["k_split"] == 3


def test_only_a_device_with_a_users_heuristic_loses_its_cache_key():
    register_heuristic("tiled", "npu")(lambda problem, card: [{}])
    assert Heuristics().are_custom("npu") and not Heuristics().are_custom("cuda")


def test_a_heuristic_for_no_template_is_an_error():
    with pytest.raises(ValueError, match="no template 'split_k'.*decompose_k"):
        register_heuristic("split_k")


def test_tuning_takes_the_fastest_and_times_equal_products_once(tmp_path):
    titles = []

    def timer(title, programs):  # the first program is the library's, which the others are checked against
        titles.append(title)
        return [0.0, 3.0, math.inf, 1.0]

    table = LookupTable(tmp_path / "table.json")
    with override_heuristic("decompose_k", lambda problem, card: [{"k_split": n} for n in (2, 3, 4)]):
        decisions = decide(Selector(CARD, ["decompose_k"], table, timer), addmm(), addmm(alpha=7, beta=9))
    assert [(d.origin, d.parameters["k_split"]) for d in decisions] == [("autotune", 4)] * 2
    assert len(titles) == 1
    assert "alpha" not in table.path.read_text() and "beta" not in table.path.read_text()


def test_tuning_keeps_the_library_if_every_candidate_is_wrong():
    selector = Selector(CARD, ["tiled"], timer=lambda title, programs: [1.0] + [math.inf] * (len(programs) - 1))
    assert [decision.template for decision in decide(selector, addmm())] == ["aten"]
