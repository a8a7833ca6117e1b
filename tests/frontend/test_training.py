"""What a forward saves, and the short path that a training graph takes from its second call on."""

import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpasses.cache.store import DiskStore
from fxpasses.frontend import GraphCache
from tests.comparing import same
from tests.frontend.harness import AtenRunner, compiled
from tests.frontend.test_graph_cache import Storable


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def is_wrapped():
    frame, names = sys._getframe(), set()
    while frame := frame.f_back:
        names.add(frame.f_code.co_filename)
    return any(name.endswith("aot_autograd.py") for name in names)


def warm(fn, *args, short=True, **options):
    """`fn` compiled and called twice, the second time on the path that is expected."""
    wrapped = []

    def runner(gm):
        return lambda values: wrapped.append(is_wrapped()) or AtenRunner(gm)(values)

    fast = compiled(fn, runner=runner, **options)[0]
    fast(*args), fast(*args)
    assert wrapped == [True, not short]
    return fast


def assert_same_gradients(fast, fn, *args):
    results = [(y := f(*args), torch.autograd.grad(y.sum(), args)) for f in (fast, fn)]
    torch.testing.assert_close(*results)


def product(x, w):
    return (x @ w.t()).sin()


def pieces(x, w):
    a, b = (x @ w.t()).view(x.shape[0] * 2, -1).chunk(2, dim=1)
    return (a @ b.t()).sum() + (a.t() @ b).sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_storage_is_saved_once_and_inputs_as_themselves(dynamic):
    x, w = leaf(3, 5), nn.Parameter(torch.randn(8, 5))
    fast = warm(pieces, x, w, dynamic=dynamic)
    loss = fast(x, w)
    saved = loss.grad_fn.saved_tensors
    assert len(saved) == len({t.untyped_storage().data_ptr() for t in saved}) == 3
    assert {id(x), id(w)} <= set(map(id, saved))
    for rows in 3, 7:
        assert_same_gradients(fast, pieces, leaf(rows, 5), w)


@pytest.mark.parametrize("victim", ["weight", "output"])
def test_a_write_to_a_saved_tensor_is_noticed(victim):
    x, w = leaf(2, 3), leaf(4, 3)
    y = warm(lambda x, w: (x @ w.t()).exp_(), x, w)(x, w)
    with torch.no_grad():
        (w if victim == "weight" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_hooks_see_each_saved_tensor_once():
    x, w, calls = leaf(2, 3), leaf(4, 3), []
    fast = warm(product, x, w)
    pack, unpack = lambda t: calls.append("pack") or t.clone(), lambda t: calls.append("unpack") or t
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = fast(x, w)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (x, w)) for z in (y, product(x, w))))
    assert calls == ["pack"] * 3 + ["unpack"] * 3


def test_second_and_double_backward():
    x, w = leaf(2, 3), leaf(4, 3)
    fast = warm(product, x, w)
    loss = fast(x, w).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    (grad,) = torch.autograd.grad(fast(x, w).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        grad.sum().backward()


def test_strided_and_missing_tangents_and_constant_outputs():
    def fn(x):
        return x.detach().cos(), (x * 2).flatten().sin().view(2, 3) + 1, x.argmax(), x.exp()

    x, tangent = leaf(2, 3), torch.randn(3, 2).t()
    ours, theirs = warm(fn, x)(x), fn(x)
    assert [y.requires_grad for y in ours] == [y.requires_grad for y in theirs]
    torch.testing.assert_close(*(torch.autograd.grad(ys[1], x, tangent) for ys in (ours, theirs)))


def test_an_output_that_is_a_view_can_be_written():
    def fn(x):
        return (x * 2).view(-1)

    x = leaf(2, 3)
    fast = warm(fn, x)
    assert_same_gradients(lambda x: fast(x).mul_(3), lambda x: fn(x).mul_(3), x)


def test_a_saved_view_of_an_output_does_not_keep_it_alive():
    def fn(x):
        y = x @ x
        return y, y.t() @ x

    x = leaf(2, 2)
    output = weakref.ref(warm(fn, x)(x)[0])
    gc.collect()
    assert output() is None


def test_autocast_stays_out_of_the_graph():
    def fn(x, w):
        y = (x @ w.t()).float()
        with torch.autocast("cpu", enabled=False):
            return y @ w

    x, w = leaf(2, 3), leaf(4, 3)
    with torch.autocast("cpu"):
        torch.testing.assert_close(warm(fn, x, w)(x, w), fn(x, w))


def test_a_written_buffer_has_its_version_raised():
    def fn(x, count):
        count.add_(1)
        return x.sin()

    x, count = leaf(2), torch.zeros(1)
    fast = compiled(fn, runner=lambda gm: lambda args: list(gm(*(argument.data for argument in args))))[0]
    for calls in 1, 2, 3:
        fast(x, count)
        assert count == count._version == calls


def test_aliases_and_inputs_without_a_gradient_keep_the_wrappers():
    x, w = leaf(2), leaf(2)
    assert warm(lambda x: (x.sin(), x[1:]), x, short=False)(x)[1]._base is x
    other = w.exp()
    other.sum().backward()
    warm(lambda x, y: x * y.detach(), x, other, short=False)(x, other).sum().backward()


def test_grad_mode_that_the_function_turns_on():
    def fn(x):
        with torch.enable_grad():
            return x.sin()

    x, fast = leaf(2), compiled(fn)[0]
    with torch.no_grad():
        assert [fast(x).requires_grad for _ in range(2)] == [True, True]


def test_a_loaded_trace_takes_the_short_path(tmp_path):
    x, w, loaded = leaf(2, 3), leaf(4, 3), []
    for _ in range(2):
        torch.compiler.reset()
        fast = compiled(product, runner=Storable, cache=GraphCache(DiskStore(tmp_path), "key", loaded.append))[0]
        for _ in range(2):
            assert_same_gradients(fast, product, x, w)
    wrapped = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: wrapped.append(is_wrapped()) or t, lambda t: t):
        fast(x, w)
    assert len(loaded) == 2 and set(wrapped) == {False}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_autograd_inlines_the_backward(dynamic):
    x, w = leaf(3, 5), leaf(8, 5)
    loss = warm(pieces, x, w, dynamic=dynamic)(x, w)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close((x.grad, w.grad), torch.autograd.grad(pieces(x, w), (x, w)))


@pytest.mark.parametrize("activation", [F.gelu, lambda x: F.silu(x) * x.cos()], ids=["gelu", "gated"])
def test_an_activation_that_only_a_weights_gradient_reads_is_not_saved(target, activation):
    def fn(x, up, down):
        return activation(x @ up) @ down

    args = [torch.randn(shape, device=target.device).requires_grad_() for shape in ((5, 8), (8, 48), (48, 8))]
    result = target.compile(fn, fullgraph=True)(*args)
    assert sum(saved.shape == (5, 48) for saved in result.grad_fn.saved_tensors) == 1
    same(*(torch.autograd.grad(it.sin().sum(), args) for it in (result, fn(*args))), rtol=1e-3, atol=1e-2)
