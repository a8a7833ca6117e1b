"""A compiled function runs wherever eager does: any thread, stream, device and mode, and inside a capture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.comparing import CALLS, check, same
from tests.runtime.custom_ops import MIX, Block, mixed


def test_threads_call_one_function_at_once(target):
    # Not `fullgraph`: Dynamo sets a process-wide flag around such a call, and racing threads leave it set.
    compiled = target.compile(mixed, split_ops=MIX)
    inputs = torch.randn(4, CALLS, 16, device=target.device)
    compiled(inputs[0, 0])  # compiles; the recording is left for the threads to race over
    barrier = threading.Barrier(len(inputs))

    def work(rows):
        barrier.wait(timeout=60)
        return torch.stack([compiled(x) for x in rows])

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, inputs))
    same(torch.stack(results), mixed(inputs))
    target.assert_replayed()


def test_inference_mode_entered_and_left(target):
    """Buffers made under inference mode may not be written outside it, nor the other way round."""
    model = Block().to(target.device)
    compiled = target.compile(model, split_ops=MIX, fullgraph=True)
    x = torch.randn(3, 4, device=target.device)
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        for _ in range(3):
            x.normal_()
            with mode():
                actual, expected = compiled(x), model(x)
            same(actual, expected)
        assert actual.is_inference() == expected.is_inference()
    target.assert_replayed()


def test_inference_tensors_as_inputs(target):
    compiled = target.compile(mixed, split_ops=MIX, fullgraph=True)
    with torch.inference_mode():
        check(compiled, mixed, lambda step: (torch.randn(5, device=target.device),))
    target.assert_replayed()


def test_runs_on_the_callers_stream(cuda_target):
    """The input arrives late on the caller's stream, so work on any other stream would read zeros."""
    compiled = cuda_target.compile(mixed, split_ops=MIX, fullgraph=True)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for step in range(8):
        source, x = torch.randn(4096, device="cuda"), torch.zeros(4096, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[step // 3 % 2]):
            torch.cuda._sleep(20_000_000)
            result = compiled(x.copy_(source)).clone()
        torch.cuda.synchronize()
        same(result, mixed(source), f"call {step}")
    cuda_target.assert_replayed()


def test_calls_on_two_streams_do_not_share_buffers_unguarded(cuda_target):
    compiled = cuda_target.compile(mixed, split_ops=MIX, fullgraph=True)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = torch.randn(12, 1 << 22, device="cuda")
    for _ in range(3):
        compiled(inputs[0])
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # lets both queues fill, so that they run at the same time
    results = []
    for step, x in enumerate(inputs):
        with torch.cuda.stream(streams[step % 2]):
            results.append(compiled(x))
    torch.cuda.synchronize()
    same(torch.stack(results), mixed(inputs))
    cuda_target.assert_replayed()


def test_runs_on_the_device_of_its_inputs(cuda_target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    compiled = cuda_target.compile(mixed, split_ops=MIX, fullgraph=True)
    check(compiled, mixed, lambda step: (torch.randn(5, device=f"cuda:{1 - step // 4 % 2}"),), calls=12)
    assert torch.cuda.current_device() == 0
    cuda_target.assert_replayed()


@pytest.mark.parametrize("warm_calls", [1, 3])
@torch.no_grad()
def test_inside_the_users_own_capture(cuda_target, warm_calls):
    model = Block().cuda()
    compiled = cuda_target.compile(model, split_ops=MIX, fullgraph=True)
    x = torch.randn(3, 4, device="cuda")
    for _ in range(warm_calls):
        compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compiled(x)
    for _ in range(3):
        x.normal_()
        other = torch.randn_like(x)
        graph.replay()
        same(compiled(other), model(other), "an ordinary call")
        same(output, model(x), "the user's replay")
    cuda_target.assert_replayed()
