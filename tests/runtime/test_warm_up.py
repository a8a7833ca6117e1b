"""`warm_up` compiles and records every range, and runs the user's ops only for the calls that it is given."""

import copy

import pytest
import torch

import fxpasses
from tests.comparing import LOG, same, same_grads
from tests.runtime.custom_ops import HOST, MIX, Block, mix, mixed
from tests.runtime.test_ranges import LIBRARY, rows

SLOW_STEPS = ("captures", "uncaptured_runs", "partitions_lowered", "kernels_compiled")


def slow_steps(target):
    return [target.count(counter) for counter in SLOW_STEPS]


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x).softmax(0)


@pytest.mark.parametrize("options", [{}, LIBRARY], ids=["templates", "library"])
@pytest.mark.parametrize(("example", "up_to"), [(300, None), (5, 300)])
@torch.no_grad()
def test_a_new_size_replays_on_its_first_call(kernel_target, options, example, up_to):
    model = Counting().to(kernel_target.device)
    reference, compiled = copy.deepcopy(model), kernel_target.compile(model, MIX, options)
    LOG.clear()
    fxpasses.warm_up(compiled, [(rows(example, 4, device=kernel_target.device),)], up_to=up_to)
    assert LOG == ["mix"] and model.calls == 1

    before, sizes = slow_steps(kernel_target), (2, 3, 7, 9, 31, 33, 100, 129, 200, 257, 300)
    for x in (rows(size, 4, device=kernel_target.device) for size in sizes):
        same(compiled(x), reference(x))
    assert slow_steps(kernel_target) == before and kernel_target.count("replays") == 2 * len(sizes)
    assert model.calls == 1 + len(sizes)


def test_two_symbols_and_calls_of_every_form(kernel_target):
    compiled = kernel_target.compile(mixed, MIX, dynamic=True)
    tall, wide = (torch.randn(shape, device=kernel_target.device) for shape in [(12, 3), (4, 7)])
    fxpasses.warm_up(compiled, iter([tall, {"x": wide}, [tall], (wide,)]))
    before = slow_steps(kernel_target)
    for x in (torch.randn(n, m, device=kernel_target.device) for n in (2, 5, 16) for m in (3, 8)):
        same(compiled(x), mixed(x))
    assert slow_steps(kernel_target) == before


def test_capture_sizes_say_how_far(kernel_target):
    compiled = kernel_target.compile(mixed, MIX, {"capture_sizes": range(10, 50, 10)})
    fxpasses.warm_up(compiled, [rows(3, device=kernel_target.device)])
    assert kernel_target.count("captures") == 2 * 4


def test_a_training_step(kernel_target):
    reference = Block().to(kernel_target.device)
    model = copy.deepcopy(reference)
    compiled = kernel_target.compile(model, MIX)

    def step(f, x):
        f.zero_grad()
        f(x).square().mean().backward()

    fxpasses.warm_up(step, [(compiled, rows(20, 4, device=kernel_target.device))])
    before = slow_steps(kernel_target)
    for x in (rows(size, 4, device=kernel_target.device) for size in (3, 6, 12, 24)):
        step(compiled, x), step(reference, x)
        same_grads(model, reference)
    assert slow_steps(kernel_target) == before


def test_it_draws_no_random_numbers_and_runs_no_op_that_is_not_a_cut(kernel_target):
    def fn(x, fixed):
        return mix(x + torch.rand(4, device=x.device)) * torch.ops.cases.rotate(fixed)

    HOST["shift"], fixed = 1, torch.randn(4, device=kernel_target.device)
    compiled, x, draws = kernel_target.compile(fn, MIX), rows(30, 4, device=kernel_target.device), []
    for run in (lambda: fxpasses.warm_up(compiled, [(x, fixed)]), lambda: fn(x, fixed)):
        torch.manual_seed(1)
        LOG.clear()
        run()
        draws.append((torch.rand(3, device=x.device), sorted(LOG)))
    same(*draws)
    compiled(rows(6, 4, device=kernel_target.device), fixed)
    assert kernel_target.count("replays") == 2


def test_sizes_that_no_call_can_have_are_passed_over(kernel_target):
    def fn(x):
        return x * (64 // (len(x) // 4))

    compiled = kernel_target.compile(fn)
    fxpasses.warm_up(compiled, [rows(16, 3, device=kernel_target.device)], up_to=32)
    same(compiled(x := rows(24, 3, device=kernel_target.device)), fn(x))
    assert kernel_target.count("replays") == 1


@torch.no_grad()
def test_the_callers_autocast_does_not_reach_what_is_recorded(kernel_target):
    weight = torch.randn(2, 2, 3, 3, device=kernel_target.device)

    def fn(x):
        with torch.autocast(kernel_target.device, enabled=False):
            return torch.conv2d(x, weight) + 1

    compiled = kernel_target.compile(fn)
    with torch.autocast(kernel_target.device):
        fxpasses.warm_up(compiled, [rows(5, 2, 6, 6, device=kernel_target.device)])
        same(compiled(x := rows(3, 2, 6, 6, device=kernel_target.device)), fn(x), atol=1e-2)
    assert kernel_target.count("replays") == 1


def test_static_sizes_are_recorded_too(kernel_target):
    compiled, x = kernel_target.compile(mixed, MIX), torch.randn(8, device=kernel_target.device)
    with pytest.warns(fxpasses.FxpassesWarning, match="no symbolic size"):
        fxpasses.warm_up(compiled, [x], up_to=64)
    assert kernel_target.count("captures") == 2
    same(compiled(x), mixed(x))
    assert kernel_target.count("captures") == kernel_target.count("replays") == 2


@pytest.mark.parametrize("limit", [{"max_recordings": 2}, {"max_recording_bytes": 100}], ids=lambda it: [*it][0])
def test_it_says_what_it_had_no_room_for(kernel_target, limit):
    compiled = kernel_target.compile(mixed, MIX, limit)
    with pytest.warns(fxpasses.FxpassesWarning, match=f"Raise the option {[*limit][0]}"):
        fxpasses.warm_up(compiled, [rows(100, device=kernel_target.device)])


def test_bad_arguments():
    x = torch.ones(4)
    for fn, calls in [(None, [x]), (mixed, x), (mixed, {"x": x}), (mixed, 3), (mixed, [x, 3])]:
        with pytest.raises(TypeError, match="warm_up"):
            fxpasses.warm_up(fn, calls)
    with pytest.raises(fxpasses.OptionError, match="up_to"):
        fxpasses.warm_up(mixed, [x], up_to=0)
    with pytest.warns(fxpasses.FxpassesWarning, match="ran no graph"):
        fxpasses.warm_up(mixed, [x])
