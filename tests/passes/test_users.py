"""The option `passes`: where they run, what is mended and checked after each, and how they are cached and saved."""

import io
import logging
import operator
import os
import sys
import uuid
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import fx
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.passes.infra.pass_base import PassResult

import fxpasses
from fxpasses import FxpassesWarning, NotStorable, OptionError, PassError, VerificationError, rewrite
from fxpasses.compat.probing import version_of
from fxpasses.passes.users import keys
from fxpasses.passes.users.keys import passes_key
from fxpasses.passes.users.protocol import user_passes
from tests.comparing import same
from tests.passes.ops import CALLS, bump, norm, rms_norm

aten = torch.ops.aten


def calls_of(graph, op=aten.sin.default):
    return graph.find_nodes(op="call_function", target=op)


def retarget(gm, to=aten.tanh.default, op=aten.sin.default):
    graph = getattr(gm, "graph", gm)
    for node in calls_of(graph, op):
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(to, node.args))
        graph.erase_node(node)


def in_a_new_module(gm):
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    retarget(new := fx.GraphModule(gm, graph))
    return PassResult(new, True)


def by_fx(gm):
    return fx.replace_pattern(gm, lambda x: aten.sin.default(x), lambda x: 2 * (x + x).sigmoid() - 1)


class Inductors(CustomGraphPass):
    def __init__(self, version="1"):
        self.version = version

    def __call__(self, graph):
        assert isinstance(graph, fx.Graph)
        retarget(graph)

    def uuid(self):
        return self.version


def model(x):
    return x.sin().t() * torch.tensor([1.0, 2, 3], device=x.device)


def changed(x):
    return x.tanh().t() * torch.tensor([1.0, 2, 3], device=x.device)


@pytest.mark.parametrize("each", [retarget, in_a_new_module, by_fx, Inductors(), partial(retarget, to=torch.tanh)])
def test_each_kind_of_pass(kernel_target, each):
    compiled = kernel_target.compile(model, options={"passes": [each]})
    for rows in (4, 4, 4, 5):
        x = torch.randn(3, rows, device=kernel_target.device)
        same(compiled(x), changed(x))
    kernel_target.assert_replayed()


@pytest.mark.filterwarnings("error::fxpasses.FxpassesWarning")
def test_inductors_setting_serves_a_backward_that_is_compiled_later():
    x = torch.randn(4, requires_grad=True)
    with torch._inductor.config.patch(post_grad_custom_post_pass=partial(retarget, op=aten.cos.default)):
        y = torch.compile(lambda x: x.sin(), backend="fxpasses")(x)
    y.sum().backward()
    same(x.grad, x.tanh().detach())


def test_inductors_matcher_works_in_a_pass():
    from torch._inductor import pattern_matcher as matcher

    patterns = matcher.PatternMatcherPass()

    @matcher.register_graph_pattern(matcher.CallFunction(aten.sin.default, matcher.Arg()), pass_dict=patterns)
    def _(match, x):
        match.replace_by_example(torch.tanh, [x])

    x = torch.randn(3, 4)
    with torch._inductor.config.patch(post_grad_custom_post_pass=patterns.apply):
        same(torch.compile(model, backend="fxpasses")(x), changed(x))


def test_they_run_in_order_on_the_forward_and_the_backward(tmp_path):
    options = {"passes": [partial(retarget, to=aten.cos.default), rewrite(torch.cos, torch.exp, (torch.empty(2),))]}
    x = torch.randn(4, requires_grad=True)
    report = fxpasses.explain(lambda x: x.sin() * 2, options=options | {"dump_dir": tmp_path})(x)
    assert [[(it.name, it.matches) for it in graph.passes] for graph in report.graphs] == [
        [("retarget", None), ("cos", 1)]
    ] * 2
    assert len(list(tmp_path.glob("*/passes/*_retarget.txt"))) == 2


def test_a_pass_may_add_writes(target):
    def in_place(gm):
        (node,) = calls_of(gm.graph)
        with gm.graph.inserting_before(node):
            out = gm.graph.call_function(torch.empty_like, node.args)
            gm.graph.call_function(torch.ops.rewrites.scale_into.default, (out, node.args[0], 2.0))
        node.replace_all_uses_with(out)

    def updates(x, cache):
        cache[0] = x.sin()
        bump(cache)
        return cache.sum(0)

    compiled, x = target.compile(updates, options={"passes": [in_place]}), torch.randn(4, device=target.device)
    for _ in range(3):
        same(compiled(x, cache := torch.zeros(2, 4, device=target.device)), 2 * x + 2)
        same(cache[0], 2 * x + 1)


def test_results_keep_their_strides_and_memory_of_their_own(target):
    def skip(gm):
        for node in calls_of(gm.graph):
            node.replace_all_uses_with(node.args[0])
        for node in calls_of(gm.graph, aten.cos.default):
            node.target, node.kwargs = aten.clone.default, {"memory_format": torch.contiguous_format}

    x = torch.randn(3, 4, device=target.device)
    first, second = target.compile(lambda x: (x.sin(), x.t().cos()), options={"passes": [skip]})(x)
    same((first, second), (x, x.t()))
    assert first.data_ptr() != x.data_ptr() and second.stride() == x.t().stride()


def test_later_ops_are_spared_what_a_pass_does_to_strides_and_memory():
    def edit(gm):
        for node in calls_of(gm.graph):
            node.target, node.kwargs = aten.clone.default, {"memory_format": torch.contiguous_format}
        for node in calls_of(gm.graph, aten.mul.Tensor):
            node.replace_all_uses_with(node.args[0])

    def step(x, state, first=torch.sin):
        bump((y := first(x.t()))[1])
        old = state * 1
        state.add_(1)
        return y.t().view(-1), old

    x = torch.randn(3, 4)
    compiled = torch.compile(step, backend="fxpasses", options={"passes": [edit]})
    same(compiled(x, torch.zeros(2)), step(x, torch.zeros(2), torch.clone))


def raises(gm):
    raise KeyError("sin")


def disorders(gm):
    gm.graph.output_node().prepend(*calls_of(gm.graph))


def drops_an_input(gm):
    (node,) = gm.graph.find_nodes(op="placeholder")
    with gm.graph.inserting_after(node):
        node.replace_all_uses_with(gm.graph.call_function(aten.zeros.default, ([3, 4],)))
    gm.graph.erase_node(node)


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (raises, "The pass raises raised KeyError: 'sin'"),
        (disorders, "The pass disorders left a graph that is not valid: .*before it has been defined"),
        (drops_an_input, "must keep its 1 input"),
        (
            partial(retarget, to=aten.mm.default),
            "The pass retarget left the node mm_default, a call of aten::mm.default",
        ),
        (partial(retarget, to=os.getcwd), "it is no op. Wrap it in a torch.library.custom_op"),
        (partial(retarget, to=operator.pos, op=aten.mul.Tensor), "left the node pos"),
        (partial(retarget, to=aten.gt.Tensor, op=aten.mul.Tensor), r"output 0 is bool\[4, 3\] on cpu, and was float32"),
        (lambda gm: "done", "The pass <lambda> returned a str"),
    ],
)
def test_an_error_names_the_pass(each, message):
    with pytest.raises(PassError, match=message):
        fxpasses.explain(model, options={"passes": [each]})(torch.randn(3, 4))
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(model, backend="fxpasses", options={"passes": [each]})(torch.randn(3, 4))


@pytest.mark.parametrize("passes", ["retarget", [None], [Inductors], {retarget}])
def test_the_option_is_checked(passes):
    with pytest.raises(OptionError, match="a list of functions"):
        fxpasses.explain(model, options={"passes": passes})(torch.randn(3, 4))


def test_verify_names_the_pass_that_changes_results_and_runs_no_op_again(target):
    def step(x, weight, cache):
        bump(cache)
        return torch.dropout(rms_norm(x, weight, 1e-3), 0.5, True).sin() + cache

    x, weight, cache = (torch.randn(*shape, device=target.device) for shape in [(4, 8), (8,), (8,)])
    sound, before = rewrite(rms_norm, norm, (x, weight, 1e-5)), cache.clone()
    CALLS.clear()
    target.compile(step, ["rewrites::bump"], {"passes": [sound], "verify": True})(x, weight, cache)
    assert CALLS == {"bump": 1, "norm": 1}
    same(cache, before + 1)
    wrong = rewrite(rms_norm, lambda x, weight, eps: norm(x, weight, 1.0), (x, weight, 1e-5))
    for passes, name in [([sound, retarget], "retarget"), ([wrong, retarget], "rms_norm")]:
        with pytest.raises(VerificationError, match=f"The pass {name} changes the graph's results: in its output 0"):
            target.compile(step, options={"passes": passes, "verify": True})(x, weight, cache)


def edits_a_constant(gm):
    for node in gm.graph.find_nodes(op="get_attr"):
        getattr(gm, node.target).add_(1)


@pytest.mark.parametrize(
    ("each", "function"),
    [
        (retarget, lambda x: x.sin().masked_fill(x < 1, -1e9)),
        (edits_a_constant, lambda x: x[:2] * torch.tensor([1.0, 2])),
    ],
)
def test_verify_is_misled_by_no_mask_and_no_constant(each, function):
    with pytest.raises(VerificationError, match=each.__name__):
        torch.compile(function, backend="fxpasses", options={"passes": [each], "verify": True})(torch.arange(-2.0, 4))


def test_verify_sees_a_write_that_a_pass_has_changed():
    options = {"passes": [retarget], "verify": True}
    with pytest.raises(VerificationError, match="in its input 0"):
        torch.compile(lambda x: x.sin_().shape, backend="fxpasses", options=options)(torch.full([4], 3.0))


SOURCE = """
from dataclasses import dataclass, field
import enum, functools, torch
import settings_of_a_pass
FACTOR, TABLE = 2, {"ops": {torch.ops.aten.sin.default}}

@dataclass
class Helper:
    bias: float = 3.0
    notes: list = field(default_factory=list)
    def apply(self, node):
        return self.bias + 4

class Mode(enum.Enum):
    FAST = "fast"
    def factor(self):
        return -12

@functools.cache
def cached():
    return 5

def make(captured, tensor):
    @torch.no_grad()
    def run(gm, default=6, *, keyword=7):
        from settings_of_a_pass import LIMIT
        held = [FACTOR, TABLE, HELPER.apply(gm), cached(), captured, tensor, MODE, torch.finfo(torch.half)]
        return [held, LIMIT, settings_of_a_pass.LAZY, lambda: 8]
    return run

HELPER, settings_of_a_pass.LIMIT = Helper(), 11
MODE, settings_of_a_pass.__getattr__ = Mode.FAST, lambda name: (name, 13)
PASS = make(9, torch.tensor([10.0]))
"""


def key_of(*passes):
    return passes_key(user_passes(passes))


def test_the_key_covers_all_that_a_pass_can_reach(monkeypatch):
    def key(source):
        monkeypatch.setitem(sys.modules, "settings_of_a_pass", ModuleType("settings_of_a_pass"))
        exec(source, names := {"__name__": __name__})
        return key_of(names["PASS"])

    edits = [
        (old, f"{old}1")
        for old in ("= 2", "3.0", "+ 4", "return 5", "=6", "=7", ": 8", "(9", "10.0", ", 11", "-12", ", 13")
    ]
    edits += [("aten.sin", "aten.cos"), ("bias + ", "bias - ")]
    edited = {key(SOURCE.replace(old, new)) for old, new in edits}
    assert len(edited | {key(SOURCE)}) == len(edits) + 1
    assert key(SOURCE) == key("\n# A comment.\n" + SOURCE)
    assert key_of(retarget, by_fx) != key_of(by_fx, retarget)
    assert key_of(Inductors("1")) == key_of(Inductors("1")) != key_of(Inductors("2"))
    assert key_of(Inductors(uuid.UUID(int=1))) == key_of(Inductors(uuid.UUID(int=1))) != key_of(Inductors(uuid.uuid4()))


@pytest.mark.parametrize("package", ["numpy", "sympy"])
def test_the_key_covers_the_versions_of_what_it_takes_by_name(monkeypatch, package):
    before = key_of(each := lambda gm: np.sqrt(np.mean([2])))
    monkeypatch.setattr(keys, "version_of", lambda name: "0.1" if name == package else version_of(name))
    assert key_of(each) != before


@dataclass
class Holding:
    held: object

    def __call__(self, gm):
        retarget(gm)


@pytest.mark.parametrize(
    ("each", "reason"),
    [
        (lambda gm: os.environ.get("MODE"), "uses os._Environ"),
        (lambda gm: open("mode.txt"), "uses _?io.open"),
        (lambda gm: hasattr(pytest, "mode"), "takes the whole module pytest"),
        (lambda gm: torch.load("scales.pt"), "uses torch.serialization.load"),
        (lambda gm: torch.backends.cuda.matmul.allow_tf32, "uses torch.backends.cuda"),
        (lambda gm: torch.get_float32_matmul_precision(), "uses torch.get_float32_matmul_precision"),
        (lambda gm: torch.is_autocast_enabled(), "uses torch.is_autocast_enabled"),
        (lambda gm: torch.cuda.device_count(), "uses torch.cuda.device_count"),
        (lambda gm: torch.distributed.get_world_size(), "uses torch.distributed"),
        (lambda gm: np.random.default_rng(), "uses numpy.random"),
        (lambda gm: np.random.rand(), "uses numpy.random"),
        (Holding(torch), "takes the whole module torch"),
        (lambda gm: Holding.__subclasses__(), "uses __subclasses__"),
        (Holding(io.StringIO()), "uses _io.StringIO"),
        (Holding(it for it in ()), "holds a generator"),
        (Inductors(None), r"has a uuid\(\) that gives None"),
    ],
)
def test_what_could_change_unnoticed_has_no_key(each, reason):
    with pytest.raises(NotStorable, match=reason):
        key_of(each)


def test_an_edited_pass_is_a_miss_and_one_with_no_key_is_never_cached(target, caplog):
    def run(each):
        torch.compiler.reset()
        before = fxpasses.stats()
        report = target.explain(lambda x: x.sin() + 0.125, options={"passes": [each]})(x)
        after = fxpasses.stats()
        return (
            report.graphs[0].passes[0].matches,
            after.cache_hits - before.cache_hits,
            after.cache_misses - before.cache_misses,
        )

    def scaled(factor):
        return rewrite(torch.sin, lambda x: norm(x, x * factor, 1.0), (x,))

    x = torch.randn(7, device=target.device)
    assert [run(scaled(factor)) for factor in (2, 2, 3, 2)] == [(1, 0, 1), (1, 1, 0), (1, 0, 1), (1, 1, 0)]
    with caplog.at_level(logging.INFO, "fxpasses.cache"):
        assert [run(Inductors(None)) for _ in range(2)] == [(None, 0, 0)] * 2
    assert "not caching this graph, because the pass Inductors has a uuid() that gives None" in caplog.text


def test_a_pass_that_draws_is_never_cached_but_one_that_adds_a_random_op_is(target, caplog):
    def scale_at_random(gm):
        for node in calls_of(gm.graph, aten.mul.Tensor):
            node.update_arg(1, torch.rand((), device=device).item())

    def run(each, seed):
        torch.compiler.reset()
        torch.manual_seed(seed)
        before = fxpasses.stats().cache_hits
        result = target.compile(lambda x: x.sin() * 0.375, options={"passes": [each]})(x)
        return result, fxpasses.stats().cache_hits - before

    x = torch.randn(7, device=(device := target.device))
    for seed in (1, 2):
        torch.manual_seed(seed)
        expected = x.sin() * torch.rand((), device=device)
        same(run(scale_at_random, seed), (expected, 0))
    assert "not caching this graph, because the pass scale_at_random draws random numbers" in caplog.text
    noisy = rewrite(torch.sin, lambda x: x + torch.rand_like(x), (x,))
    assert [run(noisy, seed)[1] for seed in (1, 2)] == [0, 1]


def test_a_saved_model_never_loses_its_passes_in_silence(kernel_target):
    x, options = torch.randn(3, 4, device=kernel_target.device), kernel_target.options(options={"passes": [retarget]})
    same((compiled := fxpasses.compile(model, (x,), options=options))(x), changed(x))
    fxpasses.save(compiled, file := io.BytesIO())
    same(fxpasses.load(file)(x), changed(x))
    same(fxpasses.load(file, options={"passes": [retarget]})(x), changed(x))
    with pytest.warns(FxpassesWarning, match="other options"), pytest.raises(PassError, match="its passes, retarget"):
        fxpasses.load(file, options={"verify": True})
    with pytest.warns(FxpassesWarning, match="built for other passes"):
        same(fxpasses.load(file, options={"passes": []})(x), model(x))
