"""`fxpasses.compile` takes every kind of program, and its result behaves as the model does."""

import collections
import copy
import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxpasses
from fxpasses import InputError
from fxpasses.backend import backend
from tests.standalone.models import BATCH, CUTS, Decoder, tokens
from tests.standalone.ops import attend
from tests.standalone.support import compiled_decoder, follows, no_warnings

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    note: object = None


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")


def compile_for(target, fn, *args, dynamic_shapes=None, cuts=(), **kwargs):
    return fxpasses.compile(fn, args, kwargs, dynamic_shapes=dynamic_shapes, options=target.options(cuts))


def randn(target, *sizes):
    return torch.randn(sizes, device=target.device)


def test_a_decoder_follows_eager_at_every_batch(target):
    with no_warnings():
        fast, twin = compiled_decoder(target, model := Decoder())
        follows(fast, twin)
    assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-4)
    assert [partition.is_cut for partition in fast.plan.partitions].count(True) == 2
    assert bool(fast.report.kernels) == target.uses_graphs
    target.assert_replayed()


def step(x, cache):
    return attend(x.sin(), cache).relu() + 1


class Step(nn.Module):
    def forward(self, x, cache):
        return step(x, cache)


PROGRAMS = {
    "function": lambda args: step,
    "method": lambda args: Step().forward,
    "compiled module": lambda args: torch.compile(Step()),
    "symbolic graph": lambda args: torch.fx.symbolic_trace(Step()),
    "ATen graph": lambda args: make_fx(step, tracing_mode="symbolic")(*args),
    "exported": lambda args: torch.export.export(Step(), args),
    "functional": lambda args: torch.export.export(Step(), args).run_decompositions(),
    "exported module": lambda args: torch.export.export(Step(), args).module(),
}


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("kind", PROGRAMS)
def test_every_kind_of_program(kind, is_split):
    x, cache = torch.randn(3, 4), torch.randn(5, 4)
    program, options = PROGRAMS[kind]((x, cache)), {"interpret": True, "split_ops": CUTS}
    if is_split:
        if kind in ("function", "method", "compiled module"):
            pytest.skip("it is no graph")
        program = fxpasses.apply_partition_pass(program, options.pop("split_ops"))
    fast, twin = fxpasses.compile(program, (x, cache), options=options), cache.clone()
    for _ in range(3):
        assert_close((fast(x, cache), cache), (step(x, twin), twin))
    assert [partition.is_cut for partition in fast.plan.partitions] == [False, True, False]
    if kind == "function":
        assert "attend(x.sin(), cache)" in fast.plan.partitions[1].reasons[0].source


def test_the_backend_can_be_called_outside_dynamo(target):
    x = randn(target, 3, 4)
    fast = backend(make_fx(lambda x: (x.sin() + 1,))(x), [x], options=target.options())
    assert_close(fast(x), (x.sin() + 1,))


def nested(x, batch, pair, scale=2.0, *, mode="sum"):
    total = x * scale + batch["a"][0] - batch["b"] + pair.left * pair.right
    return {"all": [total, None, mode], "pair": Pair(total.sum(), 3), "scores": Scores(total.amax(0)), "rows": len(x)}


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_structure_of_a_call_is_kept(is_loaded, tmp_path):
    x, a, b = torch.randn(3, 2, 4).unbind()
    batch, pair = {"a": [a], "b": b}, Pair(a + 1, b + 1)
    fast = fxpasses.compile(nested, (x, batch), {"mode": "sum", "scale": 2.0, "pair": pair})
    if is_loaded:
        fxpasses.save(fast, tmp_path / "f.fxp")
        fast = fxpasses.load(tmp_path / "f.fxp")
    expected = nested(x, batch, pair)
    for got in (
        fast(x, batch, pair, 2.0, mode="sum"),
        fast(mode="sum", scale=2.0, pair=pair, batch={"b": b, "a": [a]}, x=x),
    ):
        assert got.keys() == expected.keys() and got["all"][1:] == [None, "sum"] and got["rows"] == 2
        assert type(got["scores"]) is Scores and got["scores"].note is None and got["pair"].right == 3
        assert_close(
            (got["all"][0], got["pair"].left, got["scores"].best),
            (expected["all"][0], expected["pair"].left, expected["scores"].best),
        )
    for args, kwargs, message in [
        ((x, batch, pair, 3.0), {"mode": "sum"}, "scale was compiled as the constant 2.0, and is 3.0"),
        ((x, batch, pair, 2), {"mode": "sum"}, "scale was compiled as the constant 2.0, and is 2"),
        ((x, batch, pair, 2.0), {}, r"arguments \(x, batch, pair, scale, mode=...\)"),
        ((x, batch, pair, 2.0, "sum"), {}, "got 5 by position"),
        ((x, batch, pair, 2.0), {"mode": "sum", "x": x}, "compiled for the arguments"),
        ((x, {"a": [a]}, pair, 2.0), {"mode": "sum"}, r"batch must be a dict with the keys \['a', 'b'\]"),
        ((x, {"a": a, "b": b}, pair, 2.0), {"mode": "sum"}, r"batch\['a'\] must be a list of 1"),
    ]:
        with pytest.raises(InputError, match=message):
            fast(*args, **kwargs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x.double(), y), "x must be torch.float32, and is torch.float64"),
        (lambda x, y: (x.to("meta"), y), "x must be on .*, and is on meta"),
        (lambda x, y: (x[0], y), "x must have the size"),
        (lambda x, y: (x.sum(), y), "x must have the size"),
        (lambda x, y: (x[:, :3], y), r"x must have the size \[s\d+, 4\]"),
        (lambda x, y: (x, y[:2]), r"y must have the size .* is 3 by x.shape\[0\], and has \[2\]"),
        (
            lambda x, y: (x.repeat(3, 1), y.repeat(3)),
            r"x.shape\[0\] is 9, which is out of range: it must be from 2 to 8",
        ),
        (lambda x, y: (x[:1], y[:1]), "is 1, which is out of range"),
        (lambda x, y: (None, y), "x must be a dense tensor, and is None"),
        (lambda x, y: (x, [1.0]), "y must be a dense tensor, and is a list"),
        (lambda x, y: (x, y.to_sparse()), "y must be a dense tensor"),
        (lambda x, y: (x, y.clone().requires_grad_()), "y needs a gradient, but fxpasses.compile is for inference"),
    ],
)
def test_a_wrong_argument_is_named_and_launches_nothing(kernel_target, change, message):
    x, y, rows = randn(kernel_target, 3, 4), randn(kernel_target, 3), {0: Dim("rows", min=2, max=8)}
    fast = compile_for(kernel_target, lambda x, y: x * y[:, None], x, y, dynamic_shapes=(rows, rows))
    with torch.no_grad():
        fast(x, y.clone().requires_grad_())
    before = fxpasses.stats()
    with pytest.raises(InputError, match=message):
        fast(*change(x, y))
    assert fxpasses.stats() == before


def test_what_the_export_assumed_is_checked():
    def fn(x, *others, **named):
        return x + 1 if len(x.t()) and x.shape[0] % 2 == 0 and others[0].shape[0] < 2 * x.shape[0] else x - 1

    shapes = {"x": {0: Dim.AUTO}, "others": ({0: Dim.AUTO},)}
    fast = fxpasses.compile(fn, (torch.ones(4, 2), torch.ones(3)), dynamic_shapes=shapes)
    assert_close(fast(torch.ones(6, 2), torch.ones(11)), torch.full((6, 2), 2.0))
    for rows, length in (5, 3), (4, 8):
        with pytest.raises(InputError, match="holds only if"):
            fast(torch.ones(rows, 2), torch.ones(length))


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_derived_sizes_and_ints(is_rebuilt, tmp_path):
    def fn(x, y, count):
        return x.view(-1, 2).sum(1) * count + y[1::2]

    half = Dim("half", min=1, max=6)
    shapes = {0: 2 * half}, {0: 2 * half + 1}, Dim.DYNAMIC
    fast = fxpasses.compile(fn, (torch.ones(6), torch.ones(7), 5), dynamic_shapes=shapes)
    if is_rebuilt:
        fxpasses.save(fast, tmp_path / "f.fxp")
        with pytest.warns(fxpasses.FxpassesWarning, match="compiled again"):
            fast = fxpasses.load(tmp_path / "f.fxp", options={"interpret": True})
    for n, count in (6, 5), (12, 0), (4, 1), (6, 9):
        x, y = torch.randn(n), torch.randn(n + 1)
        assert_close(fast(x, y, count), fn(x, y, count))
    for args in (torch.ones(5), torch.ones(6), 1), (torch.ones(14), torch.ones(15), 1), (x, y, 9.0), (x, y, True):
        with pytest.raises(InputError):
            fast(*args)


def test_a_call_may_hold_no_tensor(target):
    count = torch.zeros(4, device=target.device)
    fast = compile_for(target, lambda: count.add_(1) * 2)
    assert [fast().tolist() for _ in range(4)] == [[2.0 * calls] * 4 for calls in (1, 2, 3, 4)]

    def ramp(length):
        return torch.arange(length, device=target.device) * 2

    fast = compile_for(target, ramp, 5, dynamic_shapes=(Dim.DYNAMIC,))
    for length in 5, 5, 3, 3, 5:
        assert_close(fast(length), ramp(length))


def test_a_size_of_one_or_none_is_traced_anew(target):
    def fn(x):
        return x.squeeze(0).cumsum(-1), x.sum(0)

    fast = compile_for(target, fn, randn(target, 4, 3), dynamic_shapes=({0: Dim.DYNAMIC},))
    for rows in 4, 1, 0, 2:
        assert_close(fast(x := randn(target, rows, 3)), fn(x))


def test_views_and_writes_are_those_of_eager(target):
    def fn(x, y):
        x[0].add_(y)
        return x, x[1:, 1:], y.view(2, 2), x * 2

    fast = compile_for(target, fn, randn(target, 3, 4), randn(target, 4), dynamic_shapes=({0: Dim("n", min=3)}, None))
    for rows in 3, 3, 3, 5:
        x, y = randn(target, rows + 1, 4)[1:], randn(target, 4)
        twin, version = x.clone(), x._version
        same, corner, square, doubled = results = fast(x, y)
        assert_close(results, fn(twin, y))
        assert same is x and x._version > version
        assert (corner.data_ptr(), square.data_ptr()) == (x[1, 1].data_ptr(), y.data_ptr())
    with pytest.warns(fxpasses.FxpassesWarning, match="overlaps another"):
        assert_close(fast(x, x[1]), fn(twin, twin[1]))
    x = x.t().contiguous().t()
    with pytest.warns(fxpasses.FxpassesWarning, match="returns a view of an argument"):
        assert fast(x, y)[1].data_ptr() == x[1, 1].data_ptr()


def test_other_strides_are_copied_in_and_out(kernel_target):
    def fn(x, y):
        return x.mul_(2) + y

    x = randn(kernel_target, 4, 6)
    fast = compile_for(kernel_target, fn, x, x)  # one tensor twice, which the export must not take for one argument
    fast(x, x.clone())
    x, y = randn(kernel_target, 6, 4).t(), randn(kernel_target, 6).expand(4, 6)
    twin = x.clone()
    with pytest.warns(fxpasses.FxpassesWarning, match="x has other strides"):
        for _ in range(3):
            assert_close((fast(x, y), x), (fn(twin, y), twin))


def test_results_are_never_overwritten(kernel_target):
    fast, twin = compiled_decoder(kernel_target)
    calls = [tokens(4, kernel_target.device) for _ in range(5)]
    with torch.no_grad():
        assert_close([fast(call) for call in calls], [twin(call) for call in calls], atol=1e-4, rtol=1e-4)


def test_weights_are_read_in_place(target):
    fast, twin = compiled_decoder(target, model := Decoder())
    follows(fast, twin, [4] * 3)
    state = Decoder().state_dict()
    model.load_state_dict(state), twin.load_state_dict(state)
    follows(fast, twin, [4])
    for each in model, twin:
        each.layers[0].weight.data = each.layers[0].weight.data * 2
    follows(fast, twin, [4] * 3)
    model.half()
    with pytest.raises(InputError, match="has changed its dtype"):
        fast(tokens(4, target.device))


def test_a_function_writes_to_what_it_closes_over(target):
    total, linear, x = randn(target, 4), nn.Linear(4, 4, device=target.device), randn(target, 4)
    fast, expected = compile_for(target, lambda x: total.add_(linear(x)) * 1, x), total.clone()
    for _ in range(3):
        assert_close((fast(x), total), (expected.add_(linear(x).detach()),) * 2)


STATE_USES = {
    "add a number": lambda count: count.add_(1),
    "add a literal": lambda count: count.add_(torch.tensor(2.0)),
    "out": lambda count: torch.mul(count, 3, out=count),
    "write, then item": lambda count: count.add_(1).item(),
    "item, then write": lambda count: count.item() + count.sub_(3),
    "item of a sum": lambda count: (count + 1).item(),
}


@pytest.mark.parametrize("use", STATE_USES.values(), ids=STATE_USES)
@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_tensor_that_is_no_buffer_is_neither_written_nor_fixed_by_compiling(use, is_attribute, tmp_path):
    count, twin, x = torch.ones(()), torch.ones(()), torch.randn(3)

    class Counter(nn.Module):
        def forward(self, x):
            return x * use(self.count if is_attribute else count)

    model = Counter()
    if is_attribute:
        model.count = count
    fast = fxpasses.compile(model, (x,), options={"interpret": True})
    assert count == 1
    for _ in range(3):
        assert_close(fast(x), x * use(twin))
        assert_close(count.mul_(2), twin.mul_(2))
    fxpasses.save(fast, tmp_path / "f.fxp")
    loaded = fxpasses.load(tmp_path / "f.fxp")
    for _ in range(2):
        assert_close(loaded(x), x * use(twin))


def test_a_list_is_not_fixed_from_a_tensor_that_may_change():
    scales = torch.tensor([2, 3])
    with pytest.raises(InputError, match="Register it as a buffer"):
        fxpasses.compile(lambda x: x * scales.tolist()[0], (torch.ones(3),))

    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.scales.tolist()[0]

    model = Scaled()
    model.register_buffer("scales", scales)
    fast = fxpasses.compile(model, (x := torch.ones(3),))
    scales.add_(1)
    assert_close(fast(x), x * 3)


def test_weights_that_are_closed_over_give_the_same_kernels():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8)), torch.randn(4, 16)
    own, closed = (fxpasses.compile(fn, (x,), options={"interpret": True}) for fn in (model, lambda x: model(x)))
    assert len(closed.report.kernels) == len(own.report.kernels) > 0
    assert_close(closed(x), own(x), atol=0, rtol=0)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_any_grad_mode(kernel_target, context):
    with context():
        fast, twin = compiled_decoder(kernel_target)
        result = fast(given := tokens(4, kernel_target.device))["logits"]
        assert_close(result, twin(given)["logits"], atol=1e-4, rtol=1e-4)
        assert not result.requires_grad
        follows(fast, twin, [4, 4, 1])


def test_autocast_counts_only_inside():
    def fn(x):
        with torch.autocast("cpu"):
            y = x @ x
            with torch.autocast("cpu", enabled=False):
                return y, x @ x

    fast = fxpasses.compile(fn, x := torch.randn(4, 4))
    assert_close(fast(x), fn(x))
    with torch.autocast("cpu"):
        with pytest.raises(InputError, match="under autocast"):
            fast(x)
        with pytest.raises(InputError, match="under autocast"):
            fxpasses.compile(fn, x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x > 0].sum() + x,
        lambda x: x * x.long().sum().item(),
        lambda x: x + torch.tensor([1.0, 2, 3], device=x.device) * torch.tensor(2.0),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: x,
        lambda x: (None, 3),
        lambda x: torch.linalg.inv(torch.diag(x)),
    ],
)
def test_unusual_programs(target, fn):
    def call(x):
        return fn(x)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxpasses.FxpassesWarning)
        fast = compile_for(target, call, randn(target, 3))
    for _ in range(4):
        assert_close(fast(x := randn(target, 3) * 3), fn(x))


def test_an_op_with_effects_is_called_every_time(tmp_path):
    seen = []

    @torch.library.custom_op("standalone::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x.sum().item())

    note.register_fake(lambda x: None)
    note.register_effect(torch._library.effects.EffectType.ORDERED)
    fast = fxpasses.compile(lambda x: (note(x + 1), x * 2)[1], torch.ones(2), options={"interpret": True})
    fxpasses.save(fast, tmp_path / "f.fxp")
    for model in fast, fxpasses.load(tmp_path / "f.fxp"):
        assert_close(model(torch.ones(2)), torch.full((2,), 2.0))
    assert seen == [4.0, 4.0]


def test_attention_is_simplified_as_under_dynamo(kernel_target):
    def fn(q, k):
        mask = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        k = k[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape)
        return F.scaled_dot_product_attention(q, k, k, mask)

    q, k = randn(kernel_target, 2, 4, 16, 16), randn(kernel_target, 2, 2, 16, 16)
    fast = compile_for(kernel_target, fn, q, k)
    with torch.no_grad():
        theirs = kernel_target.explain(fn)(q, k)
    assert [kernel.source for kernel in fast.report.kernels] == [kernel.source for kernel in theirs.kernels]
    assert_close(fast(q, k), fn(q, k), atol=1e-4, rtol=1e-4)


def test_warming_up_records_every_range(kernel_target):
    fast, twin = compiled_decoder(kernel_target)
    fxpasses.warm_up(fast, [given := tokens(8, kernel_target.device)])
    with torch.no_grad():
        twin(given)
    before = fxpasses.stats().uncaptured_runs
    follows(fast, twin, [2, 3, 5, 8])
    assert fxpasses.stats().uncaptured_runs == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fxpasses.compile("model.pt2"), TypeError, "takes an exported program"),
        (lambda: fxpasses.compile(Decoder()), TypeError, "needs example_inputs"),
        (lambda: fxpasses.compile(Decoder(), 3), TypeError, "must be a tuple"),
        (lambda: fxpasses.compile(Decoder(), tokens(2), target="sm90"), fxpasses.OptionError, "sm_90"),
        (lambda: fxpasses.compile(Decoder(), tokens(2), options={"cuts": []}), fxpasses.OptionError, "no option"),
        (lambda: fxpasses.compile(lambda x: x.t_() + 1, torch.ones(2, 3)), InputError, "sizes or strides"),
        (lambda: copy.deepcopy(fxpasses.compile(Decoder(), tokens(2))), TypeError, "Use fxpasses.save"),
        (
            lambda: fxpasses.compile(torch.export.export(Decoder(), (tokens(2),)), dynamic_shapes=BATCH),
            fxpasses.OptionError,
            "sizes are settled",
        ),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_threads_compile_and_meet_new_sizes_at_once():
    def work(width):
        model = nn.Linear(width, 3)
        fast = fxpasses.compile(model, torch.ones(3, width), dynamic_shapes=({0: Dim.AUTO},))
        assert_close(fast(x := torch.ones(1, width)), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2, 6)))


def test_a_result_that_cannot_be_exported_is_named():
    with pytest.raises(InputError, match="returns a types.SimpleNamespace.*use_cache=False"):
        fxpasses.compile(lambda x: SimpleNamespace(x=x + 1), torch.ones(2))
