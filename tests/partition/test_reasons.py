"""The cuts that nobody has to name."""

from unittest import mock

import pytest
import torch
from torch import fx

from fxpasses.partition import apply_partition_pass, cut_reasons, main_device
from tests.partition.ops import (
    assert_same_behaviour,
    capturable,
    compiled_graph,
    cuts,
    kinds,
    ops_of,
    part,
    pattern,
    trace,
    trace_on,
)

aten = torch.ops.aten


def between(middle):
    return lambda x: middle(x.sin()).cos()


HAZARDS = {
    "tag": (part.unsafe, "unsafe_tag"),
    "item": (lambda x: x * x.sum().item(), "host_read"),
    "masked_write": (lambda x: x.index_put((x > 0,), x.sum()), "host_read"),
    "eigh": (lambda x: torch.linalg.eigh(x)[0], "host_read"),
    "svd": (lambda x: torch.linalg.svdvals(x), "host_read"),
    "histc": (lambda x: torch.histc(x), "host_read"),
    "nonzero": (lambda x: x.nonzero().sum(), "data_dependent"),
    "mask": (lambda x: x[x > 0].sum(), "data_dependent"),
    "unique": (lambda x: torch.unique(x).sum(), "data_dependent"),
}


@pytest.mark.parametrize("case", HAZARDS)
@pytest.mark.parametrize("tracer", ["make_fx", "symbolic_trace"])
def test_hazards(case, tracer):
    middle, kind = HAZARDS[case]
    fn, x = between(middle), torch.randn(3, 3)
    if tracer == "make_fx":
        split = apply_partition_pass(trace(fn, x), [])
    else:
        split = apply_partition_pass(fx.symbolic_trace(fn), [], example_inputs=(x,))
    assert pattern(split) == "PcP" and kinds(split)[0] == kind
    assert cuts(split)[0].reasons[0].hint and not split.plan.unchecked
    assert_same_behaviour(split, fn, lambda: (torch.randn(3, 3),))


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x[x.argmax(0)],
        lambda x: x.index_put((x.argmax(0),), x.sum()),
        lambda x: torch.histc(x, min=0, max=1),
        lambda x: x.repeat_interleave(x.argmax(0), dim=0, output_size=3),
        lambda x: torch.where(x > 0, x, 0).masked_fill(x > 1, 2),
        lambda x: x * (x.shape[0] / 2) + x.shape[1] * 2,
    ],
)
def test_their_harmless_relatives_are_captured(middle):
    assert pattern(apply_partition_pass(trace(between(middle), torch.randn(3, 3), tracing_mode="symbolic"), [])) == "P"


@pytest.mark.parametrize("tracer", [fx.symbolic_trace, lambda fn: trace(fn, torch.ones(3), tracing_mode="real")])
def test_what_follows_a_data_dependent_shape_is_cut_without_symbols_too(tracer):
    split = apply_partition_pass(tracer(between(lambda x: (x.nonzero() * 2).sum())), [])
    assert pattern(split) == "PcP" and len(cuts(split)[0].nodes) == 3


def test_asserts_on_data_are_kept():
    class Model(torch.nn.Module):
        def forward(self, x):
            count = x.sum().long().item()
            torch._check(count >= 2)
            return torch.ones(count).sum() + x

    split = apply_partition_pass(torch.export.export(Model(), (torch.ones(3),)), [])
    assert "_assert_scalar" in ops_of(cuts(split)[0])
    assert split(torch.ones(3)).tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        split(torch.zeros(3))


def test_a_float_that_a_cut_reads_never_enters_a_capturable_partition():
    gm = compiled_graph(lambda x, scale: x.sin().pow(scale * 2).cos(), torch.ones(3), 0.5, dynamic=True)
    split = apply_partition_pass(gm, [])
    assert "host_read" in kinds(split)
    assert all(value.dtype != "SymFloat" for p in capturable(split) for value in p.inputs)


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_cpu_work_in_an_accelerators_graph(device):
    def fn(x, scalar):
        on_host = aten.exp(aten._to_copy(x.sin(), device=torch.device("cpu")))
        return (aten._to_copy(on_host, device=x.device) * scalar).cos()

    gm = trace_on(fn, ((3,), device), ((), "cpu"))
    split = apply_partition_pass(gm, [])
    assert main_device(gm.graph).type == device and split.plan.device.startswith(device)
    assert pattern(split) == "PcP" and kinds(split) == ["device_copy", "cpu_op", "device_copy", "cpu_op"]
    alone = [reason for node in gm.graph.nodes for reason in cut_reasons(node, [], main_device(gm.graph))]
    assert alone == list(cuts(split)[0].reasons)


@pytest.mark.parametrize("tracer", [fx.symbolic_trace, lambda fn: trace(fn, torch.ones(3), tracing_mode="real")])
def test_sparse_results(tracer):
    split = apply_partition_pass(tracer(between(lambda x: x.to_sparse().to_dense())), [])
    assert pattern(split) == "PcP" and kinds(split)[0] == "sparse" and len(cuts(split)[0].nodes) == 2


@pytest.mark.parametrize("wrapped", [True, False])
def test_ordered_effects(wrapped):
    def fn(x):
        part.note(x.sin())
        part.note(x)
        return x.cos()

    gm = compiled_graph(fn, torch.ones(2), aot=True) if wrapped else trace(fn, torch.ones(2))
    split = apply_partition_pass(gm, [])
    assert pattern(split) == "Pc" and set(kinds(split)) == {"effect"}
    assert pattern(apply_partition_pass(gm, "part::note")) == "Pcc"


def test_a_collectives_input_is_not_overwritten_before_the_wait():
    def fn(x):
        sent = x.sin()
        pending = torch.ops._c10d_functional.all_gather_into_tensor(sent, 2, "group")
        early = part.baz(x)
        gathered = torch.ops._c10d_functional.wait_tensor(pending)
        sent.add_(early)
        return part.baz(sent), gathered

    split = apply_partition_pass(trace(fn, torch.ones(2)), "part::baz")
    assert pattern(split) == "PcccPc" and kinds(split) == ["collective", "named", "collective", "named"]


def test_a_users_triton_kernel_is_capturable_and_ordered_as_a_write():
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

    def split_with(source):
        kernel = type("Kernel", (), {"cache_key": source})()
        graph = fx.Graph()
        x = graph.placeholder("x")
        before = graph.call_function(part.baz.default, (x,))
        launch = {"kernel_idx": 0, "constant_args_idx": 0, "grid": [(1, 1, 1)], "kwargs": {"out": x}}
        graph.call_function(triton_kernel_wrapper_mutation, kwargs=launch)
        graph.output((before, graph.call_function(part.baz.default, (x,))))
        with mock.patch.multiple(kernel_side_table, id_to_kernel={0: kernel}, constant_args={0: {}}):
            return apply_partition_pass(fx.GraphModule(torch.nn.Module(), graph), "part::baz")

    first, second = split_with("one source"), split_with("another source")
    assert pattern(first) == "cPc" and capturable(first)[0].fingerprint != capturable(second)[0].fingerprint


def test_a_generator_argument():
    graph = fx.Graph()
    x, generator = graph.placeholder("x"), graph.placeholder("generator")
    graph.output(graph.call_function(aten.bernoulli.p, (x, 0.5), {"generator": generator}))
    assert kinds(apply_partition_pass(fx.GraphModule(torch.nn.Module(), graph), [])) == ["rng_state"]


def test_nothing_leaves_an_autocast_region():
    def fn(x):
        with torch.autocast("cpu"):
            low = x @ x
        return part.baz(x) @ x, low

    gm = compiled_graph(fn, torch.ones(2, 2))
    split = apply_partition_pass(gm, "part::baz")
    assert "host_state" in kinds(split) and not torch.is_autocast_enabled("cpu")
    assert_same_behaviour(split, gm, lambda: (torch.randn(2, 2),))


def test_a_wrapper_is_as_capturable_as_its_body():
    class Model(torch.nn.Module):
        def forward(self, x):
            with torch.autocast("cpu"):
                y = part.baz(x.sin() @ x)
            return y.cos()

    program = torch.export.export(Model(), (torch.ones(2, 2),))
    for names, expected in (([], "P"), ("part::baz", "cP")):
        split = apply_partition_pass(program, names)
        assert pattern(split) == expected
        assert_same_behaviour(split, Model(), lambda: (torch.randn(2, 2),))


def test_a_reason_gives_the_users_line():
    def fn(x):
        return part.unsafe(x.sin())

    (cut,) = cuts(apply_partition_pass(compiled_graph(fn, torch.ones(2), aot=True), []))
    line = fn.__code__.co_firstlineno + 1
    assert cut.reasons[0].source == f"test_reasons.py:{line}: return part.unsafe(x.sin())"
    assert "part::unsafe" in str(cut.reasons[0])


def test_a_higher_order_op_that_is_not_known():
    class Unknown(torch._ops.HigherOrderOperator):
        def __call__(self, x):
            return x

    graph = fx.Graph()
    x = graph.placeholder("x")
    graph.output(graph.call_function(Unknown("fxpasses_test_unknown"), (x,)))
    (cut,) = cuts(apply_partition_pass(fx.GraphModule({}, graph), []))
    assert [(reason.kind, reason.hint) for reason in cut.reasons] == [
        ("higher_order", "Call the ops directly, or wrap them in a torch.library.custom_op.")
    ]
