"""One recording serves a range of sizes, and the result is exact."""

import copy
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxpasses
from benchmarks.workloads import Decoder
from fxpasses.executable.definition import Symbol
from fxpasses.runtime.ranges import octave
from tests.comparing import same, same_grads
from tests.runtime.custom_ops import HOST, MIX, Block, add_square, mix, mixed, remember

LIBRARY = {"templates": ["aten"]}


def rows(count, *shape, device="cpu", dtype=None):
    x = torch.randn(count, *shape, device=device, dtype=dtype)
    torch._dynamo.mark_dynamic(x, 0)
    return x


def compare(target, poison, fn, sizes, *shape, options=None, dtype=None, **tolerance):
    compiled = target.compile(fn, MIX, options, fullgraph=True)
    for size in sizes:
        x = poison.guarded(rows(size, *shape, device=target.device, dtype=dtype))
        torch._dynamo.mark_dynamic(x, 0)
        poison.spread()
        same(compiled(x), fn(x), f"size {size}", **tolerance)
        poison.check_guards()


def test_octaves():
    free, bounded = (Symbol("s", 0, "value", 0, 2, high, 5, True) for high in (None, 100))
    assert [octave(size, free, None) for size in (2, 3, 4, 5, 129)] == [(2, 2), (3, 4), (3, 4), (5, 8), (129, 256)]
    assert [octave(size, replace(free, low=None), None) for size in (-8, -5, -1, 0)] == [
        (-8, -5),
        (-8, -5),
        (-1, -1),
        (0, 0),
    ]
    assert octave(70, bounded, None) == (65, 100)
    assert [octave(size, free, (6, 20)) for size in (6, 7, 21, 33)] == [(2, 6), (7, 20), (21, 32), (33, 64)]


def test_a_range_is_recorded_on_its_second_call(kernel_target):
    compiled, captures = kernel_target.compile(mixed, MIX), []
    for size in (5, 7, 6, 9, 8, 16, 5, 12):
        x = rows(size, device=kernel_target.device)
        same(compiled(x), mixed(x))
        captures.append(kernel_target.count("captures"))
    assert captures == [0, 2, 2, 2, 2, 4, 4, 4]
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 2, "new_sizes": 2}


def test_reductions_over_the_symbolic_size_never_see_padding(kernel_target, poison):
    def fn(x):
        y = mix(x * 2)
        return y.mean(0), y.softmax(0), y.amin(0), y.var(0), y.cumsum(0), y.argmax(0), y.flip(0), y[-1] / len(y)

    compare(kernel_target, poison, fn, [16, 15, 9, 12, 16], 6)
    assert kernel_target.count("captures") == 2


def test_cut_ops_get_the_exact_size_and_may_keep_it(kernel_target):
    compiled, HOST["seen"] = kernel_target.compile(lambda x: remember(x + 1) * 2, ["cases::remember"]), []
    inputs = [rows(size, 3, device=kernel_target.device) for size in (9, 16, 10, 13, 9)]
    same([compiled(x) for x in inputs], [(x + 1) * 4 for x in inputs])
    same(HOST["seen"], [x + 1 for x in inputs])
    assert kernel_target.count("captures") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_librarys_products_run_on_padded_rows(kernel_target, poison, dtype):
    """The first reads the caller's tensor, the second a cut op's result, and the last writes an output."""
    weight, bias = (torch.randn(shape, device=kernel_target.device, dtype=dtype) / 4 for shape in [(16, 16), (16,)])

    def fn(x):
        return F.linear(mix(x @ weight) @ weight, weight, bias)

    tolerance = {"atol": 0.05, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    compare(kernel_target, poison, fn, [17, 31, 32, 18, 25], 16, options=LIBRARY, dtype=dtype, **tolerance)
    assert kernel_target.count("captures") == 2


def test_ranges_are_finer_where_padding_would_be_much_work(kernel_target, poison):
    weight = torch.randn(4, 4, device=kernel_target.device)
    sizes = 512, 449, 448, 385, 384, 321, 320, 257, 256, 193, 192, 129, 128, 65
    compare(kernel_target, poison, lambda x: x @ weight, sizes, 4, options=LIBRARY)
    assert kernel_target.count("captures") == kernel_target.count("uncaptured_runs") == 7


ROW_WISE = {
    "attention": (lambda x: F.scaled_dot_product_attention(x * 2, x, x.cos()) + 1, (2, 8, 16)),
    "convolution": (lambda x: F.conv2d(x, x.new_ones(4, 2, 3, 3).cumsum(0) / 8, padding=1).relu(), (2, 8, 8)),
    "wide convolution": (lambda x: F.conv2d(x, x.new_ones(2, 2, 11, 11) / 64, padding=5), (2, 16, 16)),
    "sort": (lambda x: (x * 2).sort(-1), (12,)),
    "topk": (lambda x: x.topk(3).values + 1, (12,)),
}


@pytest.mark.parametrize("name", ROW_WISE)
@torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
def test_other_calls_that_keep_rows_apart(kernel_target, poison, name):
    fn, shape = ROW_WISE[name]
    compare(kernel_target, poison, fn, [13, 13, 14, 13, 14], *shape, atol=1e-3)
    assert (kernel_target.count("captures"), kernel_target.count("uncaptured_runs")) == (1, 1)


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_trains_on_a_padded_batch(cuda_target, poison, kernel):
    def fn(x):
        return F.scaled_dot_product_attention(x * 2, x.sin(), x.cos(), is_causal=True) + 1

    compiled = cuda_target.compile(fn, fullgraph=True)
    for size in (13, 13, 14, 13):
        x = rows(size, 2, 64, 64, device="cuda", dtype=torch.float16).requires_grad_()
        poison.spread()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            results = compiled(x), fn(x)
            ours, theirs = ((y, *torch.autograd.grad(y, x, torch.ones_like(y))) for y in results)
        same(ours, theirs, atol=3e-2, rtol=3e-2)
    assert cuda_target.count("uncaptured_runs") == 2


def test_calls_beside_a_padded_one_run_once(kernel_target):
    weight = torch.randn(8, 8, device=kernel_target.device)

    def fn(x, total):
        y = (x @ weight).softmax(1)
        add_square(y[0], total)
        return y + 1, torch.multinomial(y[1], 2, replacement=True)

    def make_args(step):
        return rows(9 + step, 8, device=kernel_target.device), torch.zeros(8, device=kernel_target.device)

    compiled = kernel_target.compile(fn, options=LIBRARY)
    for step in range(4):
        runs = []
        for f in (compiled, fn):
            torch.manual_seed(step)
            runs.append((f(*(args := make_args(step))), args, torch.rand(2, device=kernel_target.device)))
        same(*runs)
    assert kernel_target.count("replays") == 3


@pytest.mark.parametrize("others", [(5, 7), (12,)], ids=["symbolic", "static"])
def test_rows_that_only_a_guard_makes_equal_are_not_padded(kernel_target, others):
    def fn(a, b, weight, *biases):
        return torch.addmm(torch.cat(biases), torch.cat([a, b]), weight) + 1

    make = partial(rows, device=kernel_target.device)
    biases = [make(n, 8) if len(others) > 1 else make(n, 8).clone() for n in others]
    args = make(9, 8), make(3, 8), make(8, 8).clone(), *biases
    compiled = kernel_target.compile(fn, options=LIBRARY)
    same([compiled(*args) for _ in range(3)], [fn(*args)] * 3)
    kernel_target.assert_replayed()


def test_negative_ints_have_ranges_too(kernel_target):
    compiled, x = kernel_target.compile(lambda x, k: x[k:] * 2, dynamic=True), torch.randn(40, 4)
    for k in range(-17, -33, -1):
        same(compiled(x.to(kernel_target.device), k).cpu(), x[k:] * 2)
    assert kernel_target.count("uncaptured_runs") == kernel_target.count("captures") == 1


def test_a_size_that_fits_where_its_range_does_not(kernel_target):
    compiled = kernel_target.compile(mixed, MIX, {"max_recording_bytes": 40 * 64 * 4})
    for size in (33, 33, 33, 33, 60, 60, 60):
        same(compiled(x := rows(size, 64, device=kernel_target.device)), mixed(x))
    assert kernel_target.count("replays") == 2 * 2 and kernel_target.count("uncaptured_reasons")["max_recording_bytes"]


def sorts_rows(x):
    return mix(x.sin()).sort(0).values * 2


def test_a_call_that_mixes_rows_keeps_only_its_own_partition_exact(kernel_target, poison):
    compare(kernel_target, poison, sorts_rows, [9, 10, 11, 10, 9, 10, 12], 3)
    assert kernel_target.count("captures") == 1 + 2
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 2, "new_sizes": 3}
    report = kernel_target.explain(sorts_rows, MIX)(rows(9, 3, device=kernel_target.device))
    assert "aten::sort.default cannot be padded along a symbolic size" in str(report)


def test_exact_stages_hear_of_buffers_that_moved_meanwhile(kernel_target):
    def fn(x):
        return remember(x.sort(0).values + 1).sin()

    compiled = kernel_target.compile(fn, ["cases::remember"])
    for size, keeps in [(9, 0), (9, 0), (10, 0), (10, 1), (10, 1), (9, 0), (10, 0), (9, 1), (10, 0), (9, 0)]:
        x, HOST["seen"] = rows(size, device=kernel_target.device), HOST["seen"] if keeps else []
        same(compiled(x), (2 * x.sort(0).values + 2).sin())


def test_random_ops_draw_what_they_would_have_at_the_exact_size(kernel_target):
    def fn(x):
        return mix(x + 1) + torch.rand_like(x)

    compiled = kernel_target.compile(fn, MIX)
    for step, size in enumerate((9, 10, 9, 10, 11, 9, 10)):
        x, results = rows(size, 5, device=kernel_target.device), []
        for f in (compiled, fn):
            torch.manual_seed(step)
            results.append((f(x), torch.rand(2, device=x.device)))
        same(*results)
    kernel_target.assert_replayed()


def test_a_position_makes_no_new_recording(kernel_target):
    def step(x, cache, angles, position):
        turn = angles[position]  # a view at a changing offset, which both partitions read
        cache[position] = x * turn
        seen = torch.arange(len(cache), device=x.device) <= position
        return mix((cache * seen[:, None]).sum(0)) * turn + cache[: position + 1].mean(0) + position / 8

    x, angles = torch.randn(8, device=kernel_target.device), torch.randn(200, 8, device=kernel_target.device)
    ours, theirs = (torch.zeros(200, 8, device=kernel_target.device) for _ in range(2))
    compiled = kernel_target.compile(step, MIX, fullgraph=True)
    for position in [2, 3, 4, *range(5, 190, 7)]:  # Dynamo makes it symbolic on the second call
        same(compiled(x, ours, angles, position), step(x, theirs, angles, position), atol=1e-4)
    same(ours, theirs)
    assert (kernel_target.count("captures"), kernel_target.count("uncaptured_runs")) == (2, 4)


SHRINKING = {
    "what is left": lambda x: x.new_ones(40 - len(x), 4).cumsum(0) + x.sum(),
    "a remainder": lambda x: torch.cat([x, x.new_ones(-len(x) % 5 + 2, 4)]) * 2,
    "rows after the middle": lambda x: mix(x + 1)[len(x) // 2 :] * 2,
    "views across a cut": lambda x: [(half := (x * 3)[len(x) // 2 :]) + mix(half * 2), half.sum(0)],
}


@pytest.mark.parametrize("name", SHRINKING)
def test_sizes_that_do_not_grow_with_the_symbol(kernel_target, poison, name):
    compare(kernel_target, poison, SHRINKING[name], [33, 34, 38, 33, 17, 32, *range(18, 26), 20, 21, 37], 4)
    kernel_target.assert_replayed()


def test_a_tensor_that_is_empty_at_the_ranges_edge(kernel_target):
    def fn(x, drop):
        return mix(x[: len(x) - drop] + 1) * 2

    compiled = kernel_target.compile(fn, MIX, dynamic=True)
    for size, drop in [(8, 3), (8, 4), (7, 5), (6, 6), (6, 6), (6, 6), (8, 5), (8, 2), (5, 4)]:
        x = torch.randn(size, 4, device=kernel_target.device)
        same(compiled(x, drop), fn(x, drop))


def test_each_range_gets_its_own_templates(kernel_target):
    weight = torch.randn(16, 4096, device=kernel_target.device, dtype=torch.float16) / 64
    seen = []

    def noting(problem, target):
        seen.append((problem.m, problem.symbolic))
        yield {"k_split": 4, "block_k": 256}

    compiled = kernel_target.compile(lambda x: F.linear(x, weight))
    inputs = [rows(size, 4096, device=kernel_target.device, dtype=torch.float16) for size in (3, 20, 4, 30)]
    with fxpasses.override_heuristic("decompose_k", noting):
        compiled(inputs[0])
    same([compiled(x) for x in inputs], [F.linear(x, weight) for x in inputs], atol=1e-2, rtol=1e-2)
    assert seen == [(4, {"m"}), (32, {"m"})], "a later range keeps the heuristics that its graph was compiled under"


def test_a_report_is_of_the_calls_own_range(kernel_target):
    weight = torch.randn(16, 16, device=kernel_target.device)
    reports = [kernel_target.explain(torch.mm)(rows(size, 16, device=kernel_target.device), weight) for size in (5, 50)]
    assert [report.products[0].product for report in reports] == ["mm float32 8x16x16", "mm float32 64x16x16"]


def test_a_table_has_entries_for_each_range_and_one_may_serve_them_all(kernel_target, tmp_path):
    table, weight = tmp_path / "table.json", torch.randn(16, 16, device=kernel_target.device)

    def product(size, **options):
        explain = kernel_target.explain(torch.mm, options={"lookup_table": table, **options})
        return explain(rows(size, 16, device=kernel_target.device), weight).products[0]

    assert [product(size, autotune=True).origin for size in (5, 7, 9)] == ["autotune", "table", "autotune"]
    assert "fused=none at m=8" in table.read_text() and product(20).origin == "heuristic"
    table.write_text(table.read_text().replace(" at m=8", ""))
    assert product(20).origin == "table"


def test_a_graph_from_the_cache_compiles_new_ranges(kernel_target):
    def run(sizes):
        torch.compiler.reset()
        compiled, before = kernel_target.compile(fn), fxpasses.stats()
        for x in (rows(size, 24, device=kernel_target.device) for size in sizes):
            same(compiled(x, weight), fn(x, weight), atol=1e-4)
        return fxpasses.stats().partitions_lowered - before.partitions_lowered

    def fn(x, weight):
        return (x @ weight).tanh().sum(0) * 0.37

    weight = torch.randn(24, 24, device=kernel_target.device)
    assert [run([5]), run([5, 40, 41]), run([5, 40, 41])] == [1, 1, 0]
    assert kernel_target.count("cache_hits") == 2


@pytest.mark.slow
@pytest.mark.parametrize("order", ["shuffled", "rising", "in cycles"])
def test_a_decoder_at_every_batch_size(kernel_target, order):
    """The interpreter is slow, so there the decoder is small, and takes only some of the calls."""
    on_gpu, rng = kernel_target.device == "cuda", random.Random(0)
    shape = {"width": 1024, "hidden": 4096, "heads": 16} if on_gpu else {"width": 16, "hidden": 16, "heads": 1}
    model = Decoder(256, layers=2 if on_gpu else 1, vocab=32, kv_heads=1, **shape)
    model = model.to(kernel_target.device, torch.float16 if on_gpu else torch.float32).requires_grad_(False)
    sizes = {
        "shuffled": [rng.randint(1, 256) for _ in range(1000)],
        "rising": [rng.randint(1, min(2 + call // 3, 256)) for call in range(1000)],
        "in cycles": [call % 256 + 1 for call in range(1000)],
    }[order][:: 1 if on_gpu else 83]
    compiled = kernel_target.compile(model, ["bench::attention"], fullgraph=True)
    for size in sizes:
        tokens = torch.randint(32, (size,), device=kernel_target.device)
        same(compiled(tokens, tokens + 1), model(tokens, tokens + 1), f"size {size}", atol=2e-2, rtol=2e-2)
    partitions = len(model.layers) + 1
    assert kernel_target.count("captures") <= 20 * partitions >= kernel_target.count("uncaptured_runs")


@pytest.mark.parametrize("options", [{}, LIBRARY], ids=["templates", "library"])
def test_training(kernel_target, options):
    reference = Block().to(kernel_target.device)
    model = copy.deepcopy(reference)
    compiled = kernel_target.compile(model, MIX, options, fullgraph=True)
    for size in (9, 10, 16, 11, 12, 9, 13):
        x = rows(size, 4, device=kernel_target.device)
        for f, owner in ((compiled, model), (reference, reference)):
            owner.zero_grad()
            f(x).square().mean().backward()
        same_grads(model, reference)
    # A weight's gradient sums over the rows, which the library must not be given padded.
    assert kernel_target.count("uncaptured_runs") == (4 + 2 * 5 if options else 4)


def test_capture_sizes_sets_the_tops(kernel_target, poison):
    compare(kernel_target, poison, mixed, [3, 40, 20, 41, 100, 70, 101, 101], options={"capture_sizes": [100, 40]})
    assert kernel_target.count("captures") == 4
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 2, "new_sizes": 2, "capture_sizes": 4}


@pytest.mark.parametrize("sizes", [[], 8, "8,16", [0, 8], [-1], [8.0], [True], [[8]], {8: 1}, [None]])
def test_bad_capture_sizes(sizes):
    with pytest.raises(fxpasses.OptionError, match="capture_sizes must be a list of one or more whole numbers"):
        fxpasses.explain(mixed, options={"capture_sizes": sizes})(torch.ones(2))


def test_growing_memory_makes_no_kernel_be_recorded_again(kernel_target, monkeypatch):
    monkeypatch.setattr("fxpasses.runtime.streams._OUTGROWN_BYTES", 0)

    def fn(x):
        y = x.sin()
        return mix(y - y.mean(0)) * y.softmax(1)

    compiled = kernel_target.compile(fn, MIX)
    for size in (7, 8, 15, 16, 6, 60, 61, 5, 14, 62):
        x = rows(size, 32, device=kernel_target.device)
        same(compiled(x), fn(x))
    assert kernel_target.count("captures") == 3 * 2


@pytest.mark.parametrize("trains", [False, True])
def test_the_graph_after_a_break_is_symbolic_from_the_start(target, trains):
    first, second = target.compile(mixed, MIX), target.compile(lambda y: y.cos(), fullgraph=True)
    for call, size in enumerate((5, 6, 7, 9)):
        with torch.set_grad_enabled(trains), torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            x = rows(size, device=target.device).requires_grad_(trains)
            same(second(first(x)), mixed(x).cos())
