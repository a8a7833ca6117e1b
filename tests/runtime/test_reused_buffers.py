"""An op may return one buffer of its own from every call, however the graph's readers are moved."""

import pytest
import torch

from tests.comparing import CALLS, check, same
from tests.processes import run_python

LIBRARY = torch.library.Library("reusing", "FRAGMENT")
LIBRARY.define("double(Tensor x) -> Tensor")
LIBRARY.define("double_in_a_list(Tensor x) -> (Tensor[], Tensor)")
CUTS = ["reusing::double", "reusing::double_in_a_list"]
BUFFERS = {}


def _double(x):
    buffer = BUFFERS.setdefault((x.shape, x.device), torch.empty_like(x))
    return torch.mul(x.detach(), 2, out=buffer).detach()


LIBRARY.impl("double", _double, "CompositeExplicitAutograd")
LIBRARY.impl("double_in_a_list", lambda x: ([_double(x)], x.sum()), "CompositeExplicitAutograd")
torch.library.register_fake("reusing::double", lambda x: torch.empty_like(x), lib=LIBRARY)
torch.library.register_fake("reusing::double_in_a_list", lambda x: ([torch.empty_like(x)], x.sum()), lib=LIBRARY)
torch.library.register_autograd("reusing::double", lambda ctx, grad: grad * 2, lib=LIBRARY)


def two_call_sites(x, y):
    first = torch.ops.reusing.double(x + 1) + 1
    return first * torch.ops.reusing.double(y * 2)


def two_call_sites_with_lists(x, y):
    first = torch.ops.reusing.double_in_a_list(x + 1)[0][0] + 1
    return first * torch.ops.reusing.double_in_a_list(y * 2)[0][0]


@pytest.mark.parametrize("fn", [two_call_sites, two_call_sites_with_lists])
def test_one_buffer_at_two_call_sites(target, fn):
    compiled = target.compile(fn, split_ops=CUTS, fullgraph=True)
    check(compiled, fn, lambda step: tuple(torch.randn(4, 6, device=target.device) for _ in range(2)))
    target.assert_replayed()


def test_the_backward_does_not_recompute_from_an_overwritten_buffer(target):
    def fn(x):
        return (torch.ops.reusing.double(x) + 1).sin().sum()

    compiled = target.compile(fn, split_ops=CUTS, fullgraph=True)
    for _ in range(CALLS):
        inputs = [torch.randn(4, 6, device=target.device, requires_grad=True) for _ in range(2)]
        same(*[torch.autograd.grad(sum(map(f, inputs)), inputs) for f in (compiled, fn)])


FIRST_COMPILATION = f"""
import torch, fxpasses
from tests.runtime.test_reused_buffers import two_call_sites as fn

torch.manual_seed(0)
x, y = torch.randn(4, 6), torch.randn(4, 6)
torch.testing.assert_close(torch.compile(fn, backend="fxpasses", options={{"split_ops": {CUTS}}})(x, y), fn(x, y))
"""


@pytest.mark.slow
def test_a_process_that_first_imports_the_runtime_while_compiling():
    run_python("-c", FIRST_COMPILATION)


LIBRARY.define("pair(Tensor x) -> (Tensor, Tensor)")
torch.library.register_fake("reusing::pair", lambda x: (torch.empty_like(x), torch.empty_like(x)), lib=LIBRARY)
LIBRARY.impl("pair", lambda x: (x * 2, x * 3), "CompositeExplicitAutograd")


def test_fresh_results_are_not_copied(target):
    def fn(x, y):
        first = torch.mul(*torch.ops.reusing.pair(x + 1))
        return first + torch.mul(*torch.ops.reusing.pair(y * 2))

    compiled = target.compile(fn, split_ops=["reusing::pair"], fullgraph=True)
    args = [torch.randn(6, device=target.device) for _ in range(2)]
    check(compiled, fn, lambda step: args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*args)
    assert "aten::clone" not in {event.name for event in profile.events()}


def test_one_buffer_at_two_call_sites_that_are_not_cuts(kernel_target):
    compiled = kernel_target.compile(two_call_sites, fullgraph=True)
    check(compiled, two_call_sites, lambda step: [torch.randn(6, device=kernel_target.device) for _ in range(2)])
    kernel_target.assert_replayed()
