"""What a caller holds stays valid, and what a caller changes is seen."""

import torch
from torch import nn

from tests.comparing import CALLS, check, same
from tests.runtime.custom_ops import MIX, Block, mix, mixed


def test_outputs_survive_later_calls(target):
    """Every state of a recurrence stays valid, including those passed back in as inputs."""

    def fn(state, x):
        return mix(state * 0.5 + x).tanh() - state.flip(0)

    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    actual = [torch.randn(6, device=target.device)]
    expected = [actual[0].clone()]
    for _ in range(CALLS):
        x = torch.randn(6, device=target.device)
        actual.append(compiled(actual[-1], x))
        expected.append(fn(expected[-1], x))
    same(actual, expected, "states")
    target.assert_replayed()


def test_input_mutation_happens_once(target):
    """Each call updates the caller's tensors exactly once and leaves earlier ones alone."""

    def fn(count, total, x):
        count.add_(1)
        total.add_(mix(x * count))
        return total / count

    def new_state():
        return torch.zeros((), dtype=torch.int64, device=target.device), torch.zeros(5, device=target.device)

    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    actual, expected = [new_state(), new_state()], [new_state(), new_state()]
    for step, which in enumerate((0, 0, 0, 0, 1, 0, 1)):
        x = torch.randn(5, device=target.device)
        same(compiled(*actual[which], x), fn(*expected[which], x), f"call {step}")
        same(actual, expected, f"state after call {step}")
    target.assert_replayed()


def test_views_stay_views_and_copies_stay_copies(target):
    """Writing to an output changes exactly the tensors that it changes in eager."""

    def fn(x):
        y = mix(x + 1) * 2
        return x[1], x.clone(), y, y.t(), y * 1

    def then_write(f):
        def run(x):
            outputs = f(x)
            for i, output in enumerate(outputs):
                output.add_(2**i)
            return outputs

        return run

    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    check(then_write(compiled), then_write(fn), lambda step: (torch.randn(3, 4, device=target.device),))
    target.assert_replayed()


def test_parameters_reloaded_and_swapped(target):
    """New weights take effect, whether copied in, assigned to `.data` or replaced outright."""
    model = Block().to(target.device)
    compiled = target.compile(model, split_ops=MIX, fullgraph=True)

    def compare(what):
        for _ in range(4):
            x = torch.randn(3, 4, device=target.device)
            with torch.no_grad():
                same(compiled(x), model(x), what)

    compare("original weights")
    model.load_state_dict(Block().state_dict())
    compare("after load_state_dict")
    model.first.weight.data = torch.randn(6, 4, device=target.device)
    compare("after assigning .data")
    model.second.weight = nn.Parameter(torch.randn(2, 6, device=target.device))
    compare("after replacing the parameter")
    target.assert_replayed()


@torch.no_grad()
def test_any_one_weight_may_move(kernel_target):
    model = Block().to(kernel_target.device)
    compiled = kernel_target.compile(model, split_ops=MIX, fullgraph=True)
    abandoned = []
    for weight in model.parameters():
        check(compiled, model, lambda step: (torch.randn(3, 4, device=kernel_target.device),), calls=3)
        abandoned.append(weight.data)
        weight.data = torch.randn_like(weight)
    check(compiled, model, lambda step: (torch.randn(3, 4, device=kernel_target.device),), calls=3)
    kernel_target.assert_replayed()


def test_offset_expanded_and_strided_inputs(target):
    """Inputs may be broadcast, have gaps, and start at a different offset on each call."""

    def fn(window, row, gappy):
        return mix(window[1:] * row[1:]) + gappy.t()[1:], row.sum(0)

    def make_args(step):
        offset = (0, 0, 0, 1, 4, 7)[step]
        window = torch.randn(32, device=target.device)[offset : offset + 16].view(4, 4)
        row = torch.randn(1, 4, device=target.device).expand(4, 4)
        return window, row, torch.randn(8, 12, device=target.device)[::2, 1::3]

    check(target.compile(fn, split_ops=MIX, fullgraph=True), fn, make_args)
    target.assert_replayed()


def test_a_view_keeps_its_dropped_output_alive(target):
    compiled = target.compile(mixed, split_ops=MIX, fullgraph=True)
    inputs = [torch.randn(3, 4, device=target.device) for _ in range(CALLS)]
    rows = [compiled(x)[1].detach() for x in inputs]
    same(rows, [mixed(x)[1] for x in inputs], "views of outputs")
    target.assert_replayed()


@torch.no_grad()
def test_weights_moved_to_new_memory(target):
    """A round trip through another device or dtype keeps the parameter objects and changes their addresses."""
    model = Block().to(target.device)
    compiled = target.compile(model, split_ops=MIX, fullgraph=True)
    abandoned = []
    for _ in range(3):
        check(compiled, model, lambda step: (torch.randn(3, 4, device=target.device),), calls=3)
        abandoned += [p.data for p in model.parameters()]
        model.to("cpu", torch.float64).to(target.device, torch.float32)
        for old in abandoned:
            old.fill_(float("nan"))
    target.assert_replayed()


@torch.no_grad()
def test_instances_that_share_a_compiled_graph_each_replay(target):
    """Per-layer compilation: one graph, many sets of weights, and no recording after the first rounds."""
    layers = [Block().to(target.device) for _ in range(12)]
    compiled = [target.compile(layer, split_ops=MIX, fullgraph=True) for layer in layers]

    def one_round():
        x = torch.randn(3, 4, device=target.device)
        same([layer(x) for layer in compiled], [layer(x) for layer in layers])
        return [target.count(counter) for counter in ("captures", "uncaptured_runs", "replays")]

    for _ in range(3):
        captures, uncaptured_runs, replays = one_round()
    assert target.count("cache_hits") + target.count("cache_misses") <= 1
    for layer in layers:
        layer.first.weight.data.mul_(2)  # `.data` leaves the version alone, so a copy of the weight would go stale
    after = one_round()
    if target.uses_graphs:
        assert after == [captures, uncaptured_runs, replays + 2 * len(layers)]


@torch.no_grad()
def test_instances_that_share_a_compiled_graph_copy_no_weights(cuda_target):
    layers = [nn.Linear(4096, 4096, device="cuda") for _ in range(3)]
    x = torch.randn(2, 4096, device="cuda")
    expected = [layer(x) for layer in layers]
    compiled = [cuda_target.compile(layer, fullgraph=True) for layer in layers]
    before = torch.cuda.memory_allocated()
    for _ in range(4):
        same([layer(x) for layer in compiled], expected, atol=1e-4)
    assert torch.cuda.memory_allocated() - before < layers[0].weight.nbytes
    cuda_target.assert_replayed()
