"""With `Rule(op, capture_if=...)`, a call is one graph if the predicate says yes, and runs in pieces if not."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

import fxpasses
from benchmarks.workloads import Decoder
from fxpasses import Rule
from tests.codegen.random_programs import generate, make_inputs
from tests.comparing import EXACT, same, same_grads
from tests.runtime.custom_ops import HOST, Block, add_square, drain, mix, mixed, remember, rotate
from tests.runtime.test_range_properties import CUTS, KINDS, PROGRAMS
from tests.runtime.test_ranges import rows


def always(*names):
    return [Rule(f"cases::{name}", capture_if=lambda: True) for name in names]


def launches(target, call):
    before = target.count("replays")
    call()
    return target.count("replays") - before


def test_the_predicate_is_asked_once_a_call_and_decides(kernel_target):
    answers, asked = [], []

    def fn(x):
        return rotate(mix(x.sin()) + 1).cos() + rotate(x * 2)

    def predicate():
        asked.append(None)
        return answers[-1]

    compiled = kernel_target.compile(fn, [Rule(op, capture_if=predicate) for op in (mix, rotate)])
    counts = []
    for answer in (True, True, False, False, True, False, True):
        answers.append(answer)
        HOST["shift"], x = 1 if answer else len(answers), torch.randn(8, device=kernel_target.device)
        counts.append(launches(kernel_target, lambda x=x: same(compiled(x), fn(x))))
    assert counts == [0, 1, 0, 3, 1, 3, 1] and len(asked) == len(answers)


def test_ops_that_write_and_return_several_results(kernel_target):
    def fn(x, level):
        out = torch.zeros_like(x)
        add_square(x.sin(), out)
        taken, total = drain(level, out[0].tanh())
        return mix(taken.t()), total * 2, out[2:], level + 1

    compiled = kernel_target.compile(fn, always("add_square", "drain", "mix"), fullgraph=True)
    ours = torch.rand(3, 6, device=kernel_target.device)
    theirs, results = ours.clone(), []
    for x in torch.randn(6, 4, 6, device=kernel_target.device):
        results.append((compiled(x, ours), fn(x, theirs)))
    same(*zip(*results))
    same(ours, theirs)
    assert kernel_target.count("replays") == 5


@pytest.mark.parametrize("seed", range(30_000, 30_000 + PROGRAMS))
@torch._dynamo.config.patch(recompile_limit=64)
def test_random_programs(kernel_target, seed):
    all_sizes, HOST["seen"] = [(5, 8, 3), (7, 8, 3)], []
    program = generate(
        seed, 12, [*KINDS, (CUTS, 5), (["torch.ops.cases.remember({a}.float())"], seed % 3 // 2 * 3)], all_sizes
    )
    print(program.source)
    function = program.function()
    compiled = kernel_target.compile(function, [*always("mix"), remember], fullgraph=True, dynamic=bool(seed % 2))
    for sizes in all_sizes * 3:
        theirs = make_inputs(sizes, kernel_target.device)
        ours = copy.deepcopy(theirs)
        same((compiled(*ours), ours), (function(*theirs), theirs), f"sizes {sizes}", **EXACT)
    assert launches(kernel_target, lambda: compiled(*ours)) <= 1 + program.source.count("remember")


@torch.no_grad()
def test_a_new_size_runs_in_pieces_until_it_has_its_own_graph(kernel_target):
    model = Decoder(16, layers=2, vocab=32, width=32, hidden=32, heads=2, kv_heads=1).to(kernel_target.device)
    compiled = kernel_target.compile(model, [Rule("bench::attention", capture_if=lambda: True)], fullgraph=True)

    def arguments(size):
        tokens = torch.randint(32, (size,), device=kernel_target.device)
        positions = tokens + 1
        torch._dynamo.mark_dynamic(tokens, 0), torch._dynamo.mark_dynamic(positions, 0)
        return tokens, positions

    def call(size):
        given = arguments(size)
        return launches(kernel_target, lambda: same(compiled(*given), model(*given), atol=1e-4))

    fxpasses.warm_up(compiled, [arguments(16)])
    assert [call(size) for size in (16, 5, 6, 5, 5, 6, 12, 16)] == [1, 3, 3, 1, 1, 1, 3, 1]


def test_other_cuts_stay(kernel_target):
    def fn(x):
        return mix(rotate(mix(x + 1) * 2).sin()) + 1

    compiled = kernel_target.compile(fn, [*always("mix"), "cases::rotate"])
    for HOST["shift"] in range(4):
        x = torch.randn(8, device=kernel_target.device)
        count = launches(kernel_target, lambda x=x: same(compiled(x), fn(x)))
    assert count == 2


def test_a_position_is_in_no_key(kernel_target):
    def fn(x, angles, position):
        turn = angles[position]
        return mix(x * turn) * turn + position

    compiled = kernel_target.compile(fn, always("mix"))
    x, angles = torch.randn(8, device=kernel_target.device), torch.randn(40, 8, device=kernel_target.device)
    for position in range(2, 40):
        same(compiled(x, angles, position), fn(x, angles, position))
    assert (kernel_target.count("captures"), kernel_target.count("replays")) == (1, 36)


@pytest.mark.parametrize("pick", [lambda y, n: y[n], lambda y, n: y[-1]], ids=["by a position", "by a size"])
def test_an_op_that_is_given_a_view_at_a_changing_offset(kernel_target, pick):
    def fn(x, n):
        y = x * 2
        return mix(pick(y, n)) + y

    compiled = kernel_target.compile(fn, always("mix"))
    for size, n in [(9, 2), (9, 3), (9, 3), (9, 4), (10, 4), (10, 4), (11, 3), (9, 3)]:
        same(compiled(x := rows(size, 8, device=kernel_target.device), n), fn(x, n))
    kernel_target.assert_replayed()


def test_a_joined_stage_between_cuts_that_keep_their_arguments(kernel_target):
    def fn(x):
        a = x + 1
        return rotate(mix(a * remember(a)) * 3) + 1

    compiled = kernel_target.compile(fn, [*always("mix"), remember, rotate])
    HOST.update(seen=[], shift=1)
    for x in torch.randn(5, 8, device=kernel_target.device):
        same(compiled(x), fn(x))
    assert kernel_target.count("replays") == 4 * 3


def test_training(kernel_target):
    reference = Block().to(kernel_target.device)
    model = copy.deepcopy(reference)
    compiled = kernel_target.compile(model, always("mix"))
    for x in torch.randn(4, 5, 4, device=kernel_target.device):
        compiled(x).square().mean().backward(), reference(x).square().mean().backward()
        same_grads(model, reference)
    assert kernel_target.count("replays") == 3 * 2


def test_it_is_cached_without_its_predicate(kernel_target):
    x = torch.randn(11, device=kernel_target.device)
    for answer, count in ((False, 2), (True, 1)):
        torch.compiler.reset()
        compiled = kernel_target.compile(mixed, [Rule(mix, capture_if=lambda answer=answer: answer)])
        assert [launches(kernel_target, lambda f=compiled: same(f(x), mixed(x))) for _ in range(2)] == [0, count]
    assert kernel_target.count("cache_hits") >= 1


def assert_stays_a_cut(target, op, why):
    def fn(x):
        return op(x.sin()) + 1

    compiled, x = target.compile(fn, [Rule(op, capture_if=lambda: True)]), torch.rand(8, device=target.device)
    with pytest.warns(fxpasses.FxpassesWarning, match=f"{why}.*stay") as caught:
        counts = [launches(target, lambda: same(compiled(x), fn(x))) for _ in range(6)]
    assert counts[-1] == 2 and sum(it.category is fxpasses.FxpassesWarning for it in caught) == 1


def test_an_op_that_keeps_its_argument_stays_a_cut(kernel_target):
    HOST["seen"] = []
    assert_stays_a_cut(kernel_target, remember, "keeps an argument")


@torch.library.custom_op("cases::peek", mutates_args=())
def peek(x: Tensor) -> Tensor:
    return x * x.sum().item()


@torch.library.custom_op("cases::settle", mutates_args=())
def settle(x: Tensor) -> Tensor:
    if torch.cuda.is_current_stream_capturing():  # so that only the capture itself can find it out
        torch.cuda.synchronize()
    return x * 2


peek.register_fake(torch.empty_like)
settle.register_fake(torch.empty_like)


@pytest.mark.parametrize(("op", "why"), [(peek, "waits for the device"), (settle, "cannot be recorded")])
def test_an_op_that_breaks_the_capture_stays_a_cut(cuda_target, op, why):
    assert_stays_a_cut(cuda_target, op, why)


def test_an_op_with_a_tensor_on_the_host_stays_a_cut(cuda_target):
    compiled = cuda_target.compile(lambda x, level: drain(level, level)[1].cuda() + x, always("drain"))
    with pytest.warns(fxpasses.FxpassesWarning, match="stays a cut whatever its capture_if says"):
        compiled(torch.ones(2, device="cuda"), torch.ones(2, 2))


def test_collectives(kernel_target, tmp_path, monkeypatch):
    def fn(x):
        x = collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) + x.cos()
        partial = x * 2
        dist.all_reduce(partial)
        return x + partial

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if kernel_target.device == "cuda" else "gloo"
    dist.init_process_group(backend, (tmp_path / "rendezvous").as_uri(), world_size=1, rank=0)
    try:
        rules = [Rule("_c10d_functional::all_reduce", capture_if=lambda: True)]
        compiled = kernel_target.compile(fn, rules, fullgraph=True)
        inputs = torch.randn(5, 64, device=kernel_target.device)
        same([compiled(x) for x in inputs], [fn(x) for x in inputs])
        assert kernel_target.count("replays") == 4
    finally:
        compiled = None
        torch.compiler.reset()  # NCCL does not shut down while a graph holds its work
        gc.collect()
        dist.destroy_process_group()


@pytest.mark.parametrize("predicate", [True, "yes", lambda q, k: True])
def test_a_bad_predicate(predicate):
    with pytest.raises(fxpasses.OpNameError, match="function of no arguments"):
        Rule(mix, capture_if=predicate)
