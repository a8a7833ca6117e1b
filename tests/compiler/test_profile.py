"""What a report says of each step: its tensors, its modules, its sizes, its warnings and its times."""

import time

import pytest
import torch
from torch import nn

from fxpasses import FxpassesWarning
from fxpasses.compiler.describing import describe
from fxpasses.runtime import profiling

CUT = ["profile_test::pause"]
CLOCK = [0.0]


@torch.library.custom_op("profile_test::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    CLOCK[0] += 1e-3
    return x * 2


pause.register_fake(torch.empty_like)
pause.register_autograd(lambda ctx, grad: pause(grad))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, width, bias=False)

    def forward(self, x):
        return pause(self.up(self.norm(x)).relu().sort().values)


def blocks(count, width, device):
    return nn.Sequential(*(Block(width) for _ in range(count))).to(device).requires_grad_(False)


def steps_of(report):
    return [step for graph in report.graphs for code in graph.code.values() for step in code.steps]


@pytest.mark.parametrize("is_warm", [False, True])
def test_layers_that_share_their_code_each_name_their_own_modules(target, is_warm):
    model, x = blocks(3, 32, target.device), torch.randn(4, 32, device=target.device)
    for _ in range(1 + is_warm):
        (graph,) = target.explain(model, CUT)(x).graphs
    for layer, code in enumerate(graph.code.values()):
        named = {module for step in code.steps for module in step.modules}
        assert {name.removeprefix("fn.") for name in named} == {f"{layer}", f"{layer}.norm", f"{layer}.up"}
        (sort,) = [step for step in code.steps if "sort" in step.name]
        assert [(it.dtype, it.shape) for it in sort.reads] == [("float32", (4, 32))]
        assert [(it.dtype, it.shape) for it in sort.writes] == [("float32", (4, 32)), ("int64", (4, 32))]
    assert graph.timings is None


def test_a_kernel_gives_its_tensors_with_symbolic_sizes_and_a_partition_its_range(target):
    x = torch.randn(12, 48, device=target.device, dtype=torch.float16)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=100)
    report = target.explain(lambda x: x.float().sum(-1))(x)
    ((kernel,), (code,)) = steps_of(report), report.graphs[0].code.values()
    (size,) = code.sizes
    assert (size.value, size.low, size.top, size.most) == (12, 9, 16, 100)
    assert [(it.dtype, it.shape, it.nbytes) for it in kernel.reads] == [("float16", (size.symbol, 48), 12 * 96)]
    assert [(it.dtype, it.shape) for it in kernel.writes] == [("float32", (size.symbol,))]
    report = target.explain(lambda x: x.float().sum(-1), options={"capture_sizes": [10, 40]})(x)
    assert [(it.low, it.top) for code in report.graphs[0].code.values() for it in code.sizes] == [(11, 40)]


def test_a_warning_marks_its_cut_even_if_it_was_given_before(target):
    def model(x):
        y = x.sin()
        return torch.cond(y.sum() > 0, torch.cos, torch.exp, (y,)) + 1

    x = torch.randn(8, device=target.device)
    with pytest.warns(FxpassesWarning, match="runs unfused"):
        target.explain(model)(x)
    (graph,) = target.explain(model)(x).graphs
    (warning,) = graph.warnings
    assert "runs unfused" in warning.message and "torch.cond" in warning.source
    assert warning.partitions == tuple(it.name for it in graph.plan.partitions if it.is_cut)


def test_each_step_and_cut_gets_its_own_time(target, monkeypatch):
    def clock():
        CLOCK[0] += 1e-6
        return CLOCK[0]

    monkeypatch.setattr(profiling, "time", type(time)("time"))
    profiling.time.perf_counter = clock
    model, x = blocks(2, 32, target.device), torch.randn(4, 32, device=target.device)
    (graph,) = target.explain(model, CUT, profile=True)(x).graphs
    target.assert_replayed()
    for partition in graph.plan.partitions:
        timing = graph.timings[partition.name]
        assert timing.total.host_us == pytest.approx(1001 if partition.is_cut else 1)
        if target.uses_graphs and not partition.is_cut:
            assert len(timing.steps) == len(graph.code[partition.name].steps)
            assert sum(step.host_us for step in timing.steps) == pytest.approx(timing.total.host_us)
        if target.device == "cuda":
            assert all(it.gpu_us > 0 for it in (timing.total, *timing.steps))
            assert sum(step.gpu_us for step in timing.steps) <= 1.5 * timing.total.gpu_us
        else:
            assert timing.total.gpu_us is None


def test_a_backward_is_timed_only_if_it_runs(kernel_target):
    x = torch.randn(64, device=kernel_target.device, requires_grad=True)

    def loss(x):
        return pause(x.sin()).sum()

    forward, backward = kernel_target.explain(loss, CUT, profile=True)(x).graphs
    assert forward.timings and backward.timings is None
    graphs = kernel_target.explain(lambda x: loss(x).backward(), CUT, profile=True)(x).graphs
    (backward,) = [graph for graph in graphs if graph.kind == "backward"]
    for partition in (it for it in backward.plan.partitions if it.is_cut or it.capturable):
        timing = backward.timings[partition.name]
        assert timing.total.host_us > 0 and timing.total.gpu_us != 0


@pytest.mark.parametrize(
    ("function", "shapes", "nbytes"),
    [
        (lambda x, y: x + y, [(64, 32), (32,)], 4 * (2 * 64 * 32 + 32)),
        (lambda x: x[:4] * 2, [(64, 32)], 4 * 2 * 4 * 32),
        (lambda x: x.softmax(-1), [(64, 32)], 4 * 2 * 64 * 32),
        (lambda x, w: x @ w.T, [(1, 256), (512, 256)], 4 * (256 + 512 * 256 + 512)),
        (lambda x, w: x @ w.T, [(1024, 1024), (1024, 1024)], 0),
        (lambda q: nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True), [(1, 2, 32, 16)], 0),
    ],
)
def test_bandwidth_counts_the_bytes_that_a_memory_bound_kernel_touches(function, shapes, nbytes, monkeypatch):
    from fxpasses import explain
    from fxpasses.compiler import describing

    seen = []
    monkeypatch.setattr(describing, "describe", lambda it, *rest: seen.append(it) or describe(it, *rest))
    explain(function, options={"templates": ["matvec", "tiled"]} if len(shapes[-1]) == 2 else None)(
        *map(torch.randn, shapes)
    )
    ((plan,),) = [executable.plans for executable in seen]
    assert sum(footprint.bytes_if_memory_bound({}) for footprint in plan.footprints) == nbytes
