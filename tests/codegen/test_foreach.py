"""Ops on lists of tensors are generated, and optimizers follow eager and settle."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import get_ema_multi_avg_fn

import fxpasses
from tests.comparing import check, same
from tests.reported.support import INF, two_layers

UNARY = """abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg norm
reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc""".split()
BINARY = "add sub mul div pow clamp_min clamp_max maximum minimum".split()


def every_op(xs, ys, zs, number):
    def op(name):
        return getattr(torch, f"_foreach_{name}")

    results = [op(name)(xs) for name in UNARY]
    results += [op(name)(xs, other) for name in BINARY for other in (ys, 0.75, [0.5, 2])]
    results += [torch.ops.aten._foreach_max(xs)]
    results += [op(name)(xs, number) for name in ("mul", "div")]
    results += [op("add")(xs, ys, alpha=3), op("add")(xs, number, alpha=2), op("pow")(2, xs), op("norm")(xs, INF)]
    results += [op("lerp")(xs, ys, weight) for weight in (zs, 0.25, [0.25, 0.75])]
    results += [op(name)(xs, ys, zs, value) for name in ("addcmul", "addcdiv") for value in (0.5, [2, 3])]
    op("copy_")(ys, xs)
    op("zero_")(zs)
    return results


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_every_op_on_lists_is_generated(kernel_target, dtype, tolerance):
    def make_args(step):
        def some(*shape):
            return (torch.rand(shape, device=kernel_target.device) * 0.8 + 0.1).to(dtype)

        return *([some(5, 3).t(), some(7)] for _ in range(3)), some()

    assert not kernel_target.explain(every_op)(*make_args(0)).library_calls
    check(kernel_target.compile(every_op, fullgraph=True), every_op, make_args, 2, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "operands",
    [("int64", [5], "float32", []), ("float64", [], "float32", [5]), ("float64", [5], "int64", [5])],
    ids=str,
)
def test_a_factor_that_varies_leaves_type_promotion_as_it_is(target, operands):
    def fn(x, y, alpha):
        return torch.add(x, y, alpha=alpha), torch._foreach_sub([x], [y], alpha=alpha)

    def make_args(step):
        pairs = operands[:2], operands[2:]
        tensors = [(torch.rand(shape, device=target.device) * 9).to(getattr(torch, dtype)) for dtype, shape in pairs]
        return *tensors, 0.1 * (step + 1)

    tolerance = 1e-12 if "float32" not in operands else 1e-5
    check(target.compile(fn), fn, make_args, calls=3, rtol=tolerance, atol=tolerance)


OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": partial(optim.Adam, amsgrad=True, weight_decay=0.01),
    "AdamW": optim.AdamW,
    "RMSprop": partial(optim.RMSprop, centered=True),
    "Adafactor": partial(optim.Adafactor, eps=(1e-7, 1e-3), weight_decay=0.01),
}


def follow_eager(target, make_step, is_traced=True):
    """`make_step(model, wrap)` gives what is done with a loss. After 6 steps of the 20, every run is a replay."""
    models = two_layers(target.device)
    steps = make_step(models[0], target.compile), make_step(models[1], lambda fn: fn)
    counts, gradients = [], []
    for i in range(20):
        x = torch.randn(5, 4, device=target.device)
        for model, step in zip(models, steps):
            gradients += [weight.grad for weight in model.parameters()]  # so that the next lie elsewhere
            model.zero_grad()
            results = step(model(x).square().sum(), i)
            results = [*model.parameters(), *(results or ())]
            if model is models[0]:
                ours = results
        same(ours, results, f"step {i}", atol=1e-4)
        counts.append([target.count(name) for name in ("captures", "uncaptured_runs", "replays")])
    assert counts[-1][:2] == counts[6][:2], counts
    assert counts[-1][2] >= counts[6][2] + 13 * is_traced, counts


@pytest.mark.parametrize("form", ["lists", "single tensors", "a tensor for a rate"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_follows_eager_with_a_scheduler(kernel_target, name, form):
    is_traced = name != "Adafactor" or (form == "lists" and kernel_target.device == "cpu")  # or torch runs it eagerly

    def make_step(model, wrap):
        is_tensor = form == "a tensor for a rate"
        settings = {"lr": torch.tensor(0.01)} if is_tensor else {"lr": 0.01, "foreach": form == "lists"}
        optimizer = OPTIMIZERS[name](model.parameters(), **settings)
        scheduler, update = optim.lr_scheduler.CosineAnnealingLR(optimizer, 30), wrap(lambda: optimizer.step())

        def step(loss, i):
            loss.backward()
            with torch._dynamo.config.patch(capture_scalar_outputs=name == "Adafactor" and is_traced):
                update()
            scheduler.step()

        return step

    follow_eager(kernel_target, make_step, is_traced)


def test_adafactor_without_host_reads_is_generated(kernel_target):
    @torch.no_grad()
    def update(weights, rows, columns, count, rate):
        count += 1
        for weight, row, column in zip(weights, rows, columns):
            squares = weight.grad.square().view(len(weight), -1) + 1e-6
            row.lerp_(squares.mean(1, keepdim=True), count**-0.8)
            column.lerp_(squares.mean(0), count**-0.8)
            change = weight.grad * (row * column / row.mean()).rsqrt().view_as(weight)
            size = weight.square().mean().sqrt().clamp(min=1e-3) / change.square().mean().sqrt().clamp(min=1)
            weight -= change * size * rate

    def make_step(model, wrap):
        weights, step = list(model.parameters()), wrap(update)
        rows, columns = [w.new_zeros(len(w), 1) for w in weights], [w.new_zeros(w[0].numel()) for w in weights]
        count = weights[0].new_zeros(())
        return lambda loss, i: loss.backward() or step(weights, rows, columns, count, 0.02 * 0.9**i)

    follow_eager(kernel_target, make_step)


def test_clipping_and_an_average_of_the_weights_follow_eager(kernel_target):
    def make_step(model, wrap):
        weights, optimizer = list(model.parameters()), optim.SGD(model.parameters(), lr=0.05)
        average, scheduler = [w.detach().clone() for w in weights], optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        clip = wrap(lambda: nn.utils.clip_grad_norm_(weights, 0.5, foreach=True))
        blend = wrap(get_ema_multi_avg_fn(0.9))

        def step(loss, i):
            loss.backward()
            norm = clip()
            optimizer.step()
            scheduler.step()
            blend(average, weights, i)
            return norm, *average

        return step

    follow_eager(kernel_target, make_step)


def test_a_gradient_scaler_follows_eager(kernel_target):
    def make_step(model, wrap):
        optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9, foreach=True)
        scaler = torch.amp.GradScaler(kernel_target.device, init_scale=64.0, growth_interval=3)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def update():
            scaler.step(optimizer)
            scaler.update()

        def step(loss, i):
            scaler.scale(loss * (INF if i == 4 else 1)).backward()
            update()
            scheduler.step()
            return [scaler.get_scale()]

        return step

    follow_eager(kernel_target, make_step)


@pytest.mark.parametrize("bad", [None, INF, float("nan")])
def test_unscaling_is_generated(kernel_target, bad):
    def unscale(gradients, found, inverse):
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse)

    def make_args(step):
        gradients = [torch.randn(size, device=kernel_target.device) for size in (3, 700, 0)]
        gradients[1][step] = bad or 1
        return gradients, torch.zeros((), device=kernel_target.device), torch.tensor(0.125, device=kernel_target.device)

    assert not kernel_target.explain(unscale)(*make_args(0)).library_calls
    check(kernel_target.compile(unscale, fullgraph=True), unscale, make_args, calls=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_touches_each_tensor_once_in_a_few_launches(dtype):
    weights = [nn.Parameter(torch.empty(shape, dtype=dtype)) for _ in range(12) for shape in ((1024, 1024), (1024,))]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizer = optim.AdamW(weights, foreach=True)
    report = fxpasses.explain(lambda: optimizer.step())()
    (code,) = report.graphs[0].code.values()
    bodies = [body for kernel in report.kernels for body in kernel.source.split("@triton.jit")]
    updates = [body for body in bodies if "tl.arange(0, 1024)" in body or "tl.arange(0, 256)" in body]
    assert not report.library_calls and len(code.steps) <= 7
    # The weight, its gradient and two moments. The others are the count of steps, or two numbers made from it.
    assert max(source.count("tl.load(") for source in updates) <= 4 + 2
    assert max(source.count("tl.store(") for source in updates) == 3
