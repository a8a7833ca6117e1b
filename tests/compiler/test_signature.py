"""Sizes that are no plain polynomials of the inputs' own."""

import math

import pytest
import torch

from tests.comparing import same


def test_a_jagged_input(target):
    def fn(x):
        return x.values().sin() + 1

    for lengths in ([5, 3], [2, 4, 1]):
        x = torch.nested.nested_tensor([torch.randn(n, 4) for n in lengths], layout=torch.jagged, device=target.device)
        same(target.compile(fn)(x), fn(x))


@pytest.mark.parametrize("verify", [False, True])
def test_the_root_of_a_size(target, verify):
    def fn(x):
        side = int(math.sqrt(x.shape[0]))
        return x.reshape(side, side, 4).sin().sum(0) / math.sqrt(x.shape[0])

    compiled = target.compile(fn, options={"verify": verify}, dynamic=True)
    for rows in (25, 36, 25, 25):
        x = torch.randn(rows, 4, device=target.device, requires_grad=True)
        same(*[(y, torch.autograd.grad(y.sum(), x)) for y in (compiled(x), fn(x))])
