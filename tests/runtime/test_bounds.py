"""Recordings are made lazily, stay within their limits, share their memory and give it back."""

import gc
import random
from dataclasses import replace

import pytest
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fxpasses.devices import InterpreterBackend
from fxpasses.executable.helpers import COPY
from fxpasses.executable.plans import KernelLaunch, LaunchPlan
from fxpasses.runtime import KernelCache
from fxpasses.runtime.buffers import BufferPool
from fxpasses.runtime.launching import SizedPlan
from fxpasses.runtime.replay import StageReplayer
from tests.comparing import check, same
from tests.runtime.custom_ops import HOST, MIX, mix, mixed


def call_at(compiled, sizes, device):
    for size in sizes:
        x = torch.randn(size, device=device)
        same(compiled(x), mixed(x), f"size {size}")


def allocated_bytes():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


def reserved_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def test_a_new_size_in_a_known_range_compiles_nothing(kernel_target):
    compiled = kernel_target.compile(mixed, split_ops=MIX, options={"cache": False}, dynamic=True)
    call_at(compiled, [1025, 1025], kernel_target.device)
    before = kernel_target.count("partitions_lowered"), kernel_target.count("kernels_compiled")
    call_at(compiled, [1026, 1500, 1500, 2048, 2048], kernel_target.device)
    assert (kernel_target.count("partitions_lowered"), kernel_target.count("kernels_compiled")) == before


def sorted_and_mixed(x):
    """Its first partition needs a recording for each size."""
    return mix(x.sort().values).tanh()


@pytest.fixture(params=["ranges", "exact sizes"])
def crowded(request, kernel_target):
    """Calls a function for which each size is a key, with room for four, and counts the runs that had no graph."""
    fn, sizes = (mixed, range(2, 400)) if request.param == "ranges" else (sorted_and_mixed, [400])
    compiled = kernel_target.compile(fn, MIX, {"max_recordings": 4, "capture_sizes": list(sizes)}, dynamic=True)

    def call(sizes):
        before = kernel_target.count("uncaptured_runs")
        for x in (torch.randn(size, device=kernel_target.device) for size in sizes):
            same(compiled(x), fn(x))
        return kernel_target.count("uncaptured_runs") - before

    return call


def test_a_cycle_over_more_keys_than_fit_does_not_thrash(kernel_target, crowded):
    sizes = list(range(2, 14))
    crowded(sizes * 2)
    captures = kernel_target.count("captures")
    assert 0 < captures <= 2 * 4
    for seed in range(25):  # long enough for the counts to be halved
        assert crowded(random.Random(seed).sample(sizes, len(sizes)))
    assert kernel_target.count("captures") == captures


def test_a_frequent_key_displaces_a_rare_one(crowded):
    crowded([size for size in range(20, 50) for _ in range(2)])
    crowded([7] * 7)
    assert crowded([7] * 10) == 0


def test_a_frequent_key_displaces_one_of_another_stream(cuda_target):
    compiled = cuda_target.compile(mixed, MIX, {"max_recordings": 1}, dynamic=True)
    call_at(compiled, [4, 4], "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        call_at(compiled, [8] * 10, "cuda")
    assert cuda_target.count("captures") == 4


def test_keys_that_were_frequent_long_ago_give_way(crowded):
    crowded([2, 3, 4, 5] * 30)
    crowded([7] * 70)
    assert crowded([7] * 3) == 0


def test_sizes_past_the_memory_limit_run_uncaptured(kernel_target):
    limit = 4 << 20 if kernel_target.device == "cuda" else 256 << 10  # the interpreter is slow on large tensors
    compiled = kernel_target.compile(mixed, split_ops=MIX, options={"max_recording_bytes": limit}, dynamic=True)
    call_at(compiled, [8, 8], kernel_target.device)
    assert kernel_target.count("captures") == 2
    call_at(compiled, [limit // 4 + 8] * 3, kernel_target.device)
    assert kernel_target.count("captures") == 2

    replays = kernel_target.count("replays")
    call_at(compiled, [8], kernel_target.device)
    assert kernel_target.count("replays") == replays + 2


@torch.library.custom_op("cases::observe", mutates_args=("out",))
def observe(x: Tensor, out: Tensor) -> None:
    """Notes where its arguments live, without keeping them alive."""
    HOST["addresses"].append((x.data_ptr(), out.data_ptr()))
    HOST["storage"] = StorageWeakRef(x.untyped_storage())
    out.copy_(x)


def observed_chain(x):
    for _ in range(12):
        out = torch.empty_like(x)
        observe(x.sin(), out)
        x = out
    return x + 1


def test_partitions_share_buffers_at_addresses_that_stay(kernel_target):
    compiled = kernel_target.compile(observed_chain, split_ops=["cases::observe"], fullgraph=True)
    calls = []
    for _ in range(5):
        x = torch.randn(256, device=kernel_target.device)
        HOST["addresses"] = []
        result = compiled(x)
        calls.append(list(HOST["addresses"]))
        same(result, observed_chain(x))
    assert calls[2] == calls[3] == calls[4]
    assert len({address for pair in calls[4] for address in pair}) <= 6, "24 tensors, of which 3 live at once"
    kernel_target.assert_replayed()


def test_dropping_the_function_frees_its_buffers(kernel_target):
    compiled = kernel_target.compile(observed_chain, split_ops=["cases::observe"], fullgraph=True)
    HOST["addresses"] = []
    for _ in range(3):
        compiled(torch.randn(256, device=kernel_target.device))
    kernel_target.assert_replayed()
    del compiled
    torch.compiler.reset()
    gc.collect()
    gc.collect()  # Python without the GIL needs a second pass
    assert HOST["storage"].expired()


def test_dropping_the_function_frees_gpu_memory(cuda_target):
    x = torch.randn(1 << 24, device="cuda")
    allocated, reserved = allocated_bytes(), reserved_bytes()
    compiled = cuda_target.compile(mixed, split_ops=MIX)
    for _ in range(3):
        compiled(x)
    cuda_target.assert_replayed()
    del compiled
    torch.compiler.reset()
    assert allocated_bytes() - allocated < x.nbytes
    assert reserved_bytes() - reserved < x.nbytes


def test_small_graphs_share_the_pool_of_their_library_calls(cuda_target):
    def pools():
        reserved_bytes()
        return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}

    functions = [lambda x: x.sort().values + 1, lambda x: x.sort(0).values * 2, lambda x: x.topk(3).values - 1]
    compiled, counts = [cuda_target.compile(function) for function in functions], []
    for fast, function in zip(compiled, functions):
        check(fast, function, lambda step: (torch.randn(64, 64, device="cuda"),))
        counts.append(len(pools()))
    assert len(set(counts)) == 1
    x = torch.randn(64, 64, device="cuda")
    same([fast(x) for fast in compiled], [function(x) for function in functions])
    cuda_target.assert_replayed()


def test_sizes_share_gpu_memory(cuda_target):
    def reserved_by(sizes):
        torch.compiler.reset()
        before = reserved_bytes()
        compiled = cuda_target.compile(mixed, split_ops=MIX, dynamic=True)
        call_at(compiled, [size for size in sizes for _ in range(2)], "cuda")
        return reserved_bytes() - before

    sizes = [step << 18 for step in range(1, 21)]
    assert reserved_by(random.Random(0).sample(sizes, len(sizes))) <= 1.5 * reserved_by(sizes[-1:])
    assert cuda_target.count("captures") >= 2 * 6, "there are six octaves"


def test_a_replayed_call_is_one_graph_launch_a_partition(cuda_target):
    """An op that writes into our buffer needs no copy at its boundaries."""
    compiled = cuda_target.compile(observed_chain, split_ops=["cases::observe"], fullgraph=True)
    x = torch.randn(256, device="cuda")
    HOST["addresses"] = []
    for _ in range(3):
        compiled(x)
    with torch.profiler.profile(acc_events=True) as profile:
        compiled(x)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert sum("GraphLaunch" in name for name in names) == 13
    assert names.count("aten::copy_") <= 12 + 2, "the op's own, and the program's input and output"


def test_independent_branches_and_dependent_kernels_keep_their_order(kernel_target):
    """Branches may run side by side and a kernel may start early, but none may read a buffer too soon."""

    def fn(x, weights):
        branches = []
        for weight in weights:
            y = x
            for _ in range(2):
                y = (y @ weight).tanh()
                y = y - y.mean(0)
            branches.append(y)
        return mix(torch.cat(branches, 1)).sum(0), branches[0]

    width = 512 if kernel_target.device == "cuda" else 8
    weights = [torch.randn(width, width, device=kernel_target.device) / width**0.5 for _ in range(4)]
    compiled = kernel_target.compile(fn, split_ops=MIX, fullgraph=True)
    inputs = torch.randn(5, 8, width, device=kernel_target.device)
    same([compiled(x, weights) for x in inputs], [fn(x, weights) for x in inputs], atol=1e-4)
    kernel_target.assert_replayed()


@pytest.mark.parametrize(("beside", "length", "is_one_chain"), [(1, 3, True), (3, 4, False), (3, 100, True)])
def test_a_graph_with_few_branches_becomes_a_chain(beside, length, is_one_chain):
    first = KernelLaunch(COPY, 1, (), (), True, False, ())
    steps = [*[first] * (beside + 1), *(replace(first, after=(beside + i,)) for i in range(length - 1))]
    kernels = KernelCache(InterpreterBackend(), torch.device("cpu"), None)
    assert SizedPlan(LaunchPlan((), (), (), tuple(steps), {}), {}, kernels).scratch().after[1] == [0] * is_one_chain


def test_a_settled_call_takes_no_slow_path(kernel_target, monkeypatch):
    """The routine counts references inline. Were its sum to differ from the buffer's own, every call would renew."""
    compiled = kernel_target.compile(observed_chain, split_ops=["cases::observe"], fullgraph=True)
    x = torch.randn(256, device=kernel_target.device)
    HOST["addresses"] = []
    for _ in range(3):
        compiled(x)
    renewals = []
    monkeypatch.setattr(StageReplayer, "renew", lambda *args: renewals.append(args))
    monkeypatch.setattr(BufferPool, "take", lambda *args: renewals.append(args))
    same(compiled(x), observed_chain(x))
    assert not renewals


@pytest.mark.parametrize("warm_calls", [0, 3])
def test_the_profiler_shows_partitions_by_name(target, warm_calls):
    x = torch.randn(8, device=target.device)
    (plan,) = target.explain(mixed, MIX)(x).plans
    compiled = target.compile(mixed, split_ops=MIX)
    for _ in range(1 + warm_calls):
        compiled(x)
    with torch.profiler.profile(acc_events=True) as profile:
        same(compiled(x), mixed(x))
    assert {partition.name for partition in plan.partitions} <= {event.name for event in profile.events()}
