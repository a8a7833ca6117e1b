"""Convolutions, norms and pooling: one layout, no copies between them, and few passes over each image."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses
from fxpasses.frontend import narrowing
from fxpasses.passes import channels_last
from tests.comparing import check, same, same_grads
from tests.reported.support import INF, NAN, same_state, with_gradients
from tests.runtime.custom_ops import MIX, mix


@pytest.fixture(autouse=True)
def as_for_large_images_on_a_gpu(monkeypatch):
    monkeypatch.setattr(channels_last, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(narrowing, "_FEW_ELEMENTS", 0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


BETWEEN = {
    "batch norm and pooling": lambda m, x: F.max_pool2d(m.batch(x).relu(), 3, 2, 1),
    "group norm": lambda m, x: F.silu(m.group(x)),
    "a norm over the channels": lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), [8]).permute(0, 3, 1, 2),
    "a skip connection": lambda m, x: torch.cat([F.interpolate(F.avg_pool2d(x, 2), x.shape[2:]), x], 1)[:, 4:12],
    "a shuffle": lambda m, x: x.view(len(x), 2, 4, -1).transpose(1, 2).reshape(x.shape),
    "a strided view": lambda m, x: x + x.as_strided([8, 1, 1], [7, 0, 0]),
    "a write": lambda m, x: x.index_fill(1, torch.tensor([1], device=x.device), 0).relu_(),
    "a cut": lambda m, x: mix(x.tanh()),
    "a depthwise convolution": lambda m, x: m.depthwise(x) * x.mean((2, 3), keepdim=True),
    "a checkpoint": lambda m, x: checkpoint(lambda x: m.second(x).tanh(), x, use_reentrant=False),
}


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.batch, self.group, self.depthwise = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1, groups=8)
        self.between = between

    def forward(self, x):
        hidden = self.first(x)
        return self.second(self.between(self, hidden)).relu(), hidden[:, 1:]


@pytest.mark.parametrize("name", BETWEEN)
def test_the_caller_sees_eagers_values_and_strides(kernel_target, name):
    model = Net(BETWEEN[name]).to(kernel_target.device)
    reference, is_symbolic = copy.deepcopy(model), name in ("group norm", "batch norm and pooling")
    compiled = kernel_target.compile(model, MIX, fullgraph=True, dynamic=is_symbolic)
    for trains in (True, True, False):
        x = torch.randn(2, 3, 6, 10, device=kernel_target.device)
        with torch.set_grad_enabled(trains):
            results = compiled(x), reference(x)
        same(*results, atol=1e-4)
        assert [it.stride() for it in results[0]] == [it.stride() for it in results[1]]
        for image, hidden in results if trains else ():
            (image.sin().sum() + hidden.square().sum()).backward()
        same_state(model, reference, name, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("channels", "side"), [(1, 8), (4, 5)])
def test_a_dimension_of_size_one_keeps_eagers_stride(kernel_target, channels, side):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, channels, 3)).to(kernel_target.device)
    x = torch.randn(2, 3, side, side, device=kernel_target.device)
    with torch.no_grad():
        assert kernel_target.compile(lambda x: model(x).tanh())(x).stride() == model(x).tanh().stride()


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_nothing_is_copied_between_convolutions_norms_and_pooling(cuda_target, order):
    def block(inputs):
        return nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)

    model = nn.Sequential(*block(8), *block(32), *block(32)).to("cuda", torch.bfloat16, memory_format=order)
    x = torch.randn(16, 8, 64, 64, device="cuda", dtype=torch.bfloat16).contiguous(memory_format=order)
    report = cuda_target.explain(lambda x: model(x).float().square().mean())(x)
    lines = [line for graph in report.graphs for code in graph.code.values() for line in code.listing.splitlines()]
    images = [line for line in lines if "aten::convolution" in line]
    assert len(images) == 6 and all(" 1, " in line.split("strides")[1] for line in images)
    copies = [kernel for kernel in report.kernels if set(kernel.ops) == {"aten::clone.default"}]
    assert len(copies) <= (2 if order is torch.channels_last else 6)  # the input's, the weights' and their gradients'


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rank", "settings"), [(1, {}), (2, {"stride": 2}), (2, {"groups": 4}), (2, {"dilation": (1, 2)}), (3, {})], ids=str
)
def test_a_convolution_has_no_kernel_for_its_bias_and_none_for_its_result(kernel_target, rank, settings, dtype):
    convolve = getattr(F, f"conv{rank}d")

    def fn(x, weight, bias):
        return convolve(x, weight, bias, **settings).relu(), convolve(x, weight.neg(), **settings)

    def make_args(step):
        shapes = (2, 4, *[7] * rank), (8, 4 // settings.get("groups", 1), *[3] * rank), (8,)
        return [torch.randn(shape, device=kernel_target.device, dtype=dtype) / 2 for shape in shapes]

    tolerance = 1e-4 if dtype is torch.float32 else 4e-2
    check(kernel_target.compile(fn, fullgraph=True), fn, make_args, 4, rtol=tolerance, atol=tolerance)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channels_last, "DEVICES", ())
        report = kernel_target.explain(fn, options={"cache": False})(*make_args(0))
    assert all("aten::clone.default" not in kernel.ops for kernel in report.kernels)
    assert any({"aten::convolution.default", "aten::relu.default"} <= set(kernel.ops) for kernel in report.kernels)


@pytest.mark.parametrize(
    ("image", "window", "channels_last", "has_bias", "dynamic"),
    [
        ((2, 3, 16, 24), (8, 4), False, True, False),
        ((3, 3, 17, 11), (4, 4), True, False, False),
        ((2, 3, 14, 14), (7, 7), False, True, True),
        ((2, 5, 33), (3,), False, False, False),
        ((1, 3, 4, 6, 6), (2, 3, 3), False, True, False),
    ],
)
def test_cutting_into_patches_is_a_product(kernel_target, image, window, channels_last, has_bias, dynamic):
    convolve = getattr(F, f"conv{len(window)}d")
    order = torch.channels_last if channels_last else torch.contiguous_format
    settings = {"device": kernel_target.device, "dtype": torch.float16}
    weight = (torch.randn(24, image[1], *window, **settings) / 8).contiguous(memory_format=order)
    bias = torch.randn(24, **settings) if has_bias else None

    def fn(x):
        patches = convolve(x, weight, bias, window)
        return patches, patches.flatten(2).mT + 1

    def make_args(step):
        more = step % 3 * dynamic
        x = torch.randn(image[0] + more, *image[1:-1], image[-1] + 5 * more, **settings)
        return [x.contiguous(memory_format=order)]

    check(kernel_target.compile(fn, fullgraph=True), fn, make_args, 4, rtol=1e-2, atol=1e-2)
    assert not any("convolution" in name for name in kernel_target.explain(fn)(*make_args(0)).library_calls)


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*args)
    return sum(t.nbytes for t in saved)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("settings", [(3, 2, 1), ((2, 3), (1, 2), (0, 1), (2, 1), True)], ids=str)
def test_max_pooling_saves_two_bytes_for_each_result(kernel_target, order, settings):
    def fn(x):
        return F.max_pool2d(x * 2, *settings)

    def make_args(step):
        x = torch.randint(8, (2, 4, 12, 15), device=kernel_target.device).float().contiguous(memory_format=order)
        return [x.requires_grad_()]

    compiled = kernel_target.compile(fn, fullgraph=True)
    check(with_gradients(compiled), with_gradients(fn), make_args, calls=3)
    assert saved_by(compiled, *make_args(0)) == 2 * fn(*make_args(0)).numel()


@pytest.mark.parametrize(("shape", "dynamic"), [((3, 48, 5), False), ((9, 64), True), ((3, 21), False)])
def test_dropout_saves_a_bit_for_each_element_of_eagers_mask(kernel_target, shape, dynamic):
    def fn(x):
        return torch.native_dropout(x.transpose(0, -1).contiguous().transpose(0, -1), 0.3, True)[0]

    def make_args(step):
        x = torch.randn(shape, device=kernel_target.device, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0) if dynamic else None
        return [x]

    def seeded(function):
        return with_gradients(lambda x: torch.manual_seed(1) and function(x))

    compiled = kernel_target.compile(fn, fullgraph=True)
    check(seeded(compiled), seeded(fn), make_args, calls=3)
    (x,) = make_args(0)
    assert saved_by(compiled, x) == x.numel() // (8 if any(size % 16 == 0 for size in shape) else 1)


ODD_DATA = {
    "a large mean": lambda x: x + 1e4,
    "an outlier that is sampled": lambda x: x.index_fill(0, torch.tensor([len(x) * 487 // 1009], device=x.device), 1e6),
    "a period": lambda x: (torch.arange(len(x), device=x.device) % 300 == 0)[:, None] * 0.7 + x / 1e4,
    "a step": lambda x: x + 1e3 * (torch.arange(len(x), device=x.device) > len(x) // 3)[:, None],
    "one value": lambda x: torch.full_like(x, 0.1),
    "infinities": lambda x: x.index_fill(1, torch.tensor([1], device=x.device), INF),
    "a NaN": lambda x: x.index_fill(0, torch.tensor([len(x) // 2], device=x.device), NAN),
}


@pytest.mark.parametrize("name", ODD_DATA)
def test_a_variance_in_one_pass_is_accurate(kernel_target, name):
    x = ODD_DATA[name](torch.randn(3000, 4, device=kernel_target.device))
    variance, mean = kernel_target.compile(lambda x: torch.var_mean(x, 0), fullgraph=True)(x)
    same([variance, mean], [x.double().var(0).float(), x.double().mean(0).float()], rtol=2e-5)


@pytest.mark.parametrize("length", [1025, 1536, 2048, 4000])
def test_a_variance_reads_once_what_no_program_can_hold(length):
    (graph,) = fxpasses.explain(lambda x: x.var(1))(torch.empty(8, length, 256)).graphs
    (code,) = graph.code.values()
    assert sum(it.shape == (8, length, 256) for step in code.steps for it in step.reads) == 1


def test_batch_norm_takes_two_passes_each_way():
    x = torch.empty(64, 64, 28, 28).contiguous(memory_format=torch.channels_last).requires_grad_()
    norm = nn.BatchNorm2d(64)
    forward, backward = fxpasses.explain(lambda x: norm(x).relu())(x).graphs
    for graph in (forward, backward):
        (code,) = graph.code.values()
        programs = [int(count) for count in re.findall(r"fused_\w+\[(\d+)\]", code.listing)]
        assert sum(count > 100 for count in programs) == 2


def test_a_sum_is_made_in_the_loop_that_stores_its_terms():
    def fn(x):
        return (terms := x.tanh()), terms.sum(0)

    first, _ = fxpasses.explain(fn)(torch.empty(8192, 3072)).kernels
    assert first.source.count("tanh(") == first.source.count("for start in") == 1


@pytest.mark.parametrize(("width", "length"), [(768, 1500), (96, 3136), (1000, 1100)])
def test_a_norm_of_a_transposed_tensor_is_one_kernel(width, length):
    def fn(x, scale):
        return F.layer_norm(x.transpose(1, 2), [width], scale)

    (kernel,) = fxpasses.explain(fn)(torch.empty(1, width, length), torch.empty(width)).kernels
    assert "for start in" not in kernel.source


def test_a_residual_stream_that_begins_transposed_is_turned_once(kernel_target):
    def fn(x, position, weight):
        x = x.t().sin() + position
        for _ in range(3):
            x = x + F.layer_norm(x, [48]) @ weight
        return F.layer_norm(x, [48])

    def make_args(step):
        return [torch.randn(shape, device=kernel_target.device) / 4 for shape in ((48, 70), (70, 48), (48, 48))]

    options = {"templates": ["aten"]}
    check(kernel_target.compile(fn, options=options), fn, make_args, calls=3, atol=1e-4)
    kernels = kernel_target.explain(fn, options=options)(*make_args(0)).kernels
    assert sum("r * 70" in kernel.source for kernel in kernels) == 1


def test_a_tied_embedding_gets_its_gradient_in_one_tensor(kernel_target):
    model = nn.Embedding(50, 16, padding_idx=3).to(kernel_target.device)
    reference = copy.deepcopy(model)

    def fn(model, ids):
        return (model(ids).tanh() @ model.weight.t()).logsumexp(-1).sum()

    ids = torch.randint(8, (40,), device=kernel_target.device)
    kernel_target.compile(fn, fullgraph=True)(model, ids).backward()
    fn(reference, ids).backward()
    same_grads(model, reference, atol=1e-4)
    assert all("aten::new_zeros.default" not in it.ops for it in kernel_target.explain(fn)(model, ids).kernels)


def test_attention_reads_keys_and_values_where_they_lie(kernel_target):
    def fn(x, weight):
        q, k, v = (x @ weight).view(2, 24, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k.contiguous(), v.contiguous())

    def make_args(step):
        return [torch.randn(shape, device=kernel_target.device).half() / 4 for shape in ((2, 24, 8), (8, 96))]

    options = {"templates": ["aten"]}
    check(kernel_target.compile(fn, options=options), fn, make_args, calls=3, rtol=1e-2, atol=1e-3)
    kernels = kernel_target.explain(fn, options=options)(*make_args(0)).kernels
    assert sum("aten::clone.default" in kernel.ops for kernel in kernels) <= 1  # the result's
