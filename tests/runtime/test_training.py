"""Forward and backward graphs replay, and gradients and random numbers are right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.comparing import CALLS, EXACT, same, same_grads
from tests.runtime.custom_ops import MIX, Block, mix, mixed


def test_gradients_accumulate(target):
    """Gradients add up over micro-batches, and optimizer steps are seen by later calls."""
    model = Block().to(target.device)
    reference = copy.deepcopy(model)
    compiled = target.compile(model, split_ops=MIX, fullgraph=True)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference)]
    for _ in range(3):
        for _ in range(3):
            x = torch.randn(3, 4, device=target.device)
            compiled(x).square().mean().backward()
            reference(x).square().mean().backward()
            same_grads(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    target.assert_replayed()


def test_two_forwards_before_backward(target):
    """Each forward keeps its own saved activations until its backward runs."""
    model = Block().to(target.device)
    reference = copy.deepcopy(model)
    compiled = target.compile(model, split_ops=MIX, fullgraph=True)
    for _ in range(4):
        a, b = torch.randn(3, 4, device=target.device), torch.randn(3, 4, device=target.device)
        for f in (compiled, reference):
            f.zero_grad()
            first, second = f(a).square().sum(), f(b).exp().sum()
            first.backward()
            second.backward()
        same_grads(model, reference)
    target.assert_replayed()


def test_checkpoint_around_a_split_op(target):
    """A checkpointed region that contains a cut is recomputed from this call's inputs."""

    def fn(block, x):
        return checkpoint(block, x.cos(), use_reentrant=False).square().sum()

    model = Block().to(target.device)
    reference = copy.deepcopy(model)
    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    for _ in range(CALLS):
        x = torch.randn(3, 4, device=target.device)
        model.zero_grad()
        reference.zero_grad()
        actual, expected = compiled(model, x), fn(reference, x)
        same(actual, expected)
        actual.backward()
        expected.backward()
        same_grads(model, reference)
    target.assert_replayed()


def test_autocast_sees_updated_weights(target):
    """Autocast gives eager's dtype and never reuses a cast of old weights."""
    model = Block().to(target.device)
    compiled = target.compile(model, split_ops=MIX, fullgraph=True)
    for step in range(CALLS):
        x = torch.randn(3, 4, device=target.device)
        with torch.no_grad():
            with torch.autocast(target.device, dtype=torch.float16):
                same(compiled(x), model(x), f"call {step}", rtol=1e-2, atol=1e-2)
            model.second.weight.normal_()
    target.assert_replayed()


def test_dropout_draws_fresh_masks(target):
    """Masks have the right rate, are independent between sites and calls, and obey the seed."""

    def fn(x):
        return F.dropout(x, 0.25), F.dropout(mix(x), 0.25)

    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    masks = []
    for _ in range(CALLS):
        x = torch.rand(1024, device=target.device) + 1
        for output, source in zip(compiled(x), (x, mix(x))):
            masks.append(output != 0)
            same(output, source * masks[-1] / 0.75, "kept values")
    for i, mask in enumerate(masks):
        assert abs(mask.float().mean() - 0.75) < 0.08, "wrong keep rate"
        for other in masks[:i]:
            assert abs((mask == other).float().mean() - 0.625) < 0.09, "masks are correlated"

    seeded = []
    for _ in range(2):
        torch.manual_seed(7)
        seeded.append([output.clone() for output in compiled(x)])
    same(*seeded, "two calls with one seed", **EXACT)
    target.assert_replayed()


@pytest.fixture
def twins(target):
    """A compiled block, and an eager one with equal weights."""
    model = Block().to(target.device)
    return target.compile(model, split_ops=MIX, fullgraph=True), copy.deepcopy(model)


def test_both_directions_replay(kernel_target):
    compiled = kernel_target.compile(mixed, split_ops=MIX, fullgraph=True)
    for _ in range(4):
        x = torch.randn(5, device=kernel_target.device, requires_grad=True)
        start = kernel_target.count("replays")
        loss = compiled(x).sum()
        after_forward = kernel_target.count("replays")
        same(torch.autograd.grad(loss, x), torch.autograd.grad(mixed(x).sum(), x))
    assert (after_forward - start, kernel_target.count("replays") - after_forward) == (2, 2)


def test_gradients_survive_later_steps(target, twins):
    inputs = [torch.randn(3, 4, device=target.device, requires_grad=True) for _ in range(CALLS)]
    actual, expected = ([torch.autograd.grad(f(x).sum(), [x, *f.parameters()]) for x in inputs] for f in twins)
    same(actual, expected, "gradients")
    target.assert_replayed()


def test_retain_graph(target, twins):
    """Saved activations outlive their first backward, and a whole step in between."""
    for _ in range(4):
        a, b = torch.randn(2, 3, 4, device=target.device)
        for f in twins:
            f.zero_grad()
            output = f(a)
            output.sum().backward(retain_graph=True)
            f(b).sum().backward(retain_graph=True)
            output.square().sum().backward()
        same_grads(*twins)
    target.assert_replayed()


def test_forward_whose_backward_never_comes(target, twins):
    abandoned = []
    for step in range(8):
        a, b = torch.randn(2, 3, 4, device=target.device)
        outputs = [f(a) for f in twins]
        if step % 2:
            abandoned.append(outputs)
        replays = target.count("replays")
        for f in twins:
            f.zero_grad()
            f(b).square().sum().backward()
        same_grads(*twins)
    same(*zip(*abandoned), "abandoned outputs")
    if target.uses_graphs:
        assert target.count("replays") > replays, "abandoned forwards stopped the replays"


@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.AdamW])
def test_compiled_optimizer_step(target, optimizer_type):
    """Gradients are new tensors on each step, and the step count and the moments advance exactly once."""
    model = nn.Linear(4, 3).to(target.device)
    reference = copy.deepcopy(model)
    optimizer, eager_optimizer = (optimizer_type(m.parameters(), lr=0.05) for m in (model, reference))
    compiled_step = target.compile(lambda: optimizer.step())
    for step in range(CALLS):
        x = torch.randn(5, 4, device=target.device)
        for m, take_step in ((model, compiled_step), (reference, eager_optimizer.step)):
            m.zero_grad()
            m(x).square().sum().backward()
            take_step()
        same(list(model.parameters()), list(reference.parameters()), f"weights after step {step}")
    target.assert_replayed()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_dropout_keeps_its_seed_for_the_backward(cuda_target, dtype):
    """The output is linear in v, so <output, grad> equals <v, v.grad> only if both passes drop the same weights."""

    def fn(q, v):
        return torch.nn.functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    compiled = cuda_target.compile(fn, fullgraph=True)
    for _ in range(CALLS):
        q, v = (torch.randn(2, 2, 32, 64, device="cuda", dtype=dtype, requires_grad=True) for _ in range(2))
        output = compiled(q, v)
        output.backward(output.detach())
        same(output.float().square().sum(), (v.float() * v.grad.float()).sum(), rtol=2e-2)
    cuda_target.assert_replayed()


READS_OF_STATE = {
    "a copy": lambda x, state: x * state.clone(),
    "a sum": lambda x, state: x * (state + 1),
    "a view": lambda x, state: x.view(2, 2) * state.view(2, 2).t().clone(),
    "a gather": lambda x, state: (x - state[x.argsort()]).square(),
}


@pytest.mark.parametrize("needs_gradient", [False, True], ids=["buffer", "activation"])
@pytest.mark.parametrize("name", READS_OF_STATE)
def test_the_backward_sees_state_as_it_was_before_the_forward_updated_it(target, name, needs_gradient):
    def fn(x, state):
        result = READS_OF_STATE[name](x, state)
        state.mul_(2)
        return result.sum()

    def gradients(function):
        x, start = torch.linspace(1, 0, 4, device=target.device), torch.arange(4.0, device=target.device)
        leaves = [leaf.requires_grad_() for leaf in (x, start)[: 1 + needs_gradient]]
        state = start + 1
        return torch.autograd.grad(function(x, state) + function(x, state), leaves), state

    compiled = target.compile(fn, fullgraph=True)
    for _ in range(3):
        same(gradients(compiled), gradients(fn))
    target.assert_replayed()
