"""The lowering rules at their edges: special values, every dtype, bad indices, huge tensors and users' own ops."""

import re
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import fxpasses
from fxpasses.codegen.ir.buffers import is_disjoint
from fxpasses.codegen.ir.values import DTYPES
from fxpasses.codegen.lower import decompositions, pointwise, strides
from fxpasses.codegen.pipeline import lowered, tuned
from fxpasses.codegen.templates import Selector
from fxpasses.devices import InterpreterBackend
from fxpasses.devices.building import compile_binary, compile_kernel
from fxpasses.executable.kernels import Variant
from fxpasses.runtime.launching import kernels_of
from tests.codegen import contract, programs
from tests.processes import run_python

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")
SM_90 = ("cuda", 90, 32)


def short(dtype):
    return str(dtype).removeprefix("torch.")


def check(target, function, *inputs, library_calls=(), **settings):
    """Holds each of the function's named results to the contract. All but `library_calls` must be generated."""
    ours, theirs, results = contract.copy_of(inputs), contract.copy_of(inputs), {}
    report = target.explain(lambda *args: results.update(function(*args)), fullgraph=True, **settings)(*ours)
    expected, reference = function(*theirs), function(*contract.widened(inputs))
    scale = contract.largest(inputs)
    faults = {
        name: contract.difference((results[name], ours), (expected[name], theirs), (reference[name], theirs), scale)
        for name in expected
    }
    assert {name: fault for name, fault in faults.items() if fault} == {}
    assert {name.removeprefix("aten::").split(".")[0] for name in report.library_calls} == set(library_calls)
    assert not any(partition.is_cut for plan in report.plans for partition in plan.partitions)
    return report


@pytest.fixture
def built(monkeypatch):
    """Each kernel that the interpreter is given, with its variant."""
    seen, original = [], InterpreterBackend.compile

    def compile(self, source, variant, device):
        seen.append((source, variant))
        return original(self, source, variant, device)

    monkeypatch.setattr(InterpreterBackend, "compile", compile)
    return seen


def edge_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 7, -20, 1e-3, INF, -INF, NAN], dtype=dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    return torch.tensor([0, 1, -1, 2, -3, 7, 8, 31, 64, torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1]).to(dtype)


def accepts(function, *args):
    try:
        function(*args)
    except (RuntimeError, TypeError):
        return False
    return True


def every_operation(a, b):
    """A function that applies each row of the elementwise tables, each cast and each reduction that eager allows."""
    divisor = {aten.floor_divide, aten.remainder, aten.fmod}  # an integer may not be divided by zero
    calls = {}
    for op in {**pointwise.ARITHMETIC, **pointwise.PREDICATES}:
        forms = [lambda a, b, op=op: op(a, b), lambda a, b, op=op: op(a)]
        if op in divisor and not a.is_floating_point():
            forms = [lambda a, b, op=op: op(a, b | 1)]
        calls |= {str(op): form for form in forms if accepts(form, a, b)}
    for dtype in DTYPES:  # a float that is out of an integer's range converts to anything
        tame = a.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool
        calls[short(dtype)] = lambda a, b, dtype=dtype, tame=tame: (a.nan_to_num(0, 0, 0) if tame else a).to(dtype)
    for name in ("sum", "prod", "amax", "amin", "argmax", "argmin", "any", "all", "cumsum", "cumprod"):
        calls[name] = lambda a, b, name=name: getattr(torch.where(a > b, a, b), name)(1)
    calls = {name: call for name, call in calls.items() if accepts(call, a, b)}
    return lambda a, b: {name: call(a, b) for name, call in calls.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_every_operation_is_right_at_the_edges_and_builds(kernel_target, built, dtype, monkeypatch):
    # With AVX-512, oneDNN makes gelu(inf) NaN. ATen's own kernel gives inf, as oneDNN does with AVX2.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    values = edge_values(dtype).to(kernel_target.device)
    a, b = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
    integer = not dtype.is_floating_point and dtype != torch.bool
    left = ["pow"] * integer + ["cumprod"] * (dtype == torch.float16)
    left += ["hardtanh"] * (dtype == torch.uint8 and accepts(aten.hardtanh, a))
    check(kernel_target, every_operation(a, b), a, b, library_calls=left)
    for source, variant in built:  # the interpreter accepts much that the compiler does not
        assert compile_binary(source, variant, SM_90).code


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)
def test_gelu_of_every_half_is_eagers_or_as_near_to_the_truth(kernel_target, dtype):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    actual = kernel_target.compile(lambda x: F.gelu(x))(x.to(kernel_target.device)).cpu()
    eager = (x.float() * 0.5 * (1 + torch.erf(x.float() * 0.5**0.5))).to(dtype)
    exact = x.double() * 0.5 * torch.erfc(-x.double() * 0.5**0.5)
    torch.testing.assert_close(actual, eager, rtol=torch.finfo(dtype).eps, atol=3e-7, equal_nan=True)
    assert (actual != eager)[x > -2.5].sum() <= 16  # below that, eager's 1 + erf cancels
    errors = [(it.double() - exact)[(x < -2.5) & x.isfinite()].abs().sum() for it in (actual, eager)]
    assert errors[0] <= 1.01 * errors[1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32], ids=short)
def test_a_bound_outside_an_integer_type_does_what_it_does_in_eager(kernel_target, dtype, dynamic):
    forms = [aten.clamp, aten.clamp_min, aten.clamp_max, lambda x, bound: aten.hardtanh(x, 0, bound)]
    x, limits = edge_values(dtype).to(kernel_target.device), torch.iinfo(dtype)
    for bound in (5, limits.min - 3, limits.max + 3):
        allowed = [form for form in forms if accepts(form, x, bound)]
        compiled = kernel_target.compile(lambda forms, x, bound: [form(x, bound) for form in forms], dynamic=dynamic)
        torch.testing.assert_close(compiled(allowed, x, bound), [form(x, bound) for form in allowed])


def test_a_bound_inside_an_integer_type_is_generated(kernel_target):
    x = edge_values(torch.uint8).to(kernel_target.device)
    check(kernel_target, lambda x: {"clamp": x.clamp(0, 255), "hardtanh": F.hardtanh(x, 0, 6)}, x)


def test_empty_operands(kernel_target):
    def function(x, empty, nowhere):
        return {
            "sum": empty.sum(1),
            "prod": empty.prod(),
            "mean": empty.mean(1),
            "var": empty.var(1),
            "any": empty.any(1),
            "all": empty.all(),
            "pad": F.pad(empty, (1, 2), value=3.0),
            "cat": torch.cat([empty, x, empty], 1),
            "index_add": x.index_add(1, nowhere, empty),
            "slice_scatter": x.slice_scatter(empty, 1, 2, 2),
        }

    with torch.device(kernel_target.device):
        check(kernel_target, function, torch.randn(3, 4), torch.empty(3, 0), torch.empty(0, dtype=torch.int64))


@pytest.mark.parametrize("dynamic", [False, True])
def test_diagonals_and_take(kernel_target, dynamic):
    def function(x, index):
        return {
            "above": x.diagonal_scatter(-x.diagonal(1, 2, 0), 1, 2, 0),
            "below": x.diagonal_scatter(-x.diagonal(-2), -2),
            "take": x.transpose(0, 2).take(index),
        }

    with torch.device(kernel_target.device):
        check(kernel_target, function, torch.randn(5, 3, 4), torch.tensor(-7), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_that_tracing_mispredicts(kernel_target, dynamic):
    def function(a, b, mean, variance):
        return {
            "copysign": a.copysign(b[0, 0]),
            "floor_divide": a // b,
            "logical_or": a.logical_or(b),
            "logaddexp": a.logaddexp(b),
            "pow": 2**a,
            "index_fill": b.index_fill(1, torch.arange(-1, 1, device=b.device), 2),
            "zero": b.clone().zero_(),
            "lcm": a.long().lcm(b.long()),
            "binary_cross_entropy": F.binary_cross_entropy(b.sigmoid(), b.sigmoid().contiguous(), reduction="none"),
            "batch_norm": F.batch_norm(a + b, mean, variance),
        }

    with torch.device(kernel_target.device):
        inputs = torch.randn(5, 1, 4).permute(2, 1, 0), torch.randn(5, 3).t(), torch.randn(3), torch.rand(3) + 1
    traced = make_fx(lambda p: torch._decomp.decompositions.binary_cross_entropy(p, p))(torch.rand(3))
    domain_checks = ["_assert_async"] * ("_assert_async" in traced.code)  # only newer versions of torch have them
    check(kernel_target, function, *inputs, dynamic=dynamic, library_calls=["lcm", *domain_checks])


def test_a_gradient_of_zero_has_memory(kernel_target):
    """Autograd's own is a tensor with a null pointer."""
    x = torch.randn(4, device=kernel_target.device, requires_grad=True)
    kernel_target.compile(lambda x: x.sgn() + x)(x).sum().backward()
    assert x.grad.equal(torch.ones_like(x))


def test_only_a_python_number_takes_the_square_root_shortcut(kernel_target):
    x = torch.tensor([-INF, 4.0], device=kernel_target.device)
    check(kernel_target, lambda x: {"number": x**0.5, "tensor": x ** torch.full_like(x, 0.5)}, x)


def test_pooling_picks_eagers_element_among_ties_and_nans(kernel_target):
    x = torch.randint(3, (2, 7, 9), device=kernel_target.device).float()
    x[0, 2, 3:5], x[1, :3] = NAN, -INF

    def function(x):
        return {
            "sliding": F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            "adaptive": F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        }

    check(kernel_target, function, x)


def test_what_a_gpu_would_do_on_pairs_of_16_bit_integers(kernel_target):
    def function(x, y, image):
        return {"shorts": programs.pairs_of_shorts(x, y), "indices": programs.pooled_and_back(image)}

    with torch.device(kernel_target.device):
        x, y = (torch.randint(-(1 << 15), 1 << 15, (1 << 18,), dtype=torch.int16) for _ in range(2))
        check(kernel_target, function, x, y, torch.randn(2, 2, 6, 6).bfloat16())


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_layouts_that_depend_on_the_device(kernel_target, dynamic):
    def function(x, image, places):
        return {
            "fftn": torch.fft.fftn(x + 1),
            "rfft2": torch.fft.rfft2(x, dim=(0, 1)),
            "irfft": torch.fft.irfft(torch.fft.rfft(x, dim=0), dim=0),
            "rfftn": torch.fft.rfftn(x.permute(2, 1, 0).contiguous().permute(2, 1, 0)),
            "ldexp": torch.ldexp(x[0].T[:, None], x[1].T),
            "nll": F.nll_loss(image, places[:, 0].transpose(1, 2) % 3, reduction="none"),
            "unpooled": F.max_unpool2d(image, places, 2),
            "reflected": F.pad(image, (1, 0, 0, 1), "reflect"),
            "replicated": F.pad(x.view(1, 5, 2, 3, 7).movedim(-1, 1), (1,) * 6, "replicate"),
            "shuffled": F.channel_shuffle(image, 3),
            "pixels unshuffled": F.pixel_unshuffle(F.interpolate(image, 4), 2),
            "pixels shuffled": F.pixel_shuffle(torch.cat([image] * 4, 1), 2),
            "pooled rows": F.max_pool1d(x.transpose(1, 2), 2),
            "dropout backward": aten.native_dropout_backward(x[0].T, x[1].T > 0, 2.0),
            "rrelu": F.rrelu(x.transpose(0, 2)),
            "nearest": F.interpolate(x.transpose(0, 2), scale_factor=2),
            "nearest volume": F.interpolate(x.expand(2, 3, 5, 6, 7).clone().transpose(1, 0), 4, mode="nearest-exact"),
            "channels-last volume": F.interpolate(x.view(1, 5, 2, 3, 7).movedim(-1, 1), 4),
        }

    with torch.device(kernel_target.device):
        image = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        inputs = torch.randn(5, 6, 7), *F.max_pool2d(image, 2, return_indices=True)
    actual, expected = kernel_target.compile(function, dynamic=dynamic)(*inputs), function(*inputs)
    assert {name: x.stride() for name, x in actual.items()} == {name: x.stride() for name, x in expected.items()}
    # On a GPU, this FFT is taken a dimension at a time, so it rounds otherwise than eager's.
    torch.testing.assert_close(actual.pop("rfftn"), expected.pop("rfftn"), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual, expected)


def test_an_fft_of_a_size_that_depends_on_the_data():
    def function(x):
        return torch.fft.rfft(x[x[:, 0] > 0])

    x = torch.randn(8, 6)
    torch.testing.assert_close(torch.compile(function, backend="fxpasses", fullgraph=True)(x), function(x))


def test_as_strided_scatter(kernel_target):
    def function(x, source):
        later = x.sin()[2:]
        return {
            "diagonal": x.cos().fill_diagonal_(-9),
            "whole": torch.as_strided_scatter(x, source.repeat(12).view(6, 6), (6, 6), (1, 6), 0),
            "of a view": torch.as_strided_scatter(later, source, (3,), (2,), 14) * 2,
            "from its start": torch.as_strided_scatter(later, source, (3,), (7,)) * 2,
        }

    with torch.device(kernel_target.device):
        check(kernel_target, function, torch.randn(6, 6), torch.randn(3))


def test_ramps_of_integers(kernel_target):
    def function(x):
        options = {"dtype": torch.int64, "device": x.device}
        return {"linear": torch.linspace(4.3, -3, 50, **options) + x, "log": torch.logspace(0.5, 3, 50, **options) + x}

    x = torch.arange(50, device=kernel_target.device)
    check(kernel_target, function, x, library_calls=["linspace", "logspace"])


def test_ramps_of_floats_between_integer_tensors(kernel_target):
    def function(start, end):
        return {ramp.__name__: ramp(start, end, 4, device=end.device) * 2 for ramp in (torch.linspace, torch.logspace)}

    check(kernel_target, function, *(torch.tensor(n, device=kernel_target.device) for n in (0, 3)))


FFTS = {
    "r2c": (aten._fft_r2c.default, torch.float32, True),
    "r2c, both sides": (aten._fft_r2c.default, torch.float32, False),
    "c2c": (aten._fft_c2c.default, torch.complex64, True),
    "c2c, inverse": (aten._fft_c2c.default, torch.complex64, False),
    "c2r": (aten._fft_c2r.default, torch.complex64, 12),
}


@pytest.mark.parametrize("normalization", range(3))
@pytest.mark.parametrize("name", FFTS)
def test_an_fft_taken_a_dimension_at_a_time(name, normalization):
    op, dtype, setting = FFTS[name]
    arguments = torch.randn(5, 6, 7, dtype=dtype), [1, 0, 2], normalization, setting
    torch.testing.assert_close(strides.fft_by_dimension(op, *arguments), op(*arguments), rtol=1e-4, atol=1e-4)


def test_no_fft_is_traced_with_elements_that_overlap():
    with torch._subclasses.FakeTensorMode(), torch._dispatch.python.enable_python_dispatcher():
        x = torch.empty_strided((5, 6, 7), (1, 5, 30), device="cuda")
        graph = make_fx(lambda x: aten._fft_r2c(x, [0, 1, 2], 0, True), decompositions())(x).graph
    graph.eliminate_dead_code()
    fakes = [node.meta["val"] for node in graph.nodes if node.op == "call_function"]
    assert fakes and all(is_disjoint(fake.shape, fake.stride()) for fake in fakes)


INDEXING = {
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "gather from a broadcast": lambda x, i: x[:1].expand(5, 5).gather(0, i[:, None]),
    "gather from a constant": lambda x, i: torch.ones_like(x).gather(0, i[:, None]),
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[:, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_put in place": lambda x, i: x.index_put_((i,), x[0] * 2),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "scatter": lambda x, i: x.scatter(1, i[None], 1.0),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:3], i),
    "one_hot": lambda x, i: F.one_hot(i, 5) * x[0],
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_is_an_error(built, name):
    function, x = INDEXING[name], torch.randn(5, 5)
    compiled = torch.compile(function, backend="fxpasses", options={"interpret": True}, fullgraph=True)
    for last in (4, 5, -1, -5, -6, 1 << 32, -(1 << 40)):
        index = torch.tensor([1, 2, last])
        try:
            expected = function(x.clone(), index)
        except (IndexError, RuntimeError):
            with pytest.raises((IndexError, RuntimeError), match="out of range"):
                compiled(x.clone(), index)
        else:
            torch.testing.assert_close(compiled(x.clone(), index), expected)
    assert any("__assertfail" in compile_kernel(*kernel, SM_90).asm["ptx"] for kernel in built)


def test_an_index_that_is_never_used_is_no_error(kernel_target):
    def function(x, target, index):
        return {"ignored": F.cross_entropy(x, target), "padded": F.pad(x[index], (0, 0, 2, 3))}

    with torch.device(kernel_target.device):
        check(kernel_target, function, torch.randn(3, 5), torch.tensor([1, -100, 4]), torch.tensor([2, -3]))


@pytest.mark.gpu
def test_an_index_out_of_range_stops_the_gpu():
    """In a process of its own, since a failed assertion spoils every later CUDA call."""
    script = """
import os, torch, fxpasses
compiled = torch.compile(lambda x, i: x[i], backend="fxpasses")
x = torch.ones(5, device="cuda")
print(compiled(x, torch.tensor([4], device="cuda")).item())
try:
    compiled(x, torch.tensor([5], device="cuda")).item()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    printed = run_python("-c", script)
    assert printed.startswith("1.0") and "assert" in printed


HUGE = {
    "pointwise": lambda x, i: x + 1,
    "reduction": lambda x, i: x.amax(1),
    "transpose": lambda x, i: x.t().contiguous(),
    "gather": lambda x, i: x[i],
    "strided": lambda x, i: x[:: 1 << 15, 0] + 1,
    "scatter": lambda x, i: x.index_put_((i, i), x.new_ones(())),
}


@pytest.mark.parametrize("name", HUGE)
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_indices_have_64_bits_only_past_2_to_the_31_elements(name, mode):
    for rows, wide in ((1 << 16, False), ((1 << 17) + 2, True)):
        inputs = torch.empty(rows, 1 << 14, dtype=torch.int8, device="meta"), torch.empty(3, device="meta").long()
        graph = make_fx(HUGE[name], decompositions(), tracing_mode=mode)(*inputs).graph
        graph.output_node().args = (graph.output_node().all_input_nodes,)
        target = fxpasses.Target("cuda", "H100")
        plan = tuned(lowered(graph, target), Selector(target)).plan
        assert [variant.wide for source, variant in kernels_of([plan]) if source.ops] == [wide]
    ir = compile_kernel(plan.steps[0].source, Variant(wide=True), SM_90).asm["ttir"]
    assert not re.search(r"(arith\.(muli|addi)|tt\.addptr) .*i32", ir)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HUGE)
def test_tensors_past_2_to_the_31_elements(cuda_target, name):
    rows = (1 << 17) + 2
    x = torch.randint(-100, 100, (rows, 1 << 14), dtype=torch.int8, device="cuda")
    index = torch.tensor([3, -1, -2], device="cuda")
    assert cuda_target.compile(HUGE[name])(x.clone(), index).equal(HUGE[name](x, index))


@torch.library.custom_op("lowering_test::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


softcap.register_fake(lambda x, cap: torch.empty_like(x))


def test_a_registered_decomposition_is_fused_unless_its_op_is_a_cut(kernel_target, monkeypatch):
    monkeypatch.setattr(sys.modules[decompositions.__module__], "_USERS", {})
    x = torch.randn(4, 8, device=kernel_target.device)

    def function(x):
        return {"capped": softcap(x + 1, 3.0) * 2}

    check(kernel_target, function, x, library_calls=["lowering_test::softcap"])
    fxpasses.register_decomposition(softcap)(lambda x, cap: cap * torch.tanh(x / cap))
    assert len(check(kernel_target, function, x).kernels) == 1
    (plan,) = kernel_target.explain(function, split_ops=["lowering_test::softcap"])(x).plans
    assert [partition.is_cut for partition in plan.partitions] == [False, True, False]


def test_only_an_op_takes_a_decomposition():
    with pytest.raises(TypeError, match="needs an op"):
        fxpasses.register_decomposition(torch.tanh)
