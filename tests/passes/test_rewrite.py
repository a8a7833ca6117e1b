"""`rewrite` alone on graphs of every dialect, and under the backend."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from fxpasses import PassError, rewrite
from tests.codegen.contract import copy_of
from tests.comparing import same
from tests.passes.ops import CALLS, bump, bump_twice, norm, rms_norm, scale_into

X, W = torch.empty(4, 8), torch.empty(8)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


TRACERS = {
    "real": lambda fn, args: make_fx(fn)(*args),
    "symbolic": lambda fn, args: make_fx(fn, tracing_mode="symbolic")(*args),
    "export": lambda fn, args: torch.export.export(Function(fn), tuple(args)).module(),
    "core": lambda fn, args: torch.export.export(Function(fn), tuple(args)).run_decompositions().module(),
}


def applied(rule, fn, *args, how="backend", **settings):
    """The matches and the near misses' reasons, once the results and the inputs have been compared with eager's."""
    ours, theirs = copy_of(args), copy_of(args)
    if how == "backend":
        options = {"passes": [rule], "cache": False}
        (info,) = fxpasses.explain(fn, options=options, fullgraph=True, **settings)(*copy_of(args)).graphs[0].passes
        run = torch.compile(fn, backend="fxpasses", options=options, **settings)
    else:
        info = rule(run := TRACERS[how](fn, copy_of(args)))
        assert info.graph_module is run and info.modified == bool(info.matches)
    same((run(*ours), ours), (fn(*theirs), theirs))
    return info.matches, [miss.reason for miss in info.near_misses]


@pytest.fixture(params=["backend", *TRACERS])
def how(request):
    return request.param


@pytest.fixture(params=["backend", "real"])
def either(request):
    """Writes are wrapped in the one, and in place in the other."""
    return request.param


@pytest.fixture(scope="module")
def norms():
    return rewrite(rms_norm, norm, (X.bfloat16(), W.bfloat16(), 1e-5))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 16), torch.bfloat16), ((2, 1, 5, 6), torch.float32)])
def test_any_sizes_ranks_types_and_numbers(norms, how, shape, dtype):
    def model(x, w):
        return rms_norm(rms_norm(x, w, 0.5).sin(), w, 2)

    assert applied(norms, model, torch.randn(shape, dtype=dtype), torch.randn(shape[-1], dtype=dtype), how=how) == (
        2,
        [],
    )


def test_symbolic_sizes_stay_symbolic_and_a_varying_float_is_guarded(norms):
    compiled = torch.compile(rms_norm, backend="fxpasses", options={"passes": [norms]}, dynamic=True)
    CALLS.clear()
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for rows, eps in [(3, 0.5), (7, 0.5), (9, 4.0), (5, 0.5)]:
            x, w = torch.randn(rows, 8), torch.randn(8)
            same(compiled(x, w, eps), rms_norm(x, w, eps))
    assert CALLS["norm"] == 4


def test_reshapes_that_change_nothing_copies_and_commuted_operands(norms, how):
    def model(x, w):
        wide = x.view(x.shape)
        mean = wide.pow(2).reshape(-1).view(x.shape).mean(2, keepdim=True)[:]
        return (torch.rsqrt(mean.clone() + 0.1) * x).flatten(0, 1).unflatten(0, x.shape[:2]) * w

    assert applied(norms, model, torch.randn(2, 3, 8), torch.randn(8), how=how) == (1, [])


def test_a_product_of_any_rank_keeps_its_view(how):
    rule = rewrite(lambda x, w: (x @ w.t()).relu(), lambda x, w: (w @ x.mT).mT.clamp(min=0), (X, X))
    for shape in [(5, 8), (2, 3, 8)]:
        assert applied(rule, lambda x, w: (x @ w.t()).relu().view(-1), torch.randn(shape), torch.randn(6, 8), how=how)[
            0
        ]
    assert applied(rule, lambda x, w: (x @ w).relu(), torch.randn(8, 8), torch.randn(8, 8), how=how)[0] == 0


def test_each_of_several_places_is_judged_by_its_own_views(either):
    def model(a, b, c):
        return a @ a.t(), b @ b, c @ c.t(), a.cfloat() @ a.cfloat().t().conj()

    rule = rewrite(lambda x: x @ x.t(), lambda x: (x[:, None] * x).sum(-1), (X,))
    assert applied(rule, model, *(torch.randn(4, 4) for _ in range(3)), how=either)[0] == 2


def test_results_that_are_alike_come_from_the_same_layer(either):
    def turn(q, k, angle):
        return (q * angle).sin(), (k * angle).sin()

    def model(q, k, angle):
        for _ in range(3):
            q, k = (x + 1 for x in turn(q, k, angle.bfloat16()))
        return q, k

    rule = rewrite(
        turn, lambda q, k, angle: ((angle * q).sin(), (angle * k).sin()), (X, X, W), lambda q, k, _: len(q) == 4
    )
    assert applied(
        rule, model, torch.randn(4, 8).bfloat16(), torch.randn(2, 8).bfloat16(), torch.randn(8), how=either
    ) == (3, [])


def test_results_that_nobody_takes_do_not_count(how):
    values = rewrite(lambda x: x.sort()[0], lambda x: -(-x).sort(descending=True)[0], (X,))
    both = rewrite(lambda x: tuple(x.topk(2)), lambda x: tuple(x.neg().neg().topk(2)), (X,))
    assert applied(values, lambda x: x.sort()[0] + 1, torch.randn(3, 5), how=how) == (1, [])
    assert applied(values, lambda x: x.sort()[1], torch.randn(3, 5), how=how)[0] == 0
    assert applied(both, lambda x: x.topk(2)[0] + 1, torch.randn(3, 5), how=how) == (1, [])


def test_what_is_assumed_of_a_size_is_guarded_or_else_not_assumed():
    rule = rewrite(lambda x: x.sum(-1) / float(x.shape[-1]), lambda x: x.mean(-1), (X,))
    compiled = torch.compile(lambda x: x.sum(-1) / 5.0, backend="fxpasses", options={"passes": [rule]}, dynamic=True)
    for width in (5, 9):
        same(compiled(x := torch.randn(3, width)), x.sum(-1) / 5)
    few = rewrite(torch.sin, lambda x: -(-x).sin(), (X,), when=lambda x: x.shape[0] <= 8)
    matches, (reason,) = applied(few, lambda x: x.sin(), torch.randn(3), how="symbolic")
    assert matches == 0 and "which nothing would check" in reason


def test_a_graph_that_may_yet_be_differentiated_keeps_its_detach():
    rule = rewrite(lambda x: x + (x.round() - x), torch.round, (X,))
    assert applied(rule, lambda x: x + (x.round() - x).detach(), torch.randn(3), how="export")[0] == 0


def test_a_number_may_be_rounded_on_its_way_and_a_named_op_stays_a_cut():
    name, attend = "aten::scaled_dot_product_attention", nn.functional.scaled_dot_product_attention
    rules = [
        rewrite(lambda x, w, eps: nn.functional.rms_norm(x, w.shape, w, eps), norm, (X, W, 1e-5)),
        rewrite(lambda q: (q @ q.mT).softmax(-1) @ q, lambda q: attend(q, q, q, scale=1), (torch.empty(2, 2, 4, 8),)),
    ]

    def model(x, w):
        q = nn.functional.rms_norm(x, w.shape, w, 1e-3)
        return ((q @ q.mT).softmax(-1) @ q).sin()

    (graph,) = fxpasses.explain(model, options={"passes": rules, "split_ops": [name]})(
        torch.randn(2, 2, 4, 8), W
    ).graphs
    assert [it.matches for it in graph.passes] == [1, 1]
    assert [it.nodes[0].op for it in graph.plan.partitions if it.is_cut] == [f"{name}.default"]


def test_a_write_may_be_left_out_only_if_nobody_reads_it(either):
    def pattern(x):
        bump(x)
        return x.sin()

    rule, x = rewrite(pattern, lambda x: (x + 1).sin(), (X,)), torch.randn(3)
    assert applied(rule, lambda x: pattern(x * 2), x, how=either) == (1, [])
    assert applied(rule, lambda x: pattern(y := x * 2) + y, x, how=either)[0] == 0
    assert applied(rule, pattern, x, how=either)[0] == 0


def test_a_replacement_may_write_to_a_part_with_atens_ops():
    def model(x):
        bump(keys := (both := x * 2).split(4, 1)[1].view(-1, 2, 2))
        return both, keys + 1

    def replacement(x):
        x.add_(1)

    assert applied(rewrite(bump, replacement, (X,)), model, torch.randn(3, 8)) == (1, [])


@pytest.mark.parametrize("again", [torch.t, lambda x: x], ids=["the view again", "then the base"])
def test_a_write_through_a_transpose_leaves_its_base_as_it_lay(again):
    def twice(x):
        bump(x)
        bump(x)

    def add_one(x):
        x.add_(1)

    def model(x):
        (y := x * 2).t()[1].add_(1)  # after this, tracing spells y as a transpose
        bump(y.t())
        bump(again(y))
        return y

    assert applied(rewrite(twice, bump_twice, (X,)), model, torch.randn(4, 4))[0] == (again is torch.t)
    assert applied(rewrite(bump, add_one, (X,)), model, torch.randn(4, 4))[0] == 2


def test_other_views_and_other_literals_do_not_match(either):
    rule = rewrite(lambda x: x[:, :4].sin() * 2 + x[:, 4:], lambda x: x[:, 4:].add(x[:, :4].sin(), alpha=2), (X,))
    x = torch.randn(3, 8)
    assert applied(rule, lambda x: x[:, 4:] + x[:, :4].sin() * 2, x, how=either) == (1, [])
    assert applied(rule, lambda x: x[:, 4:].sin() * 2 + x[:, :4], x, how=either)[0] == 0
    matches, (reason,) = applied(rule, lambda x: x[:, :4].sin() * 3 + x[:, 4:], x, how=either)
    assert (matches, reason) == (0, "has other=3, where the pattern has 2")


def test_a_number_that_the_pattern_takes_from_a_size_must_be_that_size(either):
    rule = rewrite(lambda x: x.sum(-1) / x.shape[-1], lambda x: x.mean(-1), (X,))
    assert applied(rule, lambda x: x.sum(-1) / 5, torch.randn(3, 5), how=either)[0] == 1
    assert applied(rule, lambda x: x.sum(-1) / 8, torch.randn(3, 5), how=either)[0] == 0
    assert applied(rule, lambda x: x.sum(-1) / x.shape[1], torch.randn(3, 5), dynamic=True)[0] == 1


def test_a_wildcard_has_one_value_and_may_be_a_dimension_or_a_size(either):
    blend = rewrite(lambda x, y, a: x * (1 - a) + y * a, torch.lerp, (X, X, 0.25))
    x, y = torch.randn(2, 3, 8), torch.randn(2, 3, 8)
    assert applied(blend, lambda x, y: x * 0.125 + y * 0.875, x, y, how=either)[0] == 1
    assert applied(blend, lambda x, y: x * 0.125 + y * 0.5, x, y, how=either)[0] == 0
    groups = rewrite(
        lambda x, n, dim: x.view(-1, n).abs().amax(dim),
        lambda x, n, dim: x.abs().reshape(-1, n).max(dim).values,
        (X, 4, 1),
    )
    assert applied(groups, lambda x: x.view(-1, 6).abs().amax(0), x, how=either)[0] == 1


def test_several_results_whose_users_lie_among_them(how):
    def both(x, y):
        total = x + 1
        return total.sin(), total * y

    def model(x, y):
        total = x + 1
        early = total.sin().sum(0)
        return early, total * y.cos()

    rule = rewrite(both, lambda x, y: ((1 + x).sin(), x * y + y), (X, X))
    assert applied(rule, model, torch.randn(3, 5), torch.randn(3, 5), how=how) == (1, [])

    def circular(x):
        total = x + 1
        return total * total.sin().exp()

    matches, (reason,) = applied(rule, circular, torch.randn(3, 5), how=how)
    assert matches == 0 and "aten::exp, which needs a part of the match" in reason


def test_a_value_that_is_used_elsewhere_is_named(either):
    def model(x):
        inner = x.sin()
        return inner.cos(), inner.view(-1).sum()

    rule = rewrite(lambda x: x.sin().cos(), lambda x: (-x).sin().cos(), (X,))
    assert applied(rule, model, torch.randn(3), how=either)[1] == [
        "is used elsewhere, by aten::sum. A pattern that returns it too would match"
    ]
    (miss,) = fxpasses.explain(model, options={"passes": [rule]})(torch.randn(3)).graphs[0].passes[0].near_misses
    assert miss.node == "sin" and "inner = x.sin()" in miss.source


@pytest.mark.parametrize(
    ("model", "reasons"),
    [
        (lambda x: (x.sin() - 1).cos().exp(), ["is aten::sub, where the pattern has aten::add"]),
        (lambda x: (x.sin() + 1).cos().tanh(), ["is aten::tanh, where the pattern has aten::exp"]),
        (lambda x: (x.tan() - 1).exp(), []),
    ],
)
def test_one_other_op_is_a_near_miss(model, reasons):
    rule = rewrite(lambda x: (x.sin() + 1).cos().exp(), lambda x: x, (X,))
    assert applied(rule, model, torch.randn(3), how="real") == (0, reasons)


def test_when_sees_the_match(either):
    rule = rewrite(rms_norm, norm, (X, W, 1e-5), when=lambda x, w, eps: x.shape[-1] % 4 == 0 and eps < 1)
    for width, eps, expected in [(8, 0.5, (1, [])), (6, 0.5, (0, ["ends a match, but `when` refused it"]))]:
        x, w = torch.randn(2, width), torch.randn(width)
        assert applied(rule, lambda x, w: rms_norm(x, w, eps), x, w, how=either) == expected  # noqa: B023


def test_a_replacement_that_does_not_fit_is_left_out(either):
    rule = rewrite(lambda x, y: x.sin() + y, lambda x, y: x.sin().add_(y), (X, X))
    matches, (reason,) = applied(rule, lambda x, y: x.sin() + y, torch.randn(3), torch.randn(3).double(), how=either)
    assert matches == 0 and "gives float32[3] on cpu, where the pattern gives float64[3]" in reason


def scaled_twice(x, a, b):
    first, second = torch.empty_like(x), torch.empty_like(x)
    scale_into(first, x, a)
    scale_into(second, first, b)
    return second


def scaled_once(x, a, b):
    scale_into(out := torch.empty_like(x), x, a * b)
    return out


def test_custom_ops_that_fill_their_arguments(how):
    def model(x):
        first, second = torch.empty(x.shape), x.new_empty(x.shape)
        scale_into(first.view(-1, 4), x.view(-1, 4), 2.0)
        scale_into(second.view(-1, 4), first.view(-1, 4), 3.0)
        return second + 1

    rule = rewrite(scaled_twice, scaled_once, (X, 0.5, 0.25))
    assert applied(rule, lambda x: scaled_twice(x.sin(), 2.0, 4.0).cos(), torch.randn(3), how=how) == (1, [])
    assert applied(rule, model, torch.randn(2, 3, 4), how=how) == (1, [])


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.view(-1), lambda x: x[1:], lambda x: x[:, 1].unsqueeze(0)])
def test_custom_ops_that_update_a_part_of_an_input(either, part):
    def twice(x):
        bump(x)
        bump(x)

    def model(x):
        twice(part(x))
        return x * 2

    assert applied(rewrite(twice, bump_twice, (X,)), model, torch.randn(5, 4)[1:], how=either) == (1, [])


def test_an_update_in_place_needs_no_copy():
    def model(cache):
        cache.add_(1).add_(1)
        return cache.sum()

    def replacement(x):
        bump_twice(x)
        return x

    options = {"passes": [rewrite(lambda x: x.add_(1).add_(1), replacement, (X,))]}
    (plan,) = fxpasses.explain(model, options=options)(torch.zeros(4)).plans
    assert [it.op for part in plan.partitions for it in part.nodes] == [
        "rewrites::bump_twice.default",
        "aten::sum.default",
    ]


def test_no_read_moves_across_a_write():
    rule = rewrite(lambda x: x.sin() * x, lambda x: x * (-x).sin().neg(), (X,))

    def between(x, other):
        first = x.sin()
        (other if other.dim() == 1 else x[0]).add_(1)
        return first * x

    assert applied(rule, between, torch.randn(2, 3), torch.randn(3), how="real") == (1, [])
    reasons = ["is aten::add_, and writes in the middle of the match"]
    assert applied(rule, between, torch.randn(2, 3), torch.randn(1, 3), how="real") == (0, reasons)
    assert applied(rule, between, torch.randn(2, 3), torch.randn(1, 3))[0] == 0

    def after_the_read(x):
        first = x.sin()
        x.add_(1)
        return first.cos(), x * 2

    assert applied(
        rewrite(lambda x: x.sin().cos(), lambda x: (-x).sin().cos(), (X,)), after_the_read, X.fill_(1), how="real"
    )[0]


def test_a_replacement_may_overwrite_an_argument_that_others_read(either):
    rule = rewrite(lambda x, y: (x + y).relu(), lambda x, y: x.add_(y).relu_(), (X, X))
    assert applied(rule, lambda x, y: (x + y).relu() * x, torch.randn(4), torch.randn(4), how=either)[0] == 1


def test_results_keep_their_strides_and_memory_of_their_own(either):
    rule = rewrite(lambda x: x.neg().neg(), lambda x: x, (X,))
    x = torch.randn(3, 4)
    if either == "real":
        run = rule(make_fx(lambda x: x.neg().neg())(x)).graph_module
    else:
        run = torch.compile(lambda x: x.neg().neg(), backend="fxpasses", options={"passes": [rule]})
    assert run(x).data_ptr() != x.data_ptr()
    assert applied(rule, lambda x: x.neg().neg().add_(1) * x, x, how=either)[0] == 1
    flips = rewrite(lambda x: x.sin(), lambda x: x.t().contiguous().sin().t(), (X,))
    assert applied(flips, lambda x: x.sin().view(-1), x, how=either) == (1, [])


def test_work_that_is_repeated_becomes_one_match(either):
    def model(x):
        inner = x.sin()
        return inner.cos().add_(1) if either == "backend" else inner.cos(), inner.cos()

    rule = rewrite(lambda x: x.sin().cos(), lambda x: (-x).sin().cos(), (X,))
    assert applied(rule, model, torch.randn(3), how=either) == (1, [])


def test_constants_are_compared_and_carried(either):
    table = torch.arange(4.0)
    rule = rewrite(lambda x: x * torch.tensor([0.0, 1, 2, 3]), lambda x: table * x, (torch.empty(4),))
    x = torch.randn(2, 4)
    assert applied(rule, lambda x: x * torch.tensor([0.0, 1, 2, 3]), x, how=either)[0] == 1
    assert applied(rule, lambda x: x * torch.tensor([0.0, 1, 2, 4]), x, how=either)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.sin, None, (X,)), TypeError, "replacement must be a function"),
        ((torch.sin, torch.cos, ([X],)), TypeError, "flat tuple"),
        ((torch.sin, torch.cos, (1.0,)), PassError, "needs a tensor"),
        ((torch.mm, torch.mm, (X, X)), PassError, "pattern of the rewrite mm cannot be traced"),
        ((torch.sin, lambda x: x.shape, (X,)), PassError, "must return tensors"),
        ((torch.sin, lambda x: (x, x), (X,)), PassError, "returns 1 tensor, and its replacement 2"),
        ((torch.t, torch.t, (X,)), PassError, "nothing to match"),
        ((lambda x, n: x * (1 / n), torch.div, (X, 4.0)), PassError, "takes its argument 1 as it is"),
        ((lambda x, y: x.sin(), torch.mul, (X, X)), PassError, "takes its argument 1 as it is"),
    ],
)
def test_a_rewrite_that_could_never_match_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        rewrite(*arguments)


def test_a_graph_that_is_not_of_aten_ops_is_refused(norms):
    with pytest.raises(PassError, match="needs a graph of ATen ops"):
        norms(torch.fx.symbolic_trace(lambda x: x.sin()))
    with pytest.raises(TypeError, match=r"Pass its \.module"):
        norms(torch.export.export(Function(torch.sin), (X,)))
