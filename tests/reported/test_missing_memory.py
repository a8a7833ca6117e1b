"""Storages that are freed or moved, and tensors that have none."""

import torch

from tests.comparing import CALLS, check, same
from tests.reported.support import MATMUL, same_state, two_layers


def test_gradient_storage_is_freed_and_restored(target):
    """Gradients are right after earlier ones had their storage resized to nothing and back."""
    device = target.device
    model, reference = two_layers(device)
    compiled, bystanders = target.compile(model, fullgraph=True), []
    for step in range(CALLS):
        x = torch.randn(5, 4, device=device)
        for f in (compiled, reference):
            f(x).square().sum().backward()
        same_state(model, reference, f"step {step}", **MATMUL)
        assert all(x.eq(7).all() for x in bystanders), f"step {step} wrote to another tensor"
        for p in model.parameters():
            nbytes = p.grad.untyped_storage().nbytes()
            p.grad.untyped_storage().resize_(0)
            bystanders.append(torch.full((nbytes,), 7, dtype=torch.uint8, device=device))
            p.grad.untyped_storage().resize_(nbytes)
        model.zero_grad()
        reference.zero_grad()


def test_saved_activations_are_offloaded(target):
    """Saved-tensor hooks may free an activation's storage, and fill it again for the backward."""
    device = target.device

    def fn(x, w):
        return ((x @ w).tanh() @ w).sin().sum(0)

    compiled, bystanders = target.compile(fn, fullgraph=True), []
    for step in range(CALLS):
        x, w = torch.randn(5, 4, device=device), torch.randn(4, 4, device=device, requires_grad=True)
        expected = torch.autograd.grad(fn(x, w).sum(), w)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, to=saved: to.append(t.detach()) or to[-1], lambda t: t):
            result = compiled(x, w)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in saved}
        for storage in [s for address, s in storages.items() if address not in (x.data_ptr(), w.data_ptr())]:
            contents = storage.clone()
            storage.resize_(0)
            bystanders.append(torch.full((contents.nbytes(),), 7, dtype=torch.uint8, device=device))
            storage.resize_(contents.nbytes()).copy_(contents)
            del storage
        del storages
        same(torch.autograd.grad(result.sum(), w), expected, f"step {step}", **MATMUL)
        assert all(x.eq(7).all() for x in bystanders), f"step {step} wrote to another tensor"
        saved.clear()


def test_zero_tensor_as_a_gradient(target):
    """The gradient of `sgn` is a zero tensor with no memory. A compiled backward reads it as zeros."""

    def fn(x):
        return x.sin() * x

    def gradient_through_sgn(f):
        return lambda x: torch.autograd.grad(f(x).sgn().sum(), x)[0] + torch.zeros_like(x)

    def make_args(step):
        return (torch.randn(6, device=target.device, requires_grad=True),)

    check(gradient_through_sgn(target.compile(fn, fullgraph=True)), gradient_through_sgn(fn), make_args)


def test_input_with_freed_storage(target):
    """An input whose storage was resized to nothing raises an error, and the next call works."""
    device = target.device

    def fn(x):
        return x[1:].cos() + 1

    compiled = target.compile(fn, fullgraph=True)
    check(compiled, fn, lambda step: (torch.randn(4, 4, device=device),))
    freed = torch.randn(4, 4, device=device)
    freed.untyped_storage().resize_(0)
    try:
        compiled(freed)
    except RuntimeError:
        pass
    else:
        raise AssertionError("a tensor with no memory was read")
    check(compiled, fn, lambda step: (torch.randn(4, 4, device=device),))
