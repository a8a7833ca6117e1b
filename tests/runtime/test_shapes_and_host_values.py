"""Sizes and numbers that live on the host are never frozen into a recording."""

import pytest
import torch

from tests.comparing import check
from tests.runtime.custom_ops import MIX, mix


def test_dynamic_sizes_revisited(target):
    """Sizes may change and come back, including sizes used only as numbers after a cut."""

    def fn(x):
        pooled = mix(x.cos()).sum(0)
        return mix(pooled) / x.shape[0] + x.shape[0], x * 2

    rows = (3, 3, 3, 9, 9, 9, 3, 5, 1, 9)
    compiled = target.compile(fn, split_ops=MIX, fullgraph=True, dynamic=True)
    check(compiled, fn, lambda step: (torch.randn(rows[step], 4, device=target.device),), len(rows))
    target.assert_replayed()


def test_item_and_nonzero(target):
    """Scalars and sizes that depend on the data follow the data, down to an empty selection."""

    def fn(x):
        positive = x > 0
        picked = x[positive.nonzero().squeeze(1)]
        return picked * 2, x * positive.sum().item() + picked.sum()

    def make_args(step):
        x = torch.rand(8, device=target.device) + 0.1
        x[(3, 3, 3, 6, 0, 8)[step] :] *= -1
        return (x,)

    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        check(target.compile(fn, fullgraph=True), fn, make_args)
    target.assert_replayed()


def test_cpu_scalar_changes(cuda_target):
    """A zero-dimensional CPU tensor mixed into GPU arithmetic is read on every call."""

    def fn(x, temperature):
        return mix(x / temperature) * (temperature + 1), temperature * 2

    def make_args(step):
        return torch.randn(6, device=cuda_target.device), torch.tensor(0.5 + step)

    check(cuda_target.compile(fn, split_ops=MIX, fullgraph=True), fn, make_args)
    cuda_target.assert_replayed()


def test_empty_and_scalar_tensors(target):
    """Zero-size and zero-dimensional tensors pass through kernels, matmuls and cuts."""

    def fn(empty, x, scalar):
        product = empty @ empty.t() + x
        mixed = mix(empty + 1)
        joined = torch.cat([mixed, x], dim=1)
        return product, mixed, joined, empty.sum(1), empty.mean(1), scalar.sum(0) + 1

    def make_args(step):
        return tuple(torch.randn(shape, device=target.device) for shape in ((3, 0), (3, 3), ()))

    check(target.compile(fn, split_ops=MIX, fullgraph=True), fn, make_args)
    target.assert_replayed()


@pytest.mark.parametrize("numbers", [(2, 3, 3, 3, 5, 3, 7), (0.5, 1.5, 1.5, 1.5, 2.5, 1.5, -1.0)], ids=["int", "float"])
def test_python_numbers_change(target, numbers):
    def fn(x, number):
        return mix(x * number) + number

    def make_args(step):
        return torch.randn(6, device=target.device), numbers[step]

    check(target.compile(fn, split_ops=MIX, fullgraph=True), fn, make_args, len(numbers))
    target.assert_replayed()


def test_cpu_scalar_updated_in_place(target):
    """The same tensor at the same address, as a scheduler keeps its learning rate."""

    def fn(x, rate):
        return mix(x * rate) - rate

    rate = torch.tensor(1.0)
    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    check(compiled, fn, lambda step: (torch.randn(6, device=target.device), rate.fill_(step + 0.5)))
    target.assert_replayed()


def test_a_float_that_tracing_fixes_is_not_taken_from_an_earlier_trace(target):
    def fn(x, scale, count):
        return x[:count] * scale, scale * 2, torch.full((count,), scale, device=x.device)

    check(target.compile(fn), fn, lambda step: (torch.randn(8, device=target.device), 0.5 + step, step + 2))


def test_a_cpu_scalar_fills_a_mask(cuda_target):
    def fn(x, value):
        return x.masked_fill(x > 0, value)

    check(cuda_target.compile(fn), fn, lambda step: (torch.randn(5, 5, device="cuda"), torch.tensor(0.5 + step)))
