"""Inputs that overlap otherwise than in the trace give eager's result."""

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


def floats(device, length=16):
    return torch.arange(float(length), device=device)


def of_two_dtypes(device):
    whole = floats(device, 6)
    return whole, whole.view(torch.int32)


def of_two_storages(device):
    whole = floats(device)
    return whole[:6], torch.from_dlpack(whole[3:9])


def with_a_weight(device):
    weight = torch.nn.Parameter(floats(device, 6), requires_grad=False)
    return weight.data, weight


@pytest.mark.parametrize(
    ("overlapping", "calls_apart"),
    [(of_two_dtypes, 3), (of_two_storages, 3), (of_two_storages, 0), (with_a_weight, 3), (with_a_weight, 0)],
)
def test_every_way_to_share_memory(target, overlapping, calls_apart):
    compiled = target.compile(write_then_read, fullgraph=True)
    for _ in range(calls_apart):
        compiled(overlapping(target.device)[0], overlapping(target.device)[1])
    ours, theirs = overlapping(target.device), overlapping(target.device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxpasses.FxpassesWarning)
        same((compiled(*ours), ours), (write_then_read(*theirs), theirs))


@pytest.mark.parametrize("mode", ["static", "dynamic", "inference"])
def test_inputs_that_were_traced_overlapping_and_then_move(target, mode):
    def call(function, first, second, length=16, apart=False):
        whole = floats(target.device, length)
        other = floats(target.device, length) if apart else whole
        return function(whole[first : first + 6], other[second : second + 6]), whole

    compiled = target.compile(write_then_read, fullgraph=True, dynamic=mode == "dynamic")
    with warnings.catch_warnings(), torch.inference_mode(mode == "inference"):
        warnings.simplefilter("error", fxpasses.FxpassesWarning)
        for _ in range(3):
            same(call(compiled, 0, 3), call(write_then_read, 0, 3))
        warnings.simplefilter("ignore", fxpasses.FxpassesWarning)
        for places in [(0, 2), (1, 4), (3, 0), (0, 8), (0, 3, 9), (0, 3, 16, True)]:
            same(call(compiled, *places), call(write_then_read, *places), str(places))


def test_interleaved_parts_of_one_storage_stay_compiled(kernel_target):
    def call(function):
        whole = floats(kernel_target.device, 24).view(3, 8)
        return function(whole[:, :4], whole[:, 4:]), whole

    compiled = kernel_target.compile(write_then_read, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxpasses.FxpassesWarning)
        for _ in range(3):
            same(call(compiled), call(write_then_read))
    kernel_target.assert_replayed()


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
