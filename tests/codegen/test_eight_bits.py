"""fp8 in kernels, products of two 8-bit operands, and models that torchao has quantized."""

import math
from dataclasses import replace

import pytest
import torch
import torch._higher_order_ops.out_dtype
import torch.nn.functional as F
from torch import nn

from fxpasses import devices
from fxpasses.devices.ptx import unmerged
from tests.codegen.attention.reference import assert_as_close, templates
from tests.comparing import EXACT, same
from tests.conftest import Target

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TEMPLATES = ["matvec", "tiled", "decompose_k", "aten"]


@pytest.mark.parametrize("eight", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_cast_is_eagers(kernel_target, eight, dtype):
    """Every 16-bit pattern, which takes in each tie. In float32, its two neighbours as well."""
    device = kernel_target.device
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device)
    x = patterns.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    if dtype == torch.float32:
        x = torch.cat([x, *(x.nextafter(x.new_tensor(end)) for end in (-math.inf, math.inf))])
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(eight)

    def fn(x, codes):
        return x.to(eight), codes.to(dtype)

    for ours, eager in zip(kernel_target.compile(fn)(x, codes), fn(x, codes)):
        same(ours.float(), eager.float(), **EXACT)
        assert torch.equal(*(y.float().nan_to_num(1).signbit() for y in (ours, eager)))
    assert not kernel_target.explain(fn)(x, codes).library_calls


@pytest.mark.parametrize("eight", [E4M3, E5M2])
@pytest.mark.parametrize("width", [64, 256, 384, 1024, 4096])
def test_rows_are_quantized_whatever_each_thread_holds(cuda_target, eight, width):
    """With two numbers a thread, the assembler has joined a conversion with a half-word that it had yet to compute."""

    def fn(x):
        return (x.float() / x.abs().amax(1, keepdim=True) * 256).to(eight)

    x = torch.randn(24, width, device="cuda").bfloat16()
    same(cuda_target.compile(fn)(x).float(), fn(x).float(), **EXACT)


def test_only_a_conversion_with_another_half_word_is_joined_by_arithmetic():
    converted = "".join(f"cvt.rn.satfinite.e4m3x2.f32 %rs{i}, %r1, %r2;\n" for i in (1, 2))
    assert unmerged(whole := converted + "mov.b32 %r3, {%rs1, %rs2};") == whole
    assert "mad.lo.u32 %r3, %r3, 65536" in unmerged(converted + "mov.b32 %r3, {%rs1, %rs10};")


def test_an_fp8_cache_is_written_and_read(kernel_target):
    def fn(cache, new, at):
        cache[at] = new.to(E4M3)
        return torch.cat([cache[at], torch.full_like(cache[:1], 0.3)]).float()

    cache, new = torch.randn(2, 6, 10, device=kernel_target.device)
    ours, theirs, at = cache.to(E4M3), cache.to(E4M3), torch.tensor([4, 1], device=new.device)
    same(kernel_target.compile(fn)(ours, new[:2], at), fn(theirs, new[:2], at), **EXACT)
    same(ours.float(), theirs.float(), **EXACT)
    assert not kernel_target.explain(fn)(ours, new[:2], at).library_calls


@pytest.mark.parametrize("template", TEMPLATES[1:])
@pytest.mark.parametrize(("m", "n", "k"), [(17, 72, 200), (70, 24, 4104)])
def test_integer_products_are_exact(kernel_target, template, m, n, k):
    a, b = (torch.randint(100, 128, (size, k), dtype=torch.int8, device=kernel_target.device) for size in (m, n))

    def fn(a, b):
        return torch._int_mm(a, b.T) + 1

    options = {"templates": [template]}
    same(kernel_target.compile(fn, options=options)(a, -b), fn(a, -b), **EXACT)
    assert template == "aten" or len(kernel_target.explain(fn, options=options)(a, b).kernels) == 1 + (
        template != "tiled"
    )


@pytest.mark.skipif(torch.__version__ < "2.12", reason="needs a torch whose _int_mm takes uint8")
def test_an_unsigned_integer_product_is_a_library_call():
    def fn(a, b):
        return torch._int_mm(a, b.T) + 1

    target = Target("interpret")
    a, b = torch.randint(256, (17, 200), dtype=torch.uint8), torch.randint(-128, 128, (72, 200), dtype=torch.int8)
    same(target.compile(fn)(a, b), fn(a, b), **EXACT)
    assert target.explain(fn)(a, b).library_calls == ["aten::_int_mm.default"]


@pytest.mark.parametrize("rows", [1, 3])
def test_an_integer_product_inside_out_dtype(kernel_target, rows):
    def fn(a, b):
        return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, a, b.T)

    a, b = (torch.randint(-128, 128, (size, 100), dtype=torch.int8, device=kernel_target.device) for size in (rows, 30))
    same(kernel_target.compile(fn, options={"autotune": True})(a, b), (a.double() @ b.double().T).int(), **EXACT)
    assert not kernel_target.explain(fn)(a, b).library_calls


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("m", "by_row", "kind"), [(1, True, E4M3), (5, False, E5M2), (70, True, E4M3)])
def test_scaled_products(kernel_target, template, m, by_row, kind):
    device, n, k = kernel_target.device, 80, 304
    by_row = by_row and (device, template) != ("cpu", "aten")  # torch's CPU kernel has no scales by row
    a, b = torch.randn(m, k, device=device).to(kind), torch.randn(n, k, device=device).to(E4M3).T
    scales = [torch.rand(size if by_row else (), device=device) + 0.1 for size in ((m, 1), (1, n))]
    bias = torch.randn(n, device=device).bfloat16()

    def fn(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16).relu()

    truth = (a.double() @ b.double() * scales[0] * scales[1] + bias).relu()
    ours = kernel_target.compile(fn, options={"templates": [template]})(a, b, *scales, bias)
    assert_as_close(ours, truth.bfloat16() if by_row and device == "cpu" else fn(a, b, *scales, bias), truth)


def norm_and_project(x, gain, weight, weight_scale):
    x = F.rms_norm(x, x.shape[1:], gain)
    scale = (x.abs().amax(1, keepdim=True) if weight_scale.ndim else gain[0].abs() + 20).float().clamp(min=1e-8) / 448
    return torch._scaled_mm((x / scale).to(E4M3), weight.T, scale, weight_scale, out_dtype=x.dtype).tanh()


def projection(device):
    x, gain, weight = (torch.randn(size, device=device).bfloat16() for size in ((16, 256), 256, (128, 256)))
    return x, gain, weight.to(E4M3), torch.rand((1, 128) if device == "cuda" else (), device=device) / 16


def test_activations_are_quantized_in_the_norms_kernel(kernel_target):
    inputs = projection(kernel_target.device)
    same(kernel_target.compile(norm_and_project)(*inputs), norm_and_project(*inputs), rtol=0, atol=0.05)
    report = kernel_target.explain(norm_and_project)(*inputs)
    assert [kernel.template for kernel in report.kernels] == [None, "tiled"] and not report.library_calls


def test_a_card_without_fp8_calls_the_library(kernel_target, monkeypatch):
    backend = (
        type(devices.backend_for(torch.device("cuda"))) if kernel_target.name == "cuda" else devices.InterpreterBackend
    )
    target = backend.target
    monkeypatch.setattr(backend, "target", lambda self, device: replace(target(self, device), fp8=False))
    inputs = projection(kernel_target.device)
    same(kernel_target.compile(norm_and_project)(*inputs), norm_and_project(*inputs), rtol=0, atol=0.05)
    report = kernel_target.explain(norm_and_project)(*inputs)
    assert "aten::_scaled_mm.default" in report.library_calls and not any("float8" in k.source for k in report.kernels)


CONFIGS = {
    "int8 weights": lambda q: q.Int8WeightOnlyConfig(),
    "int8 weights by group": lambda q: q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
    "int8": lambda q: q.Int8DynamicActivationInt8WeightConfig(),
    "fp8 weights": lambda q: q.Float8WeightOnlyConfig(),
    "int4 weights": lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
    "int8 by int4": lambda q: q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(32)),
    "fp8": lambda q: q.Float8DynamicActivationFloat8WeightConfig(),
    "fp8 by row": lambda q: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
    "int4 in tiles": lambda q: q.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_torchao(kernel_target, name, monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    if kernel_target.device == "cpu" and name in list(CONFIGS)[-3:]:
        pytest.skip("torchao has this form only on a GPU")
    if kernel_target.device == "cpu":  # or some processors get unsigned activations, which no GPU does
        monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: False)
    model = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 64, bias=False))
    model = model.to(kernel_target.device, torch.bfloat16).requires_grad_(False)
    quantization.quantize_(model, CONFIGS[name](quantization))
    x, compiled = (
        torch.randn(24, 256, device=kernel_target.device).bfloat16(),
        kernel_target.compile(model, fullgraph=True),
    )
    with torch.no_grad():
        for _ in range(3):
            same(compiled(x), model(x), rtol=0, atol=0.02)
        report = kernel_target.explain(model)(x)
    assert not report.library_calls and "aten" not in templates(report)
    assert all("bits" in p.product or p.product.startswith(("int_mm", "scaled_mm")) for p in report.products)


@pytest.mark.parametrize(("tiles", "group", "outputs"), [(8, 128, 512), (4, 32, 72), (2, 64, 8), (8, 256, 136)])
def test_torchs_packed_four_bits_are_unpacked_as_its_kernel_does(cuda_target, tiles, group, outputs):
    numbers = torch.randint(256, (outputs, 768 // 2), device="cuda", dtype=torch.uint8)
    weight = nn.Parameter(torch.ops.aten._convert_weight_to_int4pack(numbers, tiles), requires_grad=False)
    scales = nn.Parameter(torch.randn(768 // group, outputs, 2, device="cuda").bfloat16(), requires_grad=False)

    def fn(x):
        return torch.ops.aten._weight_int4pack_mm(x, weight, group, scales)

    compiled = cuda_target.compile(fn, fullgraph=True)
    for rows in (1, 1, 3, 3, 24, 100):
        x = torch.randn(rows, 768, device="cuda").bfloat16()
        assert (compiled(x) - fn(x)).float().norm() < 1e-2 * fn(x).float().norm()
    report = cuda_target.explain(fn)(x[:1])
    assert not report.library_calls and len(report.kernels) == 1


def test_torchaos_nf4_trains_an_adapter(kernel_target):
    quantization = pytest.importorskip("torchao.quantization")
    weight = quantization.to_nf4(torch.randn(128, 256, device=kernel_target.device).bfloat16() / 16)
    x = torch.randn(4, 256, device=kernel_target.device).bfloat16().requires_grad_()

    def fn(x):
        return F.linear(x, weight).tanh()

    same(*(torch.autograd.grad(f(x).sum(), x) for f in (kernel_target.compile(fn), fn)), rtol=0.05, atol=0.05)
    products = kernel_target.explain(fn)(x).products
    assert len(products) == 2 and all("bits" in product.product for product in products)
