"""Whatever a caller, a cut op or autograd hands over, kernels read plain memory of the layout that they expect."""

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fxpasses import FxpassesWarning, VerificationError
from tests.comparing import CALLS, check, same
from tests.runtime.custom_ops import HOST, MIX, mix


@torch.library.custom_op("plain::give", mutates_args=())
def give(x: Tensor) -> Tensor:
    return HOST["give"](x)


give.register_fake(torch.empty_like)


def freed(x):
    x = x.repeat(2, 1)[len(x) :]
    x.untyped_storage().resize_(0)
    return x


LAZY = {
    "negated": (torch.float32, lambda x: torch._neg_view(x.clone())),
    "conjugated": (torch.complex64, lambda x: x.clone().conj()),
    "zeros": (torch.float32, lambda x: torch._efficientzerotensor(x.shape, device=x.device)),
}


def around_give(x):
    return give(x + 1).sin() + 1


@pytest.mark.parametrize("kind", LAZY)
def test_a_cut_op_returns_a_lazy_tensor_now_and_then(target, kind):
    dtype, lazy = LAZY[kind]

    def make_args(step):
        HOST["give"] = lazy if step in (0, 3, 4) else torch.clone
        return (torch.randn(4, 8, dtype=dtype, device=target.device),)

    check(target.compile(around_give, ["plain::give"]), around_give, make_args)
    target.assert_replayed()


@pytest.mark.parametrize("warm_calls", [0, 3])
@pytest.mark.parametrize("bad", [lambda x: x[:0].clone(), freed, Tensor.to_sparse], ids=["empty", "freed", "sparse"])
def test_a_cut_op_returns_no_elements_to_read(kernel_target, bad, warm_calls):
    compiled, x = kernel_target.compile(around_give, ["plain::give"]), torch.randn(4, 8, device=kernel_target.device)
    HOST["give"] = torch.clone
    for _ in range(warm_calls):
        compiled(x)
    HOST["give"] = bad
    with pytest.raises(VerificationError, match="has no memory" if bad is freed else "plain::give"):
        compiled(x)
    HOST["give"] = torch.clone
    same(compiled(x), around_give(x))


def test_a_cut_op_returns_an_empty_tensor_against_its_fake(target):
    HOST["give"] = lambda x: x[:0].clone()
    with pytest.raises(RuntimeError, match="plain::give"):
        target.compile(lambda x: give(x + 1).sin(), ["plain::give"])(torch.randn(4, 8, device=target.device))


@pytest.mark.parametrize("warm_calls", [1, 3])
def test_a_weight_is_freed_and_restored(kernel_target, warm_calls):
    model, x = torch.nn.Linear(8, 4, device=kernel_target.device), torch.randn(2, 8, device=kernel_target.device)
    compiled, storage = kernel_target.compile(model), model.weight.untyped_storage()
    with torch.no_grad():
        for _ in range(warm_calls):
            compiled(x)
        contents = storage.clone()
        storage.resize_(0)
        for _ in range(3):
            with pytest.raises(VerificationError, match="has no memory"):
                compiled(x)
        storage.resize_(contents.nbytes()).copy_(contents)
        check(compiled, model, lambda step: (x,), atol=1e-4)


@torch.library.custom_op("plain::reload", mutates_args=["x"])
def reload(x: Tensor) -> None:
    """Frees the storage and restores it elsewhere, with other values, as an offloader does."""
    storage = x.untyped_storage()
    if HOST["moves"]:
        nbytes = HOST["nbytes"] = storage.nbytes() or HOST["nbytes"]
        storage.resize_(0)
        HOST["squatters"] += [torch.full_like(x, 777) for _ in range(4)]
        storage.resize_(nbytes)
    x.fill_(HOST["value"])


@pytest.mark.parametrize("moves_at", [range(9), [5]], ids=["always", "once"])
@pytest.mark.parametrize("what", ["activation", "view", "weight"])
def test_a_cut_op_frees_and_restores_its_argument(kernel_target, what, moves_at):
    x = torch.ones(8, 128, device=kernel_target.device)
    weight = torch.nn.Parameter(torch.zeros_like(x), requires_grad=False)

    def fn(x):
        y = weight if what == "weight" else x * 2
        reload(y.view(-1) if what == "view" else y)
        return y * x

    compiled, HOST["squatters"], HOST["nbytes"] = kernel_target.compile(fn, ["plain::reload"]), [], x.nbytes
    for step in range(9):
        HOST["value"], HOST["moves"] = step, step in moves_at
        same(compiled(x), x * step, f"call {step}")
        if what == "weight" and step + 1 in moves_at and step:
            weight.untyped_storage().resize_(0)
    kernel_target.assert_replayed()


def test_a_zero_tensor_gets_its_gradient(target):
    x = torch._efficientzerotensor(5, device=target.device).requires_grad_()
    target.compile(lambda x: x.exp() * 3)(x).sum().backward()
    same(x.grad, torch.full((5,), 3.0, device=target.device))


def test_a_zero_tensor_as_an_input(target):
    compiled = target.compile(lambda x: x.cos() + 1)
    for _ in range(3):
        same(compiled(torch._efficientzerotensor(5, device=target.device)), torch.full((5,), 2.0, device=target.device))


def test_a_function_that_frees_its_input(target):
    def fn(x):
        y = x.sin()
        x.untyped_storage().resize_(0)
        return y

    compiled = target.compile(fn, fullgraph=True)
    for _ in range(3):
        x = torch.randn(6, device=target.device)
        expected = x.sin()
        with pytest.warns(FxpassesWarning, match="resizes a storage"):
            same(compiled(x), expected)
        assert x.untyped_storage().nbytes() == 0
    assert target.count("eager_calls") == {"moved_storage": 3}


def layers(x, weight):
    return (mix((x @ weight.t()).tanh()) @ weight).sin() * weight.t()[:5]


def leaves(device):
    return torch.randn(5, 6, device=device, requires_grad=True), torch.nn.Parameter(torch.randn(6, 6, device=device))


def test_hooks_give_saved_tensors_and_weights_back_in_another_layout(target):
    def flipped(x):
        return x.contiguous() if x.stride(-1) != 1 else x.mT.contiguous().mT

    compiled, (x, weight) = target.compile(layers, MIX, fullgraph=True), leaves(target.device)
    for step in range(2 * CALLS):
        with torch.autograd.graph.saved_tensors_hooks(flipped if step % 4 == 3 else Tensor.detach, lambda x: x):
            result = compiled(x, weight)
        same(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, layers(x, weight))), atol=1e-4)


OFFLOADED = {
    "overlapping": (lambda x: x.flatten()[:39].unfold(0, 20, 1), lambda x, w: (x * w[:, 0]).sin()),
    "permuted": (lambda x: x.transpose(1, 2), lambda x, w: x.sin().transpose(1, 2).reshape(-1, 20) @ w),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", OFFLOADED)
def test_hooks_give_a_view_back_as_a_contiguous_copy(target, kind, dynamic):
    view, fn = OFFLOADED[kind]
    compiled, weight = target.compile(fn, dynamic=dynamic), torch.randn(20, 6, device=target.device).requires_grad_()
    for batch in (2, 2, 2, 7) if dynamic else (2, 2, 2):
        x = view(torch.randn(batch, 3, 4, 5, device=target.device)).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
            result = compiled(x, weight)
        same(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, fn(x, weight))), atol=1e-4)


def test_a_hook_points_a_saved_tensor_at_other_memory(kernel_target):
    compiled, (x, weight) = kernel_target.compile(layers, MIX, fullgraph=True), leaves(kernel_target.device)
    given = {x.data_ptr(), weight.data_ptr()}

    def pack(saved):
        if saved.data_ptr() not in given:
            saved.data = saved.clone()
        return saved

    for _ in range(CALLS):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            inputs = [x, x.detach().flip(0).requires_grad_()]
            results = [compiled(each, weight) for each in inputs]
        for each, result in zip(inputs, results):
            same(*(torch.autograd.grad(y.sum(), (each, weight)) for y in (result, layers(each, weight))), atol=1e-4)


@pytest.mark.filterwarnings("ignore::fxpasses.FxpassesWarning")
def test_gradients_that_are_batched_or_dual(target):
    def fn(x):
        return x.tanh() * x.sum(0)

    def gradients(f):
        y = f(x)
        batched = torch.autograd.grad(y, x, directions, retain_graph=True, is_grads_batched=True)
        with forward_ad.dual_level():
            (dual,) = torch.autograd.grad(y, x, forward_ad.make_dual(*directions), retain_graph=True)
            return batched, tuple(forward_ad.unpack_dual(dual)), torch.autograd.grad(y, x, directions[0])

    compiled = target.compile(fn, fullgraph=True)
    x, directions = torch.randn(3, 4, device=target.device).requires_grad_(), torch.randn(2, 3, 4, device=target.device)
    for _ in range(3):
        same(gradients(compiled), gradients(fn))
    assert target.count("eager_calls") == ({"batched_gradient": 3, "dual_tensor": 3} if target.uses_graphs else {})


def test_a_dual_input_to_a_function_that_was_compiled_outside_a_dual_level(target):
    compiled, (x, tangent) = target.compile(lambda x: x.sin()), torch.randn(2, 5, device=target.device)
    for _ in range(3):
        compiled(x)
    with forward_ad.dual_level(), pytest.warns(FxpassesWarning, match="tangent"):
        compiled(x)
        same(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, tangent))).tangent, x.cos() * tangent)
