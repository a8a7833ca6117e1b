"""Products that compute an operand as they go: narrow, packed, converted and gathered weights."""

import json
import random
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from benchmarks.formats import FORMATS, Format
from fxpasses.codegen.ir.steps import Product
from fxpasses.codegen.lower import decompositions
from fxpasses.codegen.pipeline import lowered, tuned
from fxpasses.codegen.templates import Selector, formula_defaults
from tests.codegen.attention.reference import assert_as_close, templates
from tests.comparing import same

H100 = fxpasses.Target("cuda", "H100")
ROUGH = {"rtol": 3e-2, "atol": 3e-2}


def widened(tensors):
    return [x.double() if x.is_floating_point() and x.itemsize > 1 else x for x in tensors]


def assert_fused(report):
    """A kernel that stored the weight would be one more."""
    assert not report.library_calls and all("bits" in product.product for product in report.products)
    assert len(report.kernels) == 1 + ("decompose_k" in templates(report))


def check(target, fn, inputs, **options):
    compiled = target.compile(fn, fullgraph=True, dynamic=False, options=options)
    for _ in range(3 if target.name == "cuda" else 1):
        assert_as_close(compiled(*inputs), fn(*inputs), fn(*widened(inputs)))
    assert_fused(report := target.explain(fn, dynamic=False, options=options)(*inputs))
    return report


def tuned_for(target, fn, *inputs):
    graph = make_fx(fn, decompositions(), "fake")(*inputs).graph
    graph.eliminate_dead_code()
    return tuned(lowered(graph, target), Selector(target))


def linear(form):
    return lambda x, *weight: F.linear(x, form.expand(*weight))


def arguments(form, rows, outputs, length, dtype, device):
    return torch.randn(rows, length, device=device).to(dtype), *form.make(outputs, length, dtype, device)


def drawn(seed):
    rng = random.Random(seed)
    bits = rng.choice([1, 2, 3, 4, 4, 4, 8])
    word = rng.choice([torch.uint8, torch.int8, torch.int16, torch.int32][2 * (bits == 3) : 4 - (bits == 1)])
    table = bits < 8 and rng.random() < 0.25
    form = Format(
        bits,
        word,
        packed_along=int(rng.random() < 0.7),
        transposed=rng.random() < 0.3,
        spelling=rng.choice(["stack", "shifts", "cat"]),
        signed=not table and rng.random() < 0.4,
        zero_point=rng.choice(["none", "constant", "float"] + ["integer"] * (not table)),
        table=table,
    )
    group = form.per_word * rng.choice([0, 1, 2, 3, 8, 16])
    length = (group or form.per_word) * rng.randint(1, max(400 // (group or form.per_word), 2)) * 2
    outputs = rng.randint(17, 90) if form.packed_along else form.per_word * rng.randint(3, 20)
    sizes = rng.choice([1, 1, 2, 7, 16, 23]), outputs, length
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    return replace(form, group=group), (*sizes, dtype), rng.choice([None, None, ["decompose_k"]])


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.slow] * (i >= 16)) for i in range(48)])
def test_drawn_formats(kernel_target, seed):
    form, sizes, only = drawn(seed)
    check(kernel_target, linear(form), arguments(form, *sizes, kernel_target.device), templates=only)


@pytest.mark.parametrize("rows", [1, 16, 100])
@pytest.mark.parametrize("name", FORMATS)
def test_formats_at_real_sizes(cuda_target, name, rows):
    check(cuda_target, linear(FORMATS[name]), arguments(FORMATS[name], rows, 1000, 4608, torch.bfloat16, "cuda"))


@pytest.mark.parametrize("rows", [1, 4])
def test_words_are_loaded_once_and_scales_leave_the_sum(kernel_target, rows):
    form = Format(group=256)
    (kernel,) = check(
        kernel_target, linear(form), arguments(form, rows, 64, 512, torch.bfloat16, kernel_target.device)
    ).kernels
    if rows == 1:  # 32 weights in one access, their 32 factors in four, and one scale
        assert [kernel.source.count(f"None, {length}, {length})") for length in (16, 8, 1)] == [1, 4, 1]
    else:
        assert kernel.source.count("tl.load(") == 3 and "+= tl.dot(" in kernel.source


IN_PAIRS = {
    "zero points": FORMATS["int4_zeros"],
    "words": Format(word=torch.int32, spelling="shifts", zero_point="integer", group=32),
    "words by cat": Format(word=torch.int32, spelling="cat", group=16),
    "signed": Format(2, torch.int8, signed=True, zero_point="none", group=16),
    "signed shorts": Format(8, torch.int16, signed=True, zero_point="none", group=16),
    "table": FORMATS["nf4"],
    "across": replace(FORMATS["int4_across"], group=32),
    "across in bytes": Format(packed_along=0, transposed=True, group=64, table=True, zero_point="float"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", IN_PAIRS)
def test_weights_that_are_unpacked_in_pairs_are_eagers_to_the_bit(kernel_target, name, dtype):
    form, length = IN_PAIRS[name], 512
    _, *weight = arguments(form, 1, 72, length, dtype, kernel_target.device)
    compiled = kernel_target.compile(linear(form), dynamic=False)
    for x in torch.eye(length, dtype=dtype, device=kernel_target.device)[torch.randperm(length)[:64]].chunk(2):
        assert torch.equal(compiled(x, *weight), linear(form)(x, *weight))
    source = kernel_target.explain(linear(form), dynamic=False)(x, *weight).kernels[0].source
    assert f"tl.dot(prelude.{'beside' if form.packed_along else 'above'}(" in source


@pytest.mark.parametrize("name", ["zero points", "words", "across"])
def test_two_packed_weights_share_the_rows_that_they_multiply(kernel_target, name):
    def fn(x, *weights):
        return F.linear(x.T, form.expand(*weights[:4])) + F.linear(x.T, form.expand(*weights[4:]))

    form, device = IN_PAIRS[name], kernel_target.device
    weights = [tensor for _ in range(2) for tensor in form.make(72, 384, torch.bfloat16, device)]
    (kernel,) = check(kernel_target, fn, (torch.randn(384, 5, device=device).bfloat16(), *weights)).kernels
    assert kernel.source.count("tl.dot(") == 2 and len(re.findall(r"tl\.load\(.* n\b", kernel.source)) == 1


@pytest.mark.parametrize("only", [["tiled"], ["decompose_k"]])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["divided", "reciprocal", "table"])
def test_what_lies_past_the_end_of_k_stays_out_of_the_sum(kernel_target, name, bits, only):
    def fn(x, words, scales, table):
        numbers = torch.stack((words & 15, words >> 4), -1) if bits == 4 else words & 15
        numbers = numbers.view(len(words), -1, 32)
        if name == "table":
            return F.linear(x, (table[numbers.long()] * scales).flatten(1))
        return F.linear(x, (numbers / scales if name == "divided" else scales / numbers).flatten(1))

    x, words, scales, _, _ = arguments(Format(bits, group=32), 3, 20, 672, torch.bfloat16, kernel_target.device)
    table = torch.linspace(0, 1, 16, device=x.device).log().bfloat16()
    check(kernel_target, fn, (x, words | 0x11, scales, table), templates=only)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_entry_of_the_table_that_no_weight_takes_stays_out_of_the_sum(kernel_target, rows):
    x, words, *_ = arguments(Format(8, group=0), rows, 24, 200, torch.bfloat16, kernel_target.device)
    table = torch.linspace(0, 1, 16, device=x.device).log().bfloat16()
    check(kernel_target, lambda x, words, table: F.linear(x, table[(words & 15).long()]), (x, words | 1, table))


@pytest.mark.parametrize("name", ["int4", "int4_across", "int8"])
def test_rows_that_are_broadcast_along_a_ragged_k(kernel_target, name):
    form = replace(FORMATS[name], group=0)
    x, *weight = arguments(form, 4, 72, 200, torch.bfloat16, kernel_target.device)
    check(kernel_target, lambda x, *weight: linear(form)(x.expand(-1, 200), *weight), (x[:, :1], *weight))


@pytest.mark.parametrize("rows", [1, 20])
def test_zero_points_that_are_packed_and_shuffled_as_the_weights_are(kernel_target, rows):
    def numbers(words):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device).view(2, 4).T
        return (words[..., None, None] >> shifts & 15).flatten(-3)

    def fn(x, words, zeros, scales):
        return x @ ((numbers(words) - numbers(zeros)) * scales).flatten(0, 1)

    device = kernel_target.device
    words, zeros = (torch.randint(-(2**31), 2**31, (3, n, 18), dtype=torch.int32, device=device) for n in (64, 1))
    x, scales = (torch.randn(size, device=device).half() for size in ((rows, 192), (3, 1, 144)))
    assert "prelude.above" in check(kernel_target, fn, (x, words, zeros, scales)).kernels[0].source


@pytest.mark.parametrize(
    "fn", [lambda w, i: w[i].int() >= 0, lambda w, i: torch.where(w[:3].int() < 0, w.float()[i], 0)]
)
def test_a_bad_index_is_an_error_where_bounds_settle_the_result(fn):
    compiled = torch.compile(fn, backend="fxpasses", options={"interpret": True})
    with pytest.raises(IndexError):
        compiled(torch.ones(8, dtype=torch.uint8), torch.tensor([0, 99, 2]))


@pytest.mark.parametrize("size", [1e-35, 1e35])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_whole_range_of_activations(kernel_target, rows, size):
    form = FORMATS["int4"]
    x, *weight = arguments(form, rows, 16, 128, torch.bfloat16, kernel_target.device)
    check(kernel_target, linear(form), (x * size, *weight))


@pytest.mark.parametrize("rows", [1, 3])
def test_weights_at_an_odd_address(kernel_target, rows):
    form = FORMATS["int4"]
    x, words, *rest = arguments(form, rows, 16, 256, torch.bfloat16, kernel_target.device)
    check(kernel_target, linear(form), (x, F.pad(words.flatten(), (1, 0))[1:].view_as(words), *rest))


@pytest.mark.parametrize("rows", [1, 5])
def test_scales_by_block_of_fp8_weights_on_the_left(kernel_target, rows):
    def fn(x, words, scales):
        weight = words.to(x.dtype) * scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:80].to(x.dtype)
        return (weight @ x.T).relu()

    x, words, scales = (torch.randn(size, device=kernel_target.device) for size in ((rows, 96), (80, 96), (3, 3)))
    check(kernel_target, fn, (x.half(), words.to(torch.float8_e5m2), scales))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_rounding_that_is_meant_stays(kernel_target, rows):
    def fn(x, words, scales):
        exact = words * scales
        return x @ (exact - exact.bfloat16().float()).bfloat16().T * 256, x @ (exact.bfloat16() / 3).round().T

    x, scales = (
        torch.randn(rows, 64, device=kernel_target.device).bfloat16(),
        torch.rand(32, 1, device=kernel_target.device),
    )
    inputs = x, torch.randint(-128, 128, (32, 64), dtype=torch.int8, device=x.device), scales
    same(kernel_target.compile(fn)(*inputs), fn(*inputs), rtol=2e-2, atol=0.5)


def chosen_experts(x, weights, scales, chosen):
    return torch.einsum("ti,teoi->teo", x, weights[chosen].to(x.dtype) * scales[chosen])


def adapter_of_each_row(x, weights, scales, chosen):
    return torch.bmm(x[:, None], weights[chosen[:, 0]].to(x.dtype).mT)


@pytest.mark.parametrize("fn", [chosen_experts, adapter_of_each_row])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_gathered_weights(kernel_target, fn, dtype):
    device = kernel_target.device
    x, weights, scales = (torch.randn(size, device=device).bfloat16() for size in ((3, 96), (5, 24, 96), (5, 24, 1)))
    inputs = [x, (weights * 9).to(dtype), scales, torch.tensor([[4, 0], [1, -1], [2, 2]], device=device)]
    check(kernel_target, fn, inputs)
    if device == "cpu":
        with pytest.raises(IndexError):
            kernel_target.compile(fn)(*inputs[:3], inputs[3] + 1)


def test_a_table_that_is_too_short_is_an_error():
    form = FORMATS["nf4"]
    *others, table = arguments(form, 1, 16, 64, torch.bfloat16, "cpu")
    with pytest.raises(IndexError):
        torch.compile(linear(form), backend="fxpasses", options={"interpret": True})(*others, table[:15])


def test_weights_that_change_after_they_are_expanded(kernel_target):
    def fn(x, words):
        weight = words.to(x.dtype)
        words.add_(1)
        return x @ weight.T, x @ words.to(x.dtype).T

    x = torch.randn(2, 32, device=kernel_target.device)
    words = torch.randint(-9, 9, (24, 32), dtype=torch.int8, device=x.device)
    same(kernel_target.compile(fn)(x, words.clone()), fn(x, words.clone()), **ROUGH)


class Layers(nn.Module):
    def __init__(self, form, device, width=128, depth=3):
        super().__init__()
        self.form, self.weights = form, [form.make(width, width, torch.bfloat16, device) for _ in range(depth)]
        self.adapter = nn.Parameter(torch.randn(width, device=device).bfloat16())
        for tensor in (tensor for weight in self.weights for tensor in weight):
            torch._dynamo.mark_static_address(tensor)

    def forward(self, x):
        for weight in self.weights:
            x = F.linear(x * self.adapter, self.form.expand(*weight)).tanh()
        return x


def test_many_rows_expand_each_weight_in_turn_into_one_buffer():
    form = FORMATS["int4"]
    weights = [tensor for _ in range(4) for tensor in form.make(2048, 2048, torch.bfloat16, "cpu")[:2]]

    def layers(x, *weights):
        for words, scales in zip(weights[::2], weights[1::2]):
            x = F.linear(x, form.expand(words, scales, None, None))
        return x

    plan = tuned_for(H100, layers, torch.empty(4096, 2048).bfloat16(), *weights).plan
    assert [step in plan.launches for step in plan.steps] == [True, False] * 4, "so the arena gives them one place"


def formulas_in(fn, *inputs):
    graph = make_fx(fn, decompositions(), "fake")(*inputs).graph
    return [step.formula.name for step in lowered(graph, H100).steps if isinstance(step, Product) and step.formula]


@pytest.mark.parametrize("parts", [2, 5, 16])
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("make", [torch.sin, lambda x: F.layer_norm(x, (512,))], ids=["pointwise", "norm"])
def test_joined_activations_are_not_taken_for_a_packed_weight(parts, rows, make):
    def head(weight, square, *towers):
        return F.linear(torch.cat([make(x @ square) for x in towers], -1), weight)

    sizes = (64, 512 * parts), (512, 512), *[(rows, 512)] * parts
    assert formulas_in(head, *(torch.empty(size, dtype=torch.bfloat16) for size in sizes)) == []


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize(("parts", "formulas"), [(3, ["b"]), (8, ["b"]), (9, []), (16, [])])
def test_only_a_few_weights_are_joined_inside_a_product(dtype, parts, formulas):
    def project(x, *weights):
        return F.linear(x, torch.cat(weights).to(x.dtype))

    weights = [torch.empty(128, 256, dtype=dtype) for _ in range(parts)]
    assert formulas_in(project, torch.empty(4, 256, dtype=torch.bfloat16), *weights) == formulas


@pytest.mark.parametrize(("name", "block"), [("int2", 4096), ("int8", 2048)])
def test_a_program_expands_more_numbers_the_narrower_they_are(name, block):
    inputs = FORMATS[name].make(4096, 4096, torch.bfloat16, "cpu")
    (launch,) = tuned_for(H100, lambda *weight: FORMATS[name].expand(*weight), *inputs).plan.launches
    assert launch.programs == 4096 * 4096 // block


@pytest.mark.parametrize(("name", "is_whole"), [("int8", True), ("fp8", True), ("int4", False), ("nf4", False)])
def test_a_row_of_bytes_is_held_whole(name, is_whole):
    inputs = arguments(FORMATS[name], 1, 64, 4096, torch.bfloat16, "cpu")
    ((tiling,),) = tuned_for(replace(H100, fp8=True), linear(FORMATS[name]), *inputs).chosen.values()
    assert tiling.template == "matvec" and (tiling.block_k == 4096) == is_whole


@pytest.mark.parametrize("name", ["int4", "nf4", "int8"])
def test_the_backward_through_a_frozen_weight_expands_nothing(kernel_target, name):
    model = Layers(FORMATS[name], kernel_target.device, depth=2)
    x = torch.randn(4, 128, device=kernel_target.device).bfloat16() / 4
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = kernel_target.compile(model)(x)
    assert not any(tensor.numel() == 128 * 128 and tensor.dtype == torch.bfloat16 for tensor in saved)
    same(*(torch.autograd.grad(y.sum(), model.adapter) for y in (result, model(x))), rtol=0.1, atol=0.1)
    products = kernel_target.explain(model)(x).products
    assert len(products) >= 2 and all("bits" in product.product for product in products)


def test_a_range_of_rows_crosses_from_fusing_to_expanding(kernel_target):
    model = Layers(FORMATS["int4"], kernel_target.device, depth=1).requires_grad_(False)
    compiled = kernel_target.compile(model)
    for rows in (3, 300, 20):
        x = torch.randn(rows, 128, device=kernel_target.device).bfloat16()
        torch._dynamo.mark_dynamic(x, 0)
        same(compiled(x), model(x), **ROUGH)


@pytest.mark.filterwarnings("error::fxpasses.FxpassesWarning")
@pytest.mark.parametrize("name", ["int4_zeros", "nf4"])
def test_tuning_fills_the_table(kernel_target, tmp_path, name):
    form, path = FORMATS[name], tmp_path / "table.json"
    inputs = arguments(form, 1, 16, 128, torch.bfloat16, kernel_target.device)
    explain = kernel_target.explain(linear(form), options={"lookup_table": path, "autotune": True})
    (product,) = explain(*inputs).products
    (entries,) = json.loads(path.read_text())["cards"].values()
    assert product.origin == "autotune" and "b_bits=4/32" in next(iter(entries))


def test_shuffled_words_have_their_own_key_and_tile(monkeypatch):
    keys, ranking = set(), formula_defaults.ranking
    monkeypatch.setattr(formula_defaults, "ranking", lambda p, target: keys.add(p.key) or ranking(p, target))

    def product(order):
        def fn(x, words):
            numbers = (words.unsqueeze(-1) >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15
            return x @ numbers.view(4096, 32, 4, 4, 8).permute(order).flatten(1).to(x.dtype).T

        x, words = torch.empty(8, 4096).bfloat16(), torch.empty(4096, 512, dtype=torch.int32)
        return fxpasses.explain(fn, options={"cache": False})(x, words).products[0]

    plain, shuffled = product((0, 1, 2, 3, 4)), product((0, 1, 3, 2, 4))
    assert {key.partition("b_bits=")[2].split()[0] for key in keys} == {"4/32", "4/32s"}
    assert (plain.parameters["block_k"], shuffled.parameters["block_k"]) == (256, 128)
    assert shuffled.parameters["k_split"] > plain.parameters["k_split"]


def assigned_in_turns(words, dtype):
    weight = torch.empty(len(words), words.shape[1] * 2, dtype=dtype, device=words.device)
    weight[:, 0::2], weight[:, 1::2] = words & 15, words >> 4
    return weight


def from_a_literal_table(words, dtype):
    table = torch.tensor([i / 4 for i in range(16)], dtype=dtype, device=words.device)
    return table[torch.stack([words % 16, words // 16], -1).flatten(1).long()]


def in_a_shuffled_order(words, dtype):
    order = torch.arange(len(words), device=words.device).view(-1, 8).flip(1).flatten()
    return assigned_in_turns(words, dtype)[order - len(words)]


@pytest.mark.parametrize("spelling", [assigned_in_turns, from_a_literal_table, in_a_shuffled_order])
@pytest.mark.parametrize("rows", [1, 3])
def test_other_spellings_forward_and_backward(kernel_target, spelling, rows):
    def fn(x, words):
        return F.linear(x, spelling(words, x.dtype))

    x = torch.randn(rows, 96, device=kernel_target.device).bfloat16()
    words = torch.randint(256, (40, 48), dtype=torch.uint8, device=x.device)
    check(kernel_target, fn, (x, words))
    products = kernel_target.explain(fn)(x.requires_grad_(), words).products
    assert len(products) == 2 and all("bits" in product.product for product in products)


def test_no_index_is_checked_past_a_tiles_edge(kernel_target):
    def fn(x, weight, ids):
        return x @ weight[ids - 30]

    x, weight = (torch.randn(size, device=kernel_target.device) for size in ((2, 100), (20, 40)))
    inputs = x, weight, torch.randint(30, 50, (100,), device=x.device)
    same(kernel_target.compile(fn, options={"templates": ["decompose_k"]})(*inputs), fn(*inputs), **ROUGH)


def test_a_scale_stays_where_the_rest_would_overflow(kernel_target):
    def fn(x, weight, scales):
        return F.linear(x, (weight.float().square() * scales).half())

    x, weight = (torch.randn(size, device=kernel_target.device).half() for size in ((3, 64), (32, 64)))
    inputs = x, weight * 300, torch.full((32, 1), 1e-6, device=x.device)
    same(kernel_target.compile(fn)(*inputs), fn(*inputs), **ROUGH)


@pytest.mark.parametrize("operand", [lambda table, ids: (ids > 1).float(), lambda table, ids: table[ids[:, 0]]])
def test_masks_and_indices_may_be_refilled_before_the_backward(kernel_target, operand):
    def fn(x, table, ids):
        return operand(table, ids) @ x

    x, table = (torch.randn(size, device=kernel_target.device) for size in ((32, 8), (4, 32)))
    ids = torch.randint(4, (64, 32), device=x.device)
    results = [f(x.requires_grad_(), table, ids).sum() for f in (kernel_target.compile(fn), fn)]
    ids.zero_()
    same(*(torch.autograd.grad(result, x) for result in results), **ROUGH)


def test_weights_that_were_made_under_inference_mode_pass_gradients_on(kernel_target):
    with torch.inference_mode():
        words = torch.randint(256, (40, 48), dtype=torch.uint8, device=kernel_target.device)

    def fn(x):
        return F.linear(x, assigned_in_turns(words, x.dtype)).sum()

    x = torch.randn(2, 96, device=words.device, requires_grad=True)
    same(*(torch.autograd.grad(f(x), x) for f in (kernel_target.compile(fn), fn)), **ROUGH)
