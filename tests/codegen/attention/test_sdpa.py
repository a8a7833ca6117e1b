"""`scaled_dot_product_attention`, and attention that is written out, as generated kernels."""

import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fxpasses
from tests.codegen.attention.reference import assert_as_close, exact, operands, templates
from tests.comparing import same

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
ROUGH = {"rtol": 2e-2, "atol": 2e-2}
OURS = {"templates": ["online_softmax"]}


def sdpa(q, k, v, mask=None, **more):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **more)


def window(keys, first, last):
    at = torch.arange(keys, device=first.device)
    return (at >= first[:, None, None, None]) & (at <= last[:, None, None, None])


def between(first, last, b, h, i, j):
    return (j >= first[b]) & (j <= last[b])


def additive(mask, hidden, dtype):
    return torch.zeros((), dtype=dtype, device=mask.device).where(mask, hidden)


@pytest.mark.parametrize("form", ["formula", "stored", "stored additive", "lowest number"])
def test_decoding_reads_no_hidden_block(kernel_target, form):
    device, keys = kernel_target.device, 640
    q, k, v = operands(device, torch.bfloat16, 2, 4, 2, 1, keys, 32)
    make = {
        "stored additive": lambda *ends: additive(window(keys, *ends), -math.inf, q.dtype),
        "lowest number": lambda *ends: additive(window(keys, *ends), torch.finfo(q.dtype).min, q.dtype),
    }.get(form, lambda *ends: window(keys, *ends))
    is_stored = form.startswith("stored")

    def fn(q, k, v, *given):
        return sdpa(q, k, v, *(given if is_stored else [make(*given)]))

    compiled = kernel_target.compile(fn, fullgraph=True)
    for first, last in [((0, 0), (5, 200)), ((0, 130), (639, 191)), ((3, 0), (64, 63)), ((0, 300), (0, 500))]:
        first, last = torch.tensor([first, last], device=device)
        given = [make(first, last)] if is_stored else [first, last]
        truth, _ = exact(*(x.double() for x in (q, k, v)), mask_mod=partial(between, first, last))
        unread = ~window(keys, first // 128 * 128, last // 128 * 128 + 127).mT
        poisoned = [x.masked_fill(unread, math.nan) for x in (k, v)]
        assert_as_close(compiled(q, *poisoned, *given), fn(q, k, v, *given), truth)
    report = kernel_target.explain(fn)(q, k, v, *given)
    assert templates(report) == ["split_keys"] and not report.library_calls
    assert len(report.kernels) == 2, "the mask's formula is folded in"


@pytest.mark.parametrize("template", ["online_softmax", "split_keys"])
@pytest.mark.parametrize("hidden", [False, -math.inf, -1e9, "lowest"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_with_nothing_to_see_is_as_in_eager(kernel_target, template, hidden, dtype):
    device, keys = kernel_target.device, 320
    q, k, v = operands(device, dtype, 2, 2, 2, 1, keys, 16)
    first, last = torch.tensor([[100, 1], [150, 0]], device=device)
    mask = window(keys, first, last)
    if hidden is not False:
        mask = additive(mask, torch.finfo(dtype).min if hidden == "lowest" else hidden, dtype)
    v = v + 1  # so that their mean is far from zero
    same(kernel_target.compile(sdpa, options={"templates": [template]})(q, k, v, mask), sdpa(q, k, v, mask), **ROUGH)


@pytest.mark.parametrize(("queries", "keys", "heads"), [(5, 300, 3), (20, 300, 2), (150, 400, 1)])
def test_several_queries_under_a_sliding_window(kernel_target, queries, keys, heads):
    device = kernel_target.device
    inputs = operands(device, torch.float16, 1, heads, 1, queries, keys, 24)

    def fn(q, k, v, past):
        i, j = torch.arange(queries, device=device)[:, None] + past, torch.arange(keys, device=device)
        return sdpa(q, k, v, (j <= i) & (j > i - 70))

    compiled = kernel_target.compile(fn, options={"templates": ["online_softmax", "split_keys"]})
    for past in map(torch.tensor, (0, 130)):
        expected = fn(*inputs, past.to(device))
        poisoned = [x.index_fill(2, torch.arange(384, max(keys, 384), device=device), math.nan) for x in inputs[1:]]
        same(compiled(inputs[0], *poisoned, past.to(device)), expected, **ROUGH)


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (40, 90), (90, 40)])
def test_is_causal_and_scale(kernel_target, queries, keys):
    inputs = operands(kernel_target.device, torch.float32, 1, 1, 1, queries, keys, 16)

    def fn(*x):
        return sdpa(*x, is_causal=True, scale=0.3)

    same(kernel_target.compile(fn, options=OURS)(*inputs), fn(*inputs), **CLOSE)


@pytest.mark.parametrize("is_aligned", [False, True])
def test_padded_batches_replay_by_range(kernel_target, is_aligned):
    """One of the library's kernels has its mask padded to a multiple of 8, which the second case spells out."""
    device = kernel_target.device

    def fn(x, ids):
        q, k, v = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        length = ids.shape[1]
        mask = additive((ids > 0)[:, None, None].expand(-1, 1, length, -1), -math.inf, x.dtype)
        return sdpa(q, k, v, F.pad(mask, (0, 8 - length % 8))[..., :length] if is_aligned else mask).transpose(1, 2) * 2

    def arguments(batch, length):
        ids = torch.ones(batch, length, dtype=torch.long, device=device)
        ids[0, length // 2 :] = 0
        given = torch.randn(batch, length, 96, device=device, dtype=torch.float16), ids
        for each in given:
            torch._dynamo.mark_dynamic(each, (0, 1))
        return given

    compiled = kernel_target.compile(fn, fullgraph=True)
    for sizes in [(3, 35), (4, 61), (3, 50), (4, 33), (3, 47), (4, 63)]:
        given = arguments(*sizes)
        same(compiled(*given), fn(*given), **ROUGH)
    assert kernel_target.count("captures") == 1
    report = kernel_target.explain(fn)(*arguments(3, 35))
    assert len(report.kernels) == 1 and not report.library_calls


def test_the_library_keeps_long_dense_sequences_and_training(kernel_target, monkeypatch):
    device = kernel_target.device
    long = operands(device, torch.bfloat16, 1, 1, 1, 1024, 1024, 16)
    assert templates(kernel_target.explain(sdpa)(*long)) == ["aten"]
    short = operands(device, torch.bfloat16, 1, 1, 1, 1, 32, 16)
    assert templates(kernel_target.explain(sdpa)(*short)) == ["online_softmax"]
    assert templates(kernel_target.explain(sdpa, options={"templates": ["aten"]})(*short)) == ["aten"]
    assert not kernel_target.explain(sdpa)(*(x.requires_grad_() for x in short)).products


def test_a_mask_is_not_computed_again_from_what_has_changed(kernel_target):
    q, k, v = operands(kernel_target.device, torch.float32, 1, 1, 1, 1, 32, 16)

    def fn(shown, index):
        mask = additive(shown, -math.inf, q.dtype)
        shown.index_fill_(1, index, False)
        return sdpa(q, k, v, mask) + sdpa(q, k, v, shown)

    shown, index = torch.ones(1, 32, dtype=torch.bool, device=q.device), torch.arange(9, device=q.device)
    same(kernel_target.compile(fn)(shown.clone(), index), fn(shown.clone(), index), **CLOSE)


def like_t5(q, k, v, bias, mask):
    scores = q @ k.transpose(3, 2) + (bias + additive(mask, torch.finfo(q.dtype).min, q.dtype))
    return scores.float().softmax(-1).type_as(scores) @ v


def like_gemma(q, k, v, bias, mask):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k[:, :2], v[:, :2]))
    scores = torch.tanh(q @ k.mT * 0.25 / 5) * 5 + additive(mask, torch.finfo(q.dtype).min, q.dtype)
    return (scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).contiguous()


def like_a_textbook(q, k, v, bias, mask):
    return (q @ k.mT / 4).masked_fill(~mask, -math.inf).softmax(-1) @ v


def like_bloom(q, k, v, bias, mask):
    scores = torch.baddbmm(bias[:, :1].repeat(q.shape[0], 1, 1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
    return scores.unflatten(0, q.shape[:2]).masked_fill(~mask, torch.finfo(q.dtype).min).softmax(-1) @ v


@pytest.mark.parametrize("fn", [like_t5, like_gemma, like_a_textbook, like_bloom])
@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "dynamic"),
    [(torch.float32, 40, 40, False), (torch.bfloat16, 1, 300, False), (torch.float16, 24, 50, True)],
)
def test_attention_that_is_written_out(kernel_target, fn, dtype, queries, keys, dynamic):
    """The second sequence has nothing to see, which gives the values' mean or NaN, as the program has it."""
    device = kernel_target.device
    inputs = [
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands(device, dtype, 2, 4, 4, queries, keys, 16)
    ]
    inputs += [torch.randn(4, queries, keys, device=device, dtype=dtype)]
    inputs += [window(keys, *torch.tensor([[0, 1], [30, 0]], device=device))]
    for x, dims in zip(inputs, ([0, 2], [0, 2], [0, 2], [1, 2], [0, 3])) if dynamic else ():
        torch._dynamo.mark_dynamic(x, dims)
    same(kernel_target.compile(fn)(*inputs), fn(*inputs), **(CLOSE if dtype == torch.float32 else ROUGH))
    report = kernel_target.explain(fn)(*inputs)
    assert [product.product.split()[0] for product in report.products] == ["softmax"]
    assert len(report.kernels) == 1 + (templates(report) == ["split_keys"])


def test_heads_are_known_even_if_every_size_is_dynamic(kernel_target):
    inputs = operands(kernel_target.device, torch.float16, 3, 4, 2, 1, 50, 16)
    same(kernel_target.compile(sdpa, dynamic=True)(*inputs), sdpa(*inputs), **ROUGH)
    assert not kernel_target.explain(sdpa, dynamic=True)(*inputs).library_calls


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: ((scores := q @ k.mT) + scores.mT).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).roll(1, -1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    ],
    ids=["weights are kept", "over the queries", "scores are mixed", "weights move", "weights are transposed"],
)
def test_what_only_looks_like_attention(kernel_target, fn):
    inputs = operands(kernel_target.device, torch.float32, 1, 2, 2, 24, 24, 16)
    same(kernel_target.compile(fn)(*inputs), fn(*inputs), **CLOSE)
    assert all(product.product.startswith("bmm") for product in kernel_target.explain(fn)(*inputs).products)


def unmasked_textbook(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def unmasked_flex(q, k, v):
    return torch.nn.attention.flex_attention.flex_attention(q, k, v)


@pytest.mark.filterwarnings("error::fxpasses.FxpassesWarning")
@pytest.mark.parametrize("fn", [sdpa, unmasked_textbook, unmasked_flex])
def test_tuning_fills_the_table(kernel_target, tmp_path, fn):
    inputs, path = operands(kernel_target.device, torch.float16, 1, 2, 2, 4, 32, 16), tmp_path / "table.json"
    tuned = kernel_target.explain(fn, options={"lookup_table": path, "autotune": True})(*inputs).products[0]
    pinned = kernel_target.explain(fn, options={"lookup_table": path})(*inputs).products[0]
    assert (tuned.origin, pinned.origin) == ("autotune", "table") and pinned.template == tuned.template
    (entries,) = json.loads(path.read_text())["cards"].values()
    assert f"{tuned.product.split()[0]} float16 2x4x32 head=16 group=1 mask=none" in entries


def test_a_heuristic_sets_the_parameters(kernel_target):
    inputs, seen = operands(kernel_target.device, torch.float16, 1, 4, 2, 1, 300, 16), []

    def three_ways(problem, target):
        seen.append((problem.op, problem.batch, problem.group, problem.m, problem.n, problem.k))
        yield {"k_split": 3, "block_n": 16}

    with fxpasses.override_heuristic("split_keys", three_ways):
        same(kernel_target.compile(sdpa)(*inputs), sdpa(*inputs), **ROUGH)
        (product,) = kernel_target.explain(sdpa)(*inputs).products
    assert product.parameters["k_split"] == 3 and seen[0] == ("sdpa", 4, 2, 1, 300, 16)
