import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.ops.cuts import resolve_cuts
from fxpasses.ops.scalar_to_device import scalar_to_device
from fxpasses.passes import simplify
from tests.frontend.custom_ops import bump, tag
from tests.frontend.harness import compiled, ops

SPECIAL = [0.0, -0.0, 1.5, float("nan"), float("inf"), -float("inf")]


def run(fn, *args, split_ops=()):
    fast, backend = compiled(fn, split_ops)
    return fast(*args), backend.ops()


def test_twins_merge_and_dead_code_goes():
    _, found = run(lambda x: (x.cos(), x.sin().t() + x.sin().t())[1], torch.ones(2, 2))
    assert found == ["sin", "t", "add"]


def test_numbers_that_python_holds_equal_are_not_merged():
    def fn(x):
        return torch.cat([1 / (x * 0.0), 1 / (x * -0.0)]), (x.int() + 1).sum() + (x.int() + 1.0).sum()

    torch.testing.assert_close(run(fn, torch.ones(1))[0], fn(torch.ones(1)))


def test_random_custom_and_empty_calls_are_not_merged():
    def fn(x):
        a, b = torch.empty(2), torch.empty(2)
        bump(a, x)
        bump(b, x)
        return torch.rand(2) - torch.rand(2) + tag(x, "a") + tag(x, "a"), a + b

    found = run(fn, torch.ones(2))[1]
    assert found.count("rand") == found.count("tag") == found.count("empty") == 2


def test_a_read_after_a_write_is_not_merged_with_one_before():
    def fn(cache, x):
        before = cache.sum()
        bump(cache, x)
        return cache.sum() - before

    assert run(fn, torch.zeros(2), torch.ones(1))[0] == 2


def test_outputs_keep_memory_of_their_own():
    x = torch.ones(3)
    results, _ = run(lambda x: (x * 1, x.sin(), x.sin(), x.sin()[1:], x.to(torch.float32, copy=True)), x)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (x, *results)}) == 6


@pytest.mark.parametrize(
    ("step", "folds"),
    [
        (lambda x: x * 1 / 1.0, True),
        (lambda x: (x - 0.0) ** 1, True),
        (lambda x: x.detach().to(torch.float32, copy=True), True),
        (lambda x: x + 0.0, False),
        (lambda x: x * 0, False),
    ],
)
def test_identities_are_exact(step, folds):
    x = torch.tensor(SPECIAL)
    result, found = run(lambda x: step(x).neg(), x)
    assert repr(result.tolist()) == repr(step(x).neg().tolist())
    assert (found == ["neg"]) == folds


def on_fake_gpu(fn, *specs):
    with torch._subclasses.FakeTensorMode():
        args = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in specs]
    gm = make_fx(fn, tracing_mode="fake")(*args)
    simplify(gm, resolve_cuts([]))
    gm.graph.lint()
    on_cpu = [node for node in gm.graph.nodes if node.op != "output" and node.meta["val"].device.type == "cpu"]
    return gm, on_cpu


def test_literals_are_made_on_the_device():
    def fn(x):
        return x * torch.tensor(2.0).to(x.device) + torch.tensor(3).double()

    # Tracing really moves a literal, so this one test needs a device that every machine has.
    gm, on_cpu = on_fake_gpu(fn, ((4,), torch.float32, "meta"))
    assert not on_cpu and ops(gm).count("full") == 2


def test_a_cpu_scalar_moves_once_and_first():
    def fn(x, scale):
        return (x.sin() * scale.float()).cos() / scale.float()

    gm, on_cpu = on_fake_gpu(fn, ((4,), torch.float32, "cuda"), ((), torch.float64, "cpu"))
    assert [node.op for node in on_cpu] == ["placeholder"]
    assert ops(gm) == ["scalar_to_device", "sin", "mul", "cos", "div"]


def test_a_moved_scalar_is_not_rounded_to_half():
    gm, _ = on_fake_gpu(lambda x, scale: x * scale, ((4,), torch.float16, "cuda"), ((), torch.float32, "cpu"))
    (move,) = gm.graph.find_nodes(op="call_function", target=scalar_to_device)
    move.update_arg(2, torch.device("cpu"))
    gm.recompile()
    assert gm(torch.full((4,), 2.0**-10).half(), torch.tensor(2.0**20)).tolist() == [1024] * 4
