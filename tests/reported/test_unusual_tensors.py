"""Assigned `.data`, dual and batched tensors, sizes read from data, complex numbers and the meta device."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn

from tests.comparing import CALLS, check, same
from tests.reported.support import DATA_DEPENDENT, MATMUL, same_state, two_layers, with_gradients


def test_data_assigned_to_a_parameter(target):
    """`weight.data = ...` in a forward is seen by the rest of that call, and by later calls."""
    device = target.device

    class Decaying(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data * 0.5
            return super().forward(x).tanh()

    model = Decaying(4, 3).to(device)
    reference = copy.deepcopy(model)
    compiled = target.compile(model)
    with torch.no_grad():
        for step in range(CALLS):
            x = torch.randn(2, 4, device=device)
            same(compiled(x), reference(x), f"call {step}", **MATMUL)
            same_state(model, reference, f"after call {step}")


def test_data_assigned_to_an_input(target):
    """`x.data = ...` changes the caller's tensor."""

    def fn(x, y):
        x.data = x.sin() + y
        return x * 2

    check(target.compile(fn), fn, lambda step: tuple(torch.randn(3, 4, device=target.device) for _ in range(2)))


def check_tangent(compiled, fn, args, what):
    """The result carries eager's tangent, or the call raises. It never comes back without one."""
    expected = forward_ad.unpack_dual(fn(*args))
    try:
        result = compiled(*args)
    except RuntimeError:
        return
    same(tuple(forward_ad.unpack_dual(result)), tuple(expected), f"{what} (primal, tangent)")


def test_dual_input_keeps_its_tangent(target):
    """A dual tensor that is passed in gives a dual result, or an error."""

    def fn(x):
        return (x.sin() * x).sum(-1)

    compiled = target.compile(fn)
    for step in range(CALLS):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(*torch.randn(2, 3, 4, device=target.device))
            check_tangent(compiled, fn, (x,), f"call {step}")


def test_dual_input_after_plain_inputs(target):
    """The tangent also survives when the function was compiled for tensors without one."""
    device = target.device

    def fn(x, y):
        return x.exp() * y

    compiled = target.compile(fn)
    with forward_ad.dual_level():
        check(compiled, fn, lambda step: tuple(torch.randn(5, device=device) for _ in range(2)))
        x, y, direction = (torch.randn(5, device=device) for _ in range(3))
        check_tangent(compiled, fn, (x, forward_ad.make_dual(y, direction)), "dual call")


def test_vectorized_jacobian(target):
    """`jacobian(vectorize=True)` sends a batch of gradients through the compiled backward."""

    def fn(x):
        return x.tanh() * x.sum()

    def jacobian_of(f):
        return lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)

    compiled = target.compile(fn, fullgraph=True)
    check(jacobian_of(compiled), jacobian_of(fn), lambda step: (torch.randn(4, device=target.device),))


def test_softmax_over_selected_elements(target):
    """Softmax runs over however many elements a mask selects."""
    device = target.device

    def fn(scores, keep):
        return scores[keep].softmax(0)

    def make_args(step):
        return torch.randn(9, device=device), torch.arange(9, device=device) <= (step * 5 + 3) % 9

    with torch._dynamo.config.patch(DATA_DEPENDENT):
        check(target.compile(fn, fullgraph=True), fn, make_args)


@pytest.mark.parametrize("shape", [(), (1,)])  # Dynamo takes a CPU scalar's value as known
def test_log_softmax_over_a_length_read_from_a_tensor(target, shape):
    """A length from `item()` may be the size that `log_softmax` reduces over."""
    device = target.device

    def fn(logits, length):
        n = length.item()
        torch._check(n >= 0)
        torch._check(n <= logits.shape[1])
        return logits[:, :n].log_softmax(-1).sum(-1)

    def args_for(length):
        return torch.randn(3, 8, device=device), torch.full(shape, length, device=device)

    with torch._dynamo.config.patch(DATA_DEPENDENT):
        compiled, empty = target.compile(fn, fullgraph=True), args_for(0)
        check(compiled, fn, lambda step: args_for((5, 2, 8, 7, 1, 5)[step]))
        try:
            torch.compile(fn, backend="aot_eager", fullgraph=True)(*empty)
        except RuntimeError:  # on torch 2.11, Dynamo asserts that a reduced size is not 0
            with pytest.raises(RuntimeError, match=r"(?s)read from data.*compiler.disable.*n = length.item\(\)"):
                compiled(*empty)
        else:
            same(compiled(*empty), fn(*empty))


def test_complex_literal_has_a_backward(target):
    """A function that multiplies by a Python complex number can be differentiated."""

    def fn(z):
        return (z * (0.5 - 2j)).abs()

    def make_args(step):
        return (torch.randn(5, dtype=torch.complex64, device=target.device, requires_grad=True),)

    check(with_gradients(target.compile(fn, fullgraph=True)), with_gradients(fn), make_args)


def test_conjugated_gradient_reaches_the_backward(target):
    """A complex result that the caller conjugates gets a gradient with the conjugate bit, which counts."""
    device = target.device

    def steering(gain, phase):
        return torch.polar(gain.exp(), phase * 3)

    compiled = target.compile(steering)
    for step in range(CALLS):
        leaves = [torch.randn(4, device=device, requires_grad=True) for _ in range(2)]
        signal = torch.randn(4, dtype=torch.complex64, device=device)
        losses = [(f(*leaves).conj() * signal).real.sum() for f in (compiled, steering)]
        same(*[torch.autograd.grad(loss, leaves) for loss in losses], f"step {step} gradient")


def test_meta_tensors_only(target):
    """A model on the meta device gives a meta result of the right shape."""
    model, _ = two_layers("meta")
    compiled = target.compile(model)
    for _ in range(3):
        result = compiled(torch.empty(5, 4, device="meta"))
        assert result.is_meta and result.shape == (5, 3), result


def test_meta_tensor_beside_real_ones(target):
    """Work on a meta tensor does not disturb the real work in the same graph."""

    def fn(outline, x):
        return outline.sum(0) + 1, x.cos() * outline.shape[0]

    def make_args(step):
        return torch.empty(6, 2, device="meta"), torch.randn(4, device=target.device)

    check(target.compile(fn, fullgraph=True), fn, make_args)
