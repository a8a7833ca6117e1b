"""Matrix products: every template against a float64 reference, what they fuse, and how one is chosen."""

import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxpasses
from fxpasses.backend import make_backend
from fxpasses.compiler.report import Report
from fxpasses.devices import InterpreterBackend
from fxpasses.errors import TritonFailed

TILE = {"block_m": 16, "block_n": 32, "block_k": 32}
CONFIGURATIONS = {
    "matvec": ("matvec", {"block_n": 16, "block_k": 64}),
    "matvec-swap": ("matvec", {"block_n": 16, "block_k": 64, "swap": 1}),
    "tiled": ("tiled", TILE),
    "tiled-swap": ("tiled", {**TILE, "swap": 1}),
    "decompose_k": ("decompose_k", {**TILE, "k_split": 3}),
    "decompose_k-swap": ("decompose_k", {**TILE, "k_split": 3, "swap": 1}),
    "aten": ("aten", {}),
}
DTYPES = [torch.float16, torch.bfloat16, torch.float32]

every_configuration = pytest.mark.parametrize("configuration", CONFIGURATIONS)


class Compiled:
    """A compiled function that also shows what was generated for it."""

    def __init__(self, target, fn, options=None, **kwargs):
        self.records = []
        backend = make_backend(lambda record, _: self.records.append(record))
        self.call = torch.compile(fn, backend=backend, options=target.options(options=options), **kwargs)

    def __call__(self, *args):
        return self.call(*args)

    @property
    def report(self):
        return Report(tuple(self.records))

    @property
    def launches(self):
        return [step for record in self.records for code in record.code.values() for step in code.steps]


@contextmanager
def forced(target, fn, template, parameters, **kwargs):
    with fxpasses.override_heuristic(template, lambda problem, card: [parameters]):
        compiled = Compiled(target, fn, {"templates": [template]}, **kwargs)
        yield compiled
    assert compiled.report.products
    for product in compiled.report.products:
        assert product.template == template and parameters.items() <= product.parameters.items()


def randn(target, *shape, dtype=torch.float32):
    return torch.randn(shape, device=target.device).to(dtype)


def assert_accurate(actual, fn, *args):
    """No further from float64 than twice eager's own error, plus rounding."""
    results = actual, fn(*args), fn(*(arg.double() for arg in args))
    for ours, eager, exact in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        assert (ours.shape, ours.dtype, ours.stride()) == (eager.shape, eager.dtype, eager.stride())
        if exact.numel():
            rounding = max(torch.finfo(ours.dtype).eps, 1e-6) * exact.abs().max()
            assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max() + rounding


def run(target, configuration, fn, *args):
    """Checks the first call, the recording and a replay, which must agree bit for bit."""
    with forced(target, fn, *CONFIGURATIONS[configuration], dynamic=False) as compiled:
        first = compiled(*args)
        assert_accurate(first, fn, *args)
        for _ in range(2):
            torch.testing.assert_close(compiled(*args), first, rtol=0, atol=0)
    return compiled


# Results


@every_configuration
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_prime_sizes(kernel_target, configuration, dtype):
    def fn(a, b, bias, p, q):
        return a @ b, torch.addmm(bias, a, b * 2), torch.bmm(p, q)

    shapes = (7, 131), (131, 37), (37,), (2, 3, 67), (2, 67, 5)
    run(kernel_target, configuration, fn, *(randn(kernel_target, *shape, dtype=dtype) for shape in shapes))
    kernel_target.assert_replayed()


@every_configuration
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 200), (1, 33, 97), (33, 1, 97), (17, 18, 1), (3, 5, 2)])
def test_degenerate_sizes(kernel_target, configuration, m, n, k):
    a, b = randn(kernel_target, m, k), randn(kernel_target, k, n)
    run(kernel_target, configuration, lambda a, b: torch.mm(a, b), a, b)


@pytest.mark.parametrize("template", ["matvec", "tiled", "decompose_k", "aten"])
def test_empty_products(kernel_target, template):
    def fn(a, b, bias):
        return a[:, :0] @ b[:0], torch.addmm(bias, a[:, :0], b[:0], beta=2), a[:0] @ b

    args = randn(kernel_target, 3, 4), randn(kernel_target, 4, 5), randn(kernel_target, 5)
    assert_accurate(kernel_target.compile(fn, options={"templates": [template]})(*args), fn, *args)


LAYOUTS = {
    "transposed": lambda make, rows, columns: make(columns, rows).t(),
    "sliced": lambda make, rows, columns: make(rows + 2, columns + 5)[1:-1, 3:-2],
    "stepped": lambda make, rows, columns: make(2 * rows, 3 * columns)[::2, ::3],
    "expanded": lambda make, rows, columns: make(1, columns).expand(rows, columns),
}


@every_configuration
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_operands(kernel_target, configuration, layout):
    def make(*shape):
        return randn(kernel_target, *shape, dtype=torch.bfloat16)

    bias, a, b = (LAYOUTS[layout](make, *shape) for shape in [(5, 19), (5, 101), (101, 19)])
    run(kernel_target, configuration, lambda bias, a, b: torch.addmm(bias, a, b), bias, a, b)


@every_configuration
def test_nothing_beside_a_slice_is_read(kernel_target, configuration):
    a, b = (torch.full(shape, math.nan, device=kernel_target.device) for shape in [(8, 128), (128, 32)])
    a[1:6, 2:99], b[3:100, 4:23] = randn(kernel_target, 5, 97), randn(kernel_target, 97, 19)
    run(kernel_target, configuration, lambda a, b: a[1:6, 2:99] @ b[3:100, 4:23], a, b)


@every_configuration
def test_alpha_and_beta(kernel_target, configuration):
    def fn(a, b, row, column, scalar, nans):
        return (
            torch.addmm(row, a[0], b[0], alpha=0.5, beta=-3),
            torch.addmm(column, a[1], b[1], alpha=-2),
            torch.addmm(scalar, a[0], b[1], beta=0.25),
            torch.addmm(nans, a[1], b[0], beta=0, alpha=1.5),
            torch.baddbmm(row, a, b, alpha=3, beta=2),
            torch.baddbmm(nans, a, b, beta=0),
        )

    args = [randn(kernel_target, *shape) for shape in [(2, 3, 70), (2, 70, 9), (9,), (3, 1), ()]]
    run(kernel_target, configuration, fn, *args, torch.full((3, 9), math.nan, device=kernel_target.device))


@every_configuration
def test_bias_and_epilogue_apply_once(kernel_target, configuration):
    def fn(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    shapes = (2, 3, 130), (21, 130), (21,), (2, 3, 21)
    args = [randn(kernel_target, *shape, dtype=torch.float16) for shape in shapes]
    compiled = run(kernel_target, configuration, fn, *args)
    assert len(compiled.launches) == (2 if configuration.startswith(("decompose_k", "aten")) else 1)


@every_configuration
@pytest.mark.parametrize("symbolic", ["k", "mnk"])
def test_symbolic_sizes_compile_once(kernel_target, configuration, symbolic):
    def fn(a, b):
        return (a @ b).relu()

    with forced(kernel_target, fn, *CONFIGURATIONS[configuration]) as compiled:
        for m, n, k in [(5, 19, 257), (2, 35, 3), (18, 4, 96), (3, 7, 401)]:
            m, n = (m, n) if symbolic == "mnk" else (5, 19)
            a, b = randn(kernel_target, m, k), randn(kernel_target, k, n)
            torch._dynamo.mark_dynamic(a, [0, 1] if symbolic == "mnk" else [1])
            torch._dynamo.mark_dynamic(b, [0, 1] if symbolic == "mnk" else [0])
            assert_accurate(compiled(a, b), fn, a, b)
    assert len(compiled.records) == 1


@pytest.mark.parametrize("k_split", [1, 2, 7, 20, 64])
def test_any_k_split(kernel_target, k_split):
    a, b = randn(kernel_target, 4, 631), randn(kernel_target, 631, 6)
    parameters = {**TILE, "block_k": 16, "k_split": k_split}
    with forced(kernel_target, lambda a, b: a @ b, "decompose_k", parameters) as compiled:
        assert_accurate(compiled(a, b), torch.mm, a, b)


def test_partial_sums_are_float32(kernel_target):
    """Each half of K sums to a number that float16 cannot hold."""
    a = torch.full((2, 128), 64.0, dtype=torch.float16, device=kernel_target.device)
    b = torch.cat([a[:, :64].t(), -a[:, :64].t()])
    with forced(kernel_target, lambda a, b: a @ b, "decompose_k", {**TILE, "k_split": 2}) as compiled:
        assert compiled(a, b).eq(0).all()


@pytest.mark.parametrize("template", ["matvec", "tiled", "decompose_k"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 50, 300), (6, 23, 1031), (70, 1, 40)])
def test_default_parameters(kernel_target, template, m, n, k):
    x, weight = randn(kernel_target, m, k, dtype=torch.bfloat16), randn(kernel_target, n, k, dtype=torch.bfloat16)
    compiled = Compiled(kernel_target, lambda x, w: F.linear(x, w), {"templates": [template]})
    assert_accurate(compiled(x, weight), F.linear, x, weight)


def test_a_long_skinny_product_is_split_by_default(cuda_target):
    a, b = randn(cuda_target, 32, 32768, dtype=torch.bfloat16), randn(cuda_target, 32768, 32, dtype=torch.bfloat16)
    compiled = Compiled(cuda_target, lambda a, b: a @ b)
    first = compiled(a, b)
    assert_accurate(first, torch.mm, a, b)
    assert all(torch.equal(compiled(a, b), first) for _ in range(20))
    assert [(p.template, p.origin) for p in compiled.report.products] == [("decompose_k", "heuristic")]
    assert not compiled.report.library_calls


# Fusion

fusing = pytest.mark.parametrize(("configuration", "rows"), [("matvec", 1), ("tiled", 5), ("tiled-swap", 5)])


@fusing
def test_gate_and_up_are_one_kernel(kernel_target, configuration, rows):
    def fn(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    args = [randn(kernel_target, *shape, dtype=torch.bfloat16) for shape in [(rows, 96), (40, 96), (40, 96)]]
    assert len(run(kernel_target, configuration, fn, *args).launches) == 1


@fusing
def test_separate_q_k_and_v_share_a_launch(kernel_target, configuration, rows):
    def fn(x, q, k, v):
        return F.linear(x, q), F.linear(x, k), F.linear(x, v)

    args = [randn(kernel_target, size, 96, dtype=torch.bfloat16) for size in (rows, 64, 16, 16)]
    compiled = run(kernel_target, configuration, fn, *args)
    assert len(compiled.launches) == 1  # so nothing concatenates the weights
    args[2].neg_()
    assert_accurate(compiled(*args), fn, *args)


@fusing
def test_a_norm_before_a_product(kernel_target, configuration, rows):
    def fn(x, scale, weight):
        return F.linear(F.rms_norm(x, (96,), scale, 1e-5), weight)

    args = [randn(kernel_target, *shape, dtype=torch.bfloat16) for shape in [(rows, 96), (96,), (40, 96)]]
    assert len(run(kernel_target, configuration, fn, *args).launches) <= (1 if rows == 1 else 2)


# Choosing


def products(target, options):
    return target.explain(lambda a, b: a @ b, options=options)(randn(target, 20, 96), randn(target, 96, 24)).products


def test_a_choice_that_cannot_be_built_is_skipped(kernel_target):
    offered = [{"block_m": 8}, {"block_m": 256, "block_k": 1024}, {"block_n": 24}, {"colour": 1}, {"block_m": 64}]
    with fxpasses.override_heuristic("tiled", lambda problem, card: offered):
        (product,) = products(kernel_target, {"templates": ["tiled"]})
    assert (product.template, product.parameters["block_m"]) == ("tiled", 64)


def test_a_template_that_cannot_apply_gives_way(kernel_target):
    with fxpasses.override_heuristic("matvec", lambda problem, card: []):
        (product,) = products(kernel_target, {"templates": ["matvec"]})
    assert product.template != "matvec"


def test_an_override_lasts_for_its_block_and_its_op(kernel_target):
    def k_split():
        return products(kernel_target, {"templates": ["decompose_k"]})[0].parameters["k_split"]

    before = k_split()
    with fxpasses.override_heuristic("decompose_k", lambda problem, card: [{"k_split": problem.k - 1}], op="mm"):
        with fxpasses.override_heuristic("decompose_k", lambda problem, card: [{"k_split": 77}], op="bmm"):
            assert k_split() == 95
    with fxpasses.override_heuristic("decompose_k", lambda problem, card: [{"k_split": 77}], device_type="xpu"):
        assert k_split() == before
    assert kernel_target.count("candidates_timed") == 0


def test_tuning_leaves_the_users_tensors_and_seed_alone(kernel_target):
    def fn(a, b, total):
        total.add_(a @ b)
        return total.relu()

    args = [randn(kernel_target, *shape) for shape in [(4, 160), (160, 24), (4, 24)]]
    copies = [arg.clone() for arg in args]
    rng_state = torch.cuda.get_rng_state if args[0].is_cuda else torch.get_rng_state
    state = rng_state()
    compiled = Compiled(kernel_target, fn, {"autotune": True, "cache": False})
    torch.testing.assert_close((compiled(*args), args), (fn(*copies), copies), rtol=1e-4, atol=1e-4)
    assert torch.equal(rng_state(), state)
    assert [product.origin for product in compiled.report.products] == ["autotune"]
    assert kernel_target.count("candidates_timed") > 2


def test_a_table_pins_what_tuning_found(kernel_target, tmp_path):
    def fn(a, b):
        return (a @ b).tanh()

    options = {"lookup_table": tmp_path / "table.json", "autotune": True, "cache": False}
    args = randn(kernel_target, 4, 160), randn(kernel_target, 160, 24)
    tuned = kernel_target.explain(fn, options=options)(*args)
    timed = kernel_target.count("candidates_timed")
    pinned = kernel_target.explain(fn, options=options)(*args)
    assert [product.origin for product in tuned.products + pinned.products] == ["autotune", "table"]
    assert (pinned.kernels, pinned.library_calls) == (tuned.kernels, tuned.library_calls)
    assert kernel_target.count("candidates_timed") == timed > 0


@pytest.mark.parametrize("error", [fxpasses.CompileError, TritonFailed])
def test_only_a_candidate_that_triton_refuses_warns(monkeypatch, recwarn, error):
    def refuse(backend, source, variant, device):
        raise error("no")

    monkeypatch.setattr("fxpasses.runtime.kernels._LOADED", {})
    monkeypatch.setattr(InterpreterBackend, "compile", refuse)
    options = {"interpret": True, "autotune": True, "cache": False}
    report = fxpasses.explain(lambda a, b: a @ b, options=options)(torch.randn(16, 32), torch.randn(32, 16))
    assert [product.template for product in report.products] == ["aten"]
    assert any("dropped a candidate" in str(warning.message) for warning in recwarn) == (error is TritonFailed)


def test_a_candidate_with_a_wrong_result_is_dropped_with_a_warning(monkeypatch):
    launch = InterpreterBackend.launch

    def skipping_half(backend, task, stream):
        launch(backend, replace(task, programs=task.programs // 2), stream)

    monkeypatch.setattr(InterpreterBackend, "launch", skipping_half)
    options = {"interpret": True, "autotune": True, "cache": False}
    with pytest.warns(fxpasses.FxpassesWarning, match="gave a wrong result.*bug"):
        report = fxpasses.explain(lambda a, b: a @ b, options=options)(torch.randn(16, 32), torch.randn(32, 16))
    assert [product.template for product in report.products] == ["aten"]
