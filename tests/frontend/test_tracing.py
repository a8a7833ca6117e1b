import copy
import sys

import pytest
import torch
from torch import nn

from fxpasses.graphs.nodes import storages
from tests.frontend.custom_ops import ordered
from tests.frontend.harness import Backend, compiled


def shapes(graph, positions):
    inputs = graph.gm.graph.find_nodes(op="placeholder")
    return sorted(sorted(inputs[i].meta["val"].shape) for i in positions)


@pytest.mark.parametrize("effect", [False, True])
def test_static_saved_and_internal_positions(effect):
    layer, marked = nn.Linear(3, 5, bias=False), torch.randn(5)
    torch._dynamo.mark_static_address(marked, guard=False)

    def fn(x):
        if effect:
            ordered(x.detach())
        return (layer(x).sin() * marked).exp()

    fast, backend = compiled(fn, eager_backward=True)
    fast(torch.randn(2, 3, requires_grad=True))
    forward, backward = backend.graphs
    assert (forward.kind, backward.kind) == ("forward", "backward")
    for graph in backend.graphs:
        assert shapes(graph, graph.static_inputs) == [[3, 5], [5]]
        flags = [node.meta["static"] for node in graph.gm.graph.find_nodes(op="placeholder")]
        assert {i for i, flag in enumerate(flags) if flag} == graph.static_inputs
    assert shapes(backward, backward.saved_inputs)[:2] == [[2, 3], [2, 5]]
    outputs = [node.meta["val"] for node in forward.gm.graph.output_node().args[0]]
    assert [outputs[i].shape for i in forward.internal_outputs] == [(2, 5)]
    assert not storages([outputs[i] for i in forward.internal_outputs]) & storages(outputs[int(effect)])


def test_retain_graph_after_a_plain_backward():
    fast, x = compiled(lambda x: (x @ x).sin().sum())[0], torch.ones(2, 2, requires_grad=True)
    (once,) = torch.autograd.grad(fast(x), x)
    loss = fast(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * once)


def test_plain_inference_has_one_frame_and_still_counts_writes():
    callers = []

    def runner(gm):
        def run(args):
            callers.append(sys._getframe(2).f_code.co_filename)
            return list(gm(*(argument.data for argument in args)))  # as a kernel would, unseen by autograd

        return run

    x = torch.zeros(2)
    with torch.no_grad():
        assert compiled(lambda x: x.add_(1) * 2, runner=runner)[0](x).tolist() == [2, 2]
    assert x._version == 1 and "_dynamo" in callers[0]


def test_autocast_is_off_while_a_graph_runs():
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    with torch.no_grad(), torch.autocast("cpu"):
        assert compiled(fn)[0](torch.ones(2, 2)).dtype == torch.float32


def test_inference_with_aliases_keeps_them():
    with torch.no_grad():
        x = torch.zeros(4)
        view, total = compiled(lambda a, b: (a.add_(1)[1:], b.sum()))[0](x, x[:2])
    assert total == 2 and view._base is x


def test_dynamo_does_not_trace_a_backward_inside_a_compiled_function():
    traced = []

    def runner(gm):
        def run(args):
            traced.append(torch.compiler.is_dynamo_compiling())
            return list(gm(*args))

        return run

    torch.compile(lambda x: x.sin().sum().backward(), backend=Backend(runner=runner))(torch.ones(2, requires_grad=True))
    assert traced == [False, False]


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_under_autocast_with_a_compiled_optimizer(dynamic):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.GELU())
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.Adam(m[0].parameters(), lr=0.1) for m in (model, twin))
    fast, step = compiled(model, dynamic=dynamic)[0], torch.compile(ours.step, backend=Backend())
    for _ in range(2):
        x = torch.randn(5, 4)
        for forward, update in (fast, step), (twin, theirs.step):
            with torch.autocast("cpu", torch.bfloat16):
                loss = forward(x).float().square().mean()
            loss.backward()
            update()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-2, rtol=1e-2)


class Stack(nn.Sequential):
    def forward(self, x):  # Dynamo starts no graph in torch's own code
        return super().forward(x)


def test_ddp_splits_the_graph_by_bucket():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = Stack(nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2))
        twin, backend, x = copy.deepcopy(model), Backend(), torch.randn(3, 600)
        torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    twin(x).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    forwards = [graph for graph in backend.graphs if graph.kind == "forward"]
    assert len(forwards) > 1 and sum(len(graph.static_inputs) for graph in forwards) == 6


def test_compiled_autograd():
    x = torch.ones(3, requires_grad=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=Backend())):
        x.sin().sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
