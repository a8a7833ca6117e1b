"""`flex_attention` as generated kernels, forward and backward."""

import math
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fxpasses
from benchmarks.attention_variants import VARIANTS, variant
from tests.codegen.attention.reference import assert_as_close, exact, operands, templates
from tests.comparing import same

pytestmark = [
    pytest.mark.filterwarnings("error::fxpasses.FxpassesWarning"),
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse"),
]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def with_gradients(fn, inputs, learned, upstream):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = fn(*inputs)
    return [out.detach(), *torch.autograd.grad(out, [*inputs, *learned], upstream.to(out.dtype))]


def check_variant(target, name, dtype, sizes, block, **more):
    batch, heads, _, queries, keys, _ = sizes
    inputs = operands(target.device, dtype, *sizes, **more)
    mods, wide = (variant(name, batch, heads, queries, keys, each, target.device) for each in (dtype, torch.float64))
    mask = mods.mask_mod and create_block_mask(mods.mask_mod, batch, None, queries, keys, target.device, block)

    def fn(q, k, v):
        return flex_attention(q, k, v, mods.score_mod, mask, enable_gqa=True)

    upstream = torch.randn(*inputs[0].shape[:3], inputs[2].shape[3], device=target.device, dtype=dtype)
    doubles = [x.double() for x in inputs]
    truth = with_gradients(lambda *x: exact(*x, wide.score_mod, wide.mask_mod)[0], doubles, wide.learned, upstream)
    eager, compiled = with_gradients(fn, inputs, mods.learned, upstream), target.compile(fn, fullgraph=True)
    for _ in range(4 if target.name == "cuda" else 1):
        ours = with_gradients(compiled, inputs, mods.learned, upstream)
        for what, *three in zip(("result", "dq", "dk", "dv", "learned"), ours, eager, truth):
            assert_as_close(*three, what)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(kernel_target, name):
    check_variant(kernel_target, name, torch.bfloat16, (2, 2, 1, 70, 70, 16), 32)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (2, 8, 8, 2048, 2048, 64)),
        (torch.float16, (1, 8, 2, 1000, 1500, 128)),
        (torch.bfloat16, (4, 16, 4, 1, 4096, 128)),
    ],
)
def test_variants_at_real_sizes(cuda_target, name, dtype, sizes):
    check_variant(cuda_target, name, dtype, sizes, 128)


@pytest.mark.parametrize(
    ("dtype", "sizes", "block", "more"),
    [
        (torch.float32, (1, 2, 2, 64, 64, 16), 16, {}),
        (torch.float16, (1, 3, 1, 33, 50, 24), (32, 16), {"value_size": 40}),
        (torch.float32, (2, 2, 1, 50, 50, 16), 20, {"kv_batch": 1}),
        (torch.bfloat16, (1, 4, 2, 3, 300, 16), 128, {}),
        (torch.bfloat16, (1, 1, 1, 1, 20, 16), 128, {}),
    ],
    ids=["whole blocks", "odd heads", "shared keys, odd blocks", "short queries", "one query"],
)
def test_shapes(kernel_target, dtype, sizes, block, more):
    check_variant(kernel_target, "causal", dtype, sizes, block, **more)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 80), (torch.bfloat16, 256), (torch.float32, 128)])
def test_head_sizes(cuda_target, dtype, size):
    check_variant(cuda_target, "windowed", dtype, (2, 4, 2, 700, 700, size), 128)


def test_log_sum_exp_and_rows_with_nothing_to_see(kernel_target):
    device = kernel_target.device

    def late(b, h, i, j):
        return (i >= 20) & (j <= i)

    mask = create_block_mask(late, None, None, 40, 40, device, 16)

    def loss(attend, *inputs):
        out, lse = attend(*inputs)
        return torch.cat([out, lse.clamp(min=-50)[..., None]], -1)

    inputs, upstream = operands(device, torch.float32, 1, 2, 2, 40, 40, 16), torch.randn(1, 2, 40, 17, device=device)
    flex = partial(flex_attention, block_mask=mask, return_lse=True)
    ours = with_gradients(kernel_target.compile(lambda *x: loss(flex, *x), fullgraph=True), inputs, (), upstream)
    same(ours, with_gradients(partial(loss, partial(exact, mask_mod=late)), inputs, (), upstream), **CLOSE)
    assert not ours[0][:, :, :20, :16].any() and not ours[1][:, :, :20].any()


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (2, 600)])
def test_the_highest_score_of_each_row(cuda_target, queries, keys):
    """torch refuses to return it on a CPU."""

    def fn(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(max_scores=True))[1].max_scores

    mask = create_block_mask(lambda b, h, i, j: j < 9 * i, None, None, queries, keys, cuda_target.device, 16)
    inputs = operands(cuda_target.device, torch.float32, 1, 2, 2, queries, keys, 16)
    same(cuda_target.compile(fn, fullgraph=True)(*inputs), fn(*inputs), **CLOSE)


def test_blocks_are_skipped_or_left_unmasked_as_listed(kernel_target):
    """The lists say what the mask function does not: block 0 is full, block 1 empty, and block 2 partial."""
    device = kernel_target.device
    one = partial(torch.tensor, dtype=torch.int32, device=device)
    lists = one([[[1]]]), one([[[[2, 0, 0]]]]), one([[[1]]]), one([[[[0, 0, 0]]]])
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=16, mask_mod=lambda b, h, i, j: j % 2 == 0)
    q, k, v = operands(device, torch.float32, 1, 1, 1, 16, 48, 16)
    expected, _ = exact(q, k, v, mask_mod=lambda b, h, i, j: (j < 16) | ((j >= 32) & (j % 2 == 0)))
    k[:, :, 16:32] = v[:, :, 16:32] = math.nan
    same(kernel_target.compile(lambda *x: flex_attention(*x, block_mask=mask))(q, k, v), expected, **CLOSE)


def test_gradients_of_what_is_captured(kernel_target):
    device = kernel_target.device
    learned = [torch.randn(shape, device=device, requires_grad=True) for shape in ((), (2,), (20, 20), (20,))]
    temperature, slopes, table, each = learned

    def score_mod(s, b, h, i, j):
        return s * temperature + slopes[h] * (j - i) / 20 + table[i, j] + each[i] * each[j]

    inputs, upstream = operands(device, torch.float32, 2, 2, 2, 20, 20, 16), torch.randn(2, 2, 20, 16, device=device)
    ours = with_gradients(kernel_target.compile(lambda *x: flex_attention(*x, score_mod)), inputs, learned, upstream)
    same(ours, with_gradients(lambda *x: exact(*x, score_mod)[0], inputs, learned, upstream), **CLOSE)


def test_symbolic_lengths_with_a_mask_made_inside(kernel_target):
    device = kernel_target.device

    def near(b, h, i, j):
        return (i - j).abs() < 9

    def fn(q, k, v):
        mask = create_block_mask(near, None, None, q.shape[2], k.shape[2], device, 16)
        return flex_attention(q, k, v, block_mask=mask)

    compiled = kernel_target.compile(fn, fullgraph=True)
    for length in (37, 45, 33, 41):
        inputs = operands(device, torch.float32, 1, 2, 2, length, length, 16)
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        upstream = torch.randn_like(inputs[0])
        expected = with_gradients(lambda *x: exact(*x, mask_mod=near)[0], inputs, (), upstream)
        same(with_gradients(compiled, inputs, (), upstream), expected, **CLOSE)


def test_one_recording_serves_a_range_of_lengths(kernel_target):
    device = kernel_target.device

    def score_mod(s, b, h, i, j):
        return torch.where(i >= j, s, torch.tensor(-math.inf))

    compiled = kernel_target.compile(lambda *x: flex_attention(*x, score_mod), fullgraph=True, dynamic=True)
    for length in (40, 33, 64, 47, 55, 36):
        inputs = operands(device, torch.float32, 1, 2, 2, length, length, 16)
        same(compiled(*inputs), exact(*inputs, score_mod)[0], **CLOSE)
    assert kernel_target.count("captures") == 1


def test_a_layer_is_one_partition_and_its_gradients_need_no_copy(kernel_target):
    bias = torch.zeros(96, device=kernel_target.device, requires_grad=True)

    def layer(x):
        return flex_attention(*(x + bias).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)

    x = torch.randn(1, 64, 96, device=kernel_target.device, requires_grad=True)
    report = kernel_target.explain(layer)(x)
    assert [len(plan.partitions) for plan in report.plans] == [1, 1] and not report.library_calls
    assert [product.product.split()[0] for product in report.products] == ["flex", "flex_queries", "flex_keys"]
    assert not any("scatter" in op for kernel in report.kernels if not kernel.template for op in kernel.ops)
    gradients = (torch.autograd.grad(f(x).square().sum(), x) for f in (kernel_target.compile(layer), layer))
    same(*gradients, **CLOSE)


def test_a_product_may_feed_the_backward(kernel_target):
    """The backward's op has no namespace, and with small heads a kernel of it reads the product."""
    inputs = operands(kernel_target.device, torch.float32, 1, 2, 2, 32, 32, 8)
    weight, upstream = (torch.randn(*sizes, device=kernel_target.device) for sizes in [(8, 16), (1, 2, 32, 16)])
    expected = with_gradients(lambda *x: scaled_dot_product_attention(*x) @ weight, inputs, (), upstream)
    same(
        with_gradients(kernel_target.compile(lambda *x: flex_attention(*x) @ weight), inputs, (), upstream),
        expected,
        **CLOSE,
    )


def test_short_queries_split_the_keys(kernel_target):
    inputs = operands(kernel_target.device, torch.bfloat16, 1, 4, 1, 1, 512, 16)
    assert templates(kernel_target.explain(lambda *x: flex_attention(*x, enable_gqa=True))(*inputs)) == ["split_keys"]


def test_a_bad_index_in_the_score_is_an_error():
    bias = torch.zeros(8)
    fn = torch.compile(
        lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + bias[j]),
        backend="fxpasses",
        options={"interpret": True},
    )
    with pytest.raises(IndexError):
        fn(*operands("cpu", torch.float32, 1, 1, 1, 16, 16, 16))


@pytest.mark.parametrize(
    ("dtype", "score_mod", "why"),
    [
        (torch.float64, None, "not all float16"),
        (torch.float32, lambda s, b, h, i, j: s + torch.special.bessel_j0(s), "aten::special_bessel_j0"),
    ],
)
def test_a_form_with_no_kernel_warns_and_is_reported(kernel_target, dtype, score_mod, why):
    inputs = operands(kernel_target.device, dtype, 1, 1, 1, 16, 16, 16)

    def fn(q, k, v):
        return flex_attention(q * 2, k, v, score_mod) + 1

    with pytest.warns(fxpasses.FxpassesWarning, match=f"flex_attention runs unfused.*{why}"):
        same(kernel_target.compile(fn)(*inputs), fn(*inputs), **CLOSE)
    (cut,) = (partition for partition in kernel_target.explain(fn)(*inputs).plans[0].partitions if partition.is_cut)
    assert why in cut.reasons[0].detail


def test_transformers(kernel_target):
    transformers = pytest.importorskip("transformers")
    widths = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **widths)
    model = transformers.LlamaModel(config).to(kernel_target.device).eval()
    ids = torch.randint(1, 50, (2, 24), device=kernel_target.device)
    ids[0, 17:] = 0

    def fn(ids):
        return model(ids, attention_mask=ids > 0).last_hidden_state

    with torch.no_grad():
        expected = fn(ids)
        model.set_attn_implementation("flex_attention")
        same(kernel_target.compile(fn)(ids), expected, **CLOSE)
        assert "online_softmax" in templates(kernel_target.explain(fn)(ids))


def with_a_sink(q, k, v):
    out, lse = flex_attention(q, k, v, return_lse=True)
    return out * torch.sigmoid(lse - 2)[..., None]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (with_a_sink, lambda *x: exact(*x)[0] * torch.sigmoid(exact(*x)[1] - 2)[..., None]),
        (lambda q, k, v: flex_attention(q, k, k) + v, lambda q, k, v: exact(q, k, k)[0] + v),
    ],
    ids=["a sink", "keys that are values"],
)
def test_an_op_that_reads_two_results(kernel_target, fn, expected):
    *inputs, upstream = torch.randn(4, 1, 2, 40, 16, device=kernel_target.device)
    compiled = kernel_target.compile(fn)
    same(compiled(*inputs), expected(*inputs), **CLOSE)
    same(*(with_gradients(f, inputs, (), upstream) for f in (compiled, expected)), **CLOSE)


def test_a_mask_with_literals_and_updates_and_a_score_that_ignores_the_product(kernel_target):
    device = kernel_target.device
    offset, document = torch.tensor([3], device=device), torch.arange(40, device=device) // 13

    def mask_mod(b, h, i, j):
        shown = i + offset[0] >= j
        shown &= document[i] == document[j]
        distance = i - j
        distance += document[-1]
        return shown | (distance == 20) | torch.tensor(False, device=device)

    def score_mod(s, b, h, i, j):
        return (j - i) * 0.1

    mask = create_block_mask(mask_mod, None, None, 40, 40, device)
    inputs = operands(device, torch.float32, 1, 1, 1, 40, 40, 16)
    ours = kernel_target.compile(lambda *x: flex_attention(*x, score_mod, mask))(*inputs)
    same(ours, exact(*inputs, score_mod, mask_mod)[0], **CLOSE)
