"""A call that fails leaves the next one working, and the debugging options do what they say."""

import gc

import pytest
import torch
from torch import Tensor

from fxpasses.errors import FxpassesWarning, VerificationError
from tests.comparing import CALLS, EXACT, LOG, check, same
from tests.runtime.custom_ops import HOST, MIX, drain, mix, mixed, note


@torch.library.custom_op("cases::fragile", mutates_args=())
def fragile(x: Tensor) -> Tensor:
    if error := HOST.pop("error", None):
        raise error
    return x * 3


fragile.register_fake(lambda x: torch.empty_like(x))


@pytest.mark.parametrize("failing_call", [0, 1, 3], ids=["first", "recording", "replay"])
@pytest.mark.parametrize("error_type", [ValueError, torch.OutOfMemoryError])
def test_exception_in_a_cut_op(target, failing_call, error_type):
    def fn(x):
        return fragile(x.cos()).sin() + x

    compiled = target.compile(fn, split_ops=["cases::fragile"], fullgraph=True)
    for step in range(CALLS):
        x = torch.randn(5, device=target.device)
        replays = target.count("replays")
        if step == failing_call:
            HOST["error"] = error_type("planted")
            with pytest.raises(error_type, match="planted"):
                compiled(x)
        else:
            same(compiled(x), fn(x), f"call {step}")
    if target.uses_graphs:
        assert target.count("replays") == replays + 2


@pytest.mark.parametrize("warm_calls", [1, 3], ids=["recording", "replay"])
def test_running_out_of_memory(cuda_target, warm_calls):
    compiled = cuda_target.compile(mixed, split_ops=MIX, fullgraph=True)
    x = torch.randn(1 << 24, device="cuda")
    for _ in range(warm_calls):
        compiled(x)
    torch.cuda.empty_cache()
    # A cap on this process alone: filling the card would starve whatever else runs on it.
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + x.nbytes // 2) / total)
    held = []
    try:
        with pytest.raises(torch.OutOfMemoryError):
            for _ in range(64):
                held.append(compiled(x))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    del held
    check(compiled, mixed, lambda step: (torch.randn_like(x),), calls=3)


@torch.library.custom_op("cases::reads_on_the_host", mutates_args=())
def reads_on_the_host(x: Tensor) -> Tensor:
    return x * x.sum().item()


reads_on_the_host.register_fake(lambda x: torch.empty_like(x))


def test_unnamed_op_that_breaks_capture(cuda_target):
    def fn(count, x):
        count.add_(1)
        return reads_on_the_host(x + count).sin()

    def make_args(step):
        return torch.zeros((), device="cuda"), torch.rand(4, device="cuda")

    with pytest.warns(FxpassesWarning) as caught:
        check(cuda_target.compile(fn, fullgraph=True), fn, make_args, atol=1e-4)
    (message,) = [str(warning.message) for warning in caught if warning.category is FxpassesWarning]
    assert "cases::reads_on_the_host" in message and "split_ops" in message

    # A broken capture can leave the stream and the random generator stuck in capture mode.
    check(cuda_target.compile(mixed, split_ops=MIX), mixed, lambda step: (torch.randn(5, device="cuda"),))
    cuda_target.assert_replayed()


def test_capture_off_runs_the_same_kernels(kernel_target):
    inputs = torch.randn(4, 33, device=kernel_target.device)
    uncaptured = kernel_target.compile(mixed, split_ops=MIX, options={"capture": False})
    results = [uncaptured(x) for x in inputs]
    assert kernel_target.count("captures") == kernel_target.count("replays") == 0
    assert kernel_target.count("uncaptured_runs") == 2 * len(inputs)

    captured = kernel_target.compile(mixed, split_ops=MIX)
    same(results, [captured(x) for x in inputs], **EXACT)
    with_graphs, without = (
        [kernel.source for kernel in kernel_target.explain(mixed, MIX, {"capture": capture})(inputs[0]).kernels]
        for capture in (True, False)
    )
    assert with_graphs and with_graphs == without


def test_verify_repeats_no_side_effect(target):
    def fn(count, level, x):
        count.add_(1)
        note(x * count, "seen")
        taken, _ = drain(level, x.sigmoid())
        return mix(taken) + count

    def make_args(step):
        return [torch.randn(4, device=target.device) for _ in range(3)]

    split_ops = [*MIX, "cases::note", "cases::drain"]
    check(target.compile(fn, split_ops, {"verify": True}, fullgraph=True), fn, make_args)


def test_verify_draws_the_same_random_numbers(kernel_target):
    def fn(x):
        return x + torch.rand_like(x)

    x = torch.zeros(64, device=kernel_target.device)
    draws = []
    for verify in (False, True):
        compiled = kernel_target.compile(fn, options={"verify": verify})
        torch.manual_seed(1)
        draws.append([compiled(x), torch.rand_like(x)])
    same(*draws, **EXACT)


@pytest.mark.filterwarnings("ignore:(?s).*kernel for the same operator")
def test_verify_names_the_first_partition_that_differs(kernel_target):
    """ATen's `cos` is replaced, so that it disagrees with the generated kernels of the second and third partitions."""

    def fn(x):
        return mix(mix(x + 1).cos()).cos()

    x = torch.randn(8, device=kernel_target.device)
    (plan,) = kernel_target.explain(fn, MIX)(x).plans
    second = [partition.name for partition in plan.partitions if partition.capturable][1]
    compiled = kernel_target.compile(fn, MIX, {"verify": True})
    LOG.clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cos", torch.sin, kernel_target.device.upper())
        with pytest.raises(VerificationError, match=second):
            compiled(x)
    assert LOG == ["mix"]


@torch.library.custom_op("failures::traced_as_overlapping", mutates_args=())
def traced_as_overlapping(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


traced_as_overlapping.register_fake(lambda x: x.new_empty_strided((3, 3), (2, 1)))


def test_a_result_is_never_copied_into_a_layout_that_overlaps(kernel_target):
    compiled = kernel_target.compile(lambda x: traced_as_overlapping(x) * 2)
    with pytest.raises(VerificationError, match="elements overlap"):
        compiled(torch.randn(3, 3, device=kernel_target.device))


@pytest.mark.parametrize("error_type", [ValueError, RuntimeError])
def test_exception_in_an_unnamed_op_while_it_is_recorded(kernel_target, error_type):
    def fn(x):
        return fragile(x.cos()).sin()

    compiled, x = kernel_target.compile(fn), torch.randn(5, device=kernel_target.device)
    compiled(x)
    HOST["error"] = error_type("planted")
    with pytest.raises(error_type, match="planted"):
        compiled(x)
    same(compiled(x), fn(x))
    kernel_target.assert_replayed()


def test_library_calls_are_recorded_through_torch_where_its_allocator_needs_that(cuda_target, monkeypatch):
    def fn(x):
        return mix(x.sort().values).topk(3).values + 1

    monkeypatch.setattr("fxpasses.devices.cuda_graphs.allocator_must_know_of_captures", lambda: True)
    compiled = cuda_target.compile(fn, MIX, dynamic=True)
    check(compiled, fn, lambda step: (torch.randn(8 << step // 3, 4096, device="cuda"),), calls=12)
    cuda_target.assert_replayed()


def test_a_pool_outlasts_the_last_launch_of_its_graphs(cuda_target):
    stream, x = torch.cuda.Stream(), torch.randn(1 << 23, device="cuda")  # too much for the pool that graphs share
    compiled, expected = cuda_target.compile(lambda x: x.sort().values + 1), x.sort().values + 1
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            compiled(x)
        torch.cuda._sleep(4_000_000_000)
        result = compiled(x)
    del compiled
    torch.compiler.reset()
    gc.collect()
    assert stream.query(), "the pool was released with a launch still to come"
    same(result, expected)
