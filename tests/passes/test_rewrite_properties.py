"""Rewriting random graphs with writes and views keeps their results."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses import explain, rewrite
from tests.passes.ops import bump, bump_twice, scale_into

X = torch.empty(4, 4, dtype=torch.float64)


def shifted(x, y, a):
    total = x + y
    return total * a, total


def shifted_in_place(x, y, a):
    scale_into(out := torch.empty_like(x), x.add_(y), a)
    return out, x


def twice(x):
    bump(x)
    bump(x)


def filled(x, y):
    scale_into(out := torch.empty_like(x), x, 2.0)
    return out - y


@pytest.fixture(scope="module")
def rules():
    return [
        rewrite(lambda x, y: x.sin() * y - x, lambda x, y: -(x + y * (-x).sin()), (X, X)),
        rewrite(shifted, shifted_in_place, (X, X, 0.5)),
        rewrite(lambda x, y: (x.t() + y).tanh(), lambda x, y: (x + y.t()).tanh().t(), (X, X)),
        rewrite(twice, bump_twice, (X,)),
        rewrite(filled, lambda x, y: x + x - y, (X, X)),
        rewrite(lambda x: x.neg().neg(), lambda x: x, (X,)),
        rewrite(lambda x, y: x.mul_(2).sub_(y.cos()), lambda x, y: x.copy_(2 * x - y.cos()), (X, X)),
    ]


def strand(draw, pick):
    """The steps of one pattern, or of something else. Each takes the values so far, and a list of its own."""
    a, b, factor = pick(), pick(), draw.choice([0.5, -2.0])
    same = draw.choice(
        [lambda x: x, lambda x: x, torch.clone, lambda x: x[:], lambda x: x.reshape(-1).view(4, 4), torch.t]
    )
    return draw.choice(
        [
            [lambda v, own: v[a].sin(), lambda v, own: v[b] * same(own[0]), lambda v, own: own[1] - v[a]],
            [lambda v, own: v[a] + v[b], lambda v, own: same(own[0]) * factor],
            [lambda v, own: bump(v[a]), lambda v, own: bump(same(v[a]))],
            [lambda v, own: bump(v[a][1:]), lambda v, own: bump(v[a][1:])],
            [
                lambda v, own: torch.empty_like(v[a]).zero_() if factor > 0 else torch.empty_like(v[a]),
                lambda v, own: scale_into(own[0], v[a], 2.0),
                lambda v, own: same(own[0]) - v[b],
            ],
            [lambda v, own: v[a].neg(), lambda v, own: same(own[0]).neg()],
            [lambda v, own: v[a].mul_(2), lambda v, own: v[b].cos(), lambda v, own: v[a].sub_(own[1])],
            [lambda v, own: same(v[a].t()) + v[b], lambda v, own: own[0].tanh()],
            [lambda v, own: v[a].t()],
            [lambda v, own: v[a][b % 4].add_(1)],
            [lambda v, own: v[a].copy_(v[b].tanh())],
        ]
    )


def random_program(seed):
    def program(*inputs):
        """Interleaves a few strands, and lets some of their inner values out."""
        draw, values, running, started = random.Random(seed), list(inputs), [], 0
        while running or started < 7:
            if started < 7 and (not running or draw.random() < 0.25):
                running.append((strand(draw, lambda: draw.randrange(len(values))), []))
                started += 1
            steps, own = draw.choice(running)
            own.append(result := steps[len(own)](values, own))
            if is_done := len(own) == len(steps):
                running = [it for it in running if it[1] is not own]
            is_filled = len(own) > 1 or len(steps) < 3
            if getattr(result, "shape", None) == (4, 4) and (is_done or (is_filled and draw.random() < 0.2)):
                values.append(result)
        return values[len(inputs) :]

    return program


def outcome(run, seed):
    """The results, the inputs afterwards, and which of them all share memory."""
    torch.manual_seed(seed)
    inputs = [torch.randn_like(X) for _ in range(3)]
    tensors = [*inputs, *run(*inputs)]
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return tensors, [x.stride() for x in tensors], [addresses.index(it) for it in addresses]


def check(seed, run, program):
    (ours, *layout), (theirs, *expected) = outcome(run, seed), outcome(program, seed)
    torch.testing.assert_close(ours, theirs, msg=lambda text: f"seed {seed}: {text}")
    assert layout == expected, seed


def test_graphs_that_write_in_place(rules, seeds=range(40)):
    matches = [0] * len(rules)
    for seed in seeds:
        gm = make_fx(program := random_program(seed), tracing_mode="fake")(*(X.clone() for _ in range(3)))
        for i in random.Random(seed).sample(range(len(rules)), len(rules)):
            matches[i] += rules[i](gm).matches
        check(seed, gm, program)
    assert min(matches) >= 3, matches


def test_graphs_under_the_backend(rules, seeds=range(100, 112)):
    matches = 0
    for seed in seeds:
        torch.compiler.reset()
        gm = make_fx(program := random_program(seed), tracing_mode="fake")(*(X.clone() for _ in range(3)))
        options = {"passes": rules, "cache": False}
        check(seed, torch.compile(gm, backend="fxpasses", options=options, fullgraph=True), program)
        if seed < seeds[4]:
            matches += sum(
                it.matches for it in explain(gm, options=options)(*(X.clone() for _ in range(3))).graphs[0].passes
            )
    assert matches >= 4
