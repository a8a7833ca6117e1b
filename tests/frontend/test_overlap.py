"""Inputs that come to overlap after tracing give eager's result."""

import warnings

import pytest
import torch

import fxpasses
from tests.comparing import same


def write_then_read(written, read):
    before = read * 2
    written.add_(1)
    return before + read.flip(0)


def call_on_slices(function, device, first, second):
    whole = torch.arange(12.0, device=device)
    return function(whole[first], whole[second]), whole


@pytest.mark.parametrize("reloaded", [False, True], ids=["traced", "from the cache"])
def test_inputs_that_come_to_overlap(target, reloaded):
    for _ in range(1 + reloaded):
        torch.compiler.reset()
        compiled = target.compile(write_then_read, fullgraph=True)
        for _ in range(3):
            compiled(torch.zeros(6, device=target.device), torch.ones(6, device=target.device))
    for slices in [(slice(0, 6), slice(3, 9)), (slice(0, 6), slice(0, 6))]:
        with pytest.warns(fxpasses.FxpassesWarning, match="overlaps another"):
            actual = call_on_slices(compiled, target.device, *slices)
        same(actual, call_on_slices(write_then_read, target.device, *slices))


def test_parts_of_one_storage_that_come_to_overlap(target):
    compiled = target.compile(write_then_read, fullgraph=True)
    for _ in range(2):
        call_on_slices(compiled, target.device, slice(0, 6), slice(6, 12))
    overlapping = target.device, slice(0, 6), slice(3, 9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxpasses.FxpassesWarning)  # some versions of torch trace again instead
        same(call_on_slices(compiled, *overlapping), call_on_slices(write_then_read, *overlapping))


def test_separate_parts_of_one_storage_stay_compiled(kernel_target):
    compiled = kernel_target.compile(write_then_read, fullgraph=True)
    compiled(torch.zeros(6, device=kernel_target.device), torch.ones(6, device=kernel_target.device))
    halves = kernel_target.device, slice(0, 6), slice(6, 12)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxpasses.FxpassesWarning)
        for _ in range(3):
            same(call_on_slices(compiled, *halves), call_on_slices(write_then_read, *halves))
    kernel_target.assert_replayed()


def test_gradients_of_a_call_whose_inputs_come_to_overlap():
    def function(written, read, weight):
        written.add_(1)
        return (read * weight).sum()

    compiled = torch.compile(function, backend="fxpasses", fullgraph=True)
    weight, whole = torch.ones(4, requires_grad=True), torch.zeros(6)
    compiled(torch.zeros(4), torch.zeros(4), weight)
    with pytest.warns(fxpasses.FxpassesWarning):
        compiled(whole[:4], whole[2:], weight).backward()
    assert weight.grad.tolist() == [1, 1, 0, 0]
