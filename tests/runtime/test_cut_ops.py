"""Whatever a cut op does with its arguments and results, the program behaves as in eager."""

import pytest
import torch
from torch import Tensor

from tests.comparing import CALLS, EXACT, LOG, check, same
from tests.runtime.custom_ops import HOST, MIX, add_square, drain, lookup, mix, note, remember, rotate


def test_values_cross_several_cuts(target):
    """Fresh op results, and views made before a cut, reach every later partition."""

    def fn(x):
        early = x.sin()
        column = early[:, 1:2]
        middle = mix(early * 2) + 1
        late = mix(middle.tanh())
        return late * column + middle, early

    compiled = target.compile(fn, split_ops=MIX, fullgraph=True)
    check(compiled, fn, lambda step: (torch.randn(3, 5, device=target.device),))
    target.assert_replayed()


def test_split_op_mutates_and_returns_tuple(target):
    """An op may both update its argument and return several tensors."""

    def fn(level, rate):
        before = level * 3
        taken, total = drain(level, rate.sigmoid())
        return before - level, taken.cos(), total

    compiled = target.compile(fn, split_ops=["cases::drain"], fullgraph=True)
    check(compiled, fn, lambda step: tuple(torch.randn(3, 4, device=target.device) for _ in range(2)))
    target.assert_replayed()


def test_split_op_writes_views_and_returns_none(target):
    """Writes into slices of an input and of a fresh zero tensor land once, in the right place."""

    def fn(x, cache):
        scratch = torch.zeros(2, 4, device=x.device)
        add_square(x + 1, scratch[1])
        add_square(scratch.sum(0) / 4, cache[:, 2])
        return scratch * 2, cache.sum(1)

    def make_args(step):
        return torch.randn(4, device=target.device), torch.randn(4, 3, device=target.device)

    check(target.compile(fn, split_ops=["cases::add_square"], fullgraph=True), fn, make_args)
    target.assert_replayed()


def test_effects_keep_count_and_order(target):
    """Effectful ops with no result run once each per call, in program order."""

    def fn(x, y):
        note(y.exp(), "first")
        note(x, "again")
        note(x, "again")
        z = x * y
        note(z, "last")
        return z + 1

    compiled = target.compile(fn, split_ops=["cases::note"], fullgraph=True)
    check(compiled, fn, lambda step: tuple(torch.randn(5, device=target.device) for _ in range(2)))
    target.assert_replayed()


def test_split_op_reads_host_state(target):
    """A split op sees current Python state on every call, even when its input is a constant."""

    def fn(x):
        weights = rotate(torch.arange(7.0, device=x.device))
        return rotate(x * weights) - x

    def make_args(step):
        HOST["shift"] = step
        return (torch.randn(7, device=target.device),)

    check(target.compile(fn, split_ops=["cases::rotate"], fullgraph=True), fn, make_args)
    target.assert_replayed()


def test_split_op_returns_its_own_buffer(target):
    """Buffers owned by an op are read afresh and never used as scratch or staging space."""

    def fn(x):
        return (lookup(x.abs()) * 3 + x).relu()

    compiled = target.compile(fn, split_ops=["cases::lookup"], fullgraph=True)
    tables = [torch.randn(8, device=target.device) for _ in range(2)]
    originals = [table.clone() for table in tables]
    for step, which in enumerate((0, 0, 0, 1, 0, 1)):
        HOST["table"] = tables[which]
        x = torch.randn(8, device=target.device)
        same(compiled(x), (originals[which] * 3 + x).relu(), f"call {step}")
        same(tables, originals, "the op's buffers", **EXACT)
    target.assert_replayed()


def test_split_op_keeps_its_input(target):
    """A tensor that an op holds on to keeps its value through later calls."""

    def fn(x):
        return remember(x + 1).sin()

    compiled = target.compile(fn, split_ops=["cases::remember"], fullgraph=True)
    inputs = [torch.randn(6, device=target.device) for _ in range(CALLS)]
    HOST["seen"] = []
    for x in inputs:
        same(compiled(x), ((x + 1) * 2).sin())
    same(HOST["seen"], [x + 1 for x in inputs], "tensors kept by the op")
    target.assert_replayed()


@torch.library.custom_op("cases::powers", mutates_args=())
def powers(x: Tensor, count: int) -> list[Tensor]:
    LOG.append("powers")
    return [x ** (i + 1) for i in range(count)]


powers.register_fake(lambda x, count: [torch.empty_like(x) for _ in range(count)])


@torch.library.custom_op("cases::half_rows", mutates_args=())
def half_rows(x: Tensor) -> tuple[Tensor, int]:
    LOG.append("half_rows")
    return -x, x.shape[0] // 2


half_rows.register_fake(lambda x: (torch.empty_like(x), x.shape[0] // 2))


@torch.library.custom_op("cases::count_positive", mutates_args=())
def count_positive(x: Tensor) -> int:
    LOG.append("count_positive")
    return int((x > 0).sum())


count_positive.register_fake(lambda x: torch.library.get_ctx().new_dynamic_size())


def test_split_op_returns_a_list(target):
    def fn(x):
        first, _, third = powers(x.cos(), 3)
        return first - third, third

    compiled = target.compile(fn, split_ops=["cases::powers"], fullgraph=True)
    check(compiled, fn, lambda step: (torch.randn(5, device=target.device),))
    target.assert_replayed()


def test_split_op_returns_a_size_beside_a_tensor(target):
    def fn(x):
        negated, half = half_rows(x + 1)
        return negated[:half].exp() + half

    rows = (4, 4, 4, 10, 10, 10, 4, 7)
    compiled = target.compile(fn, split_ops=["cases::half_rows"], fullgraph=True, dynamic=True)
    check(compiled, fn, lambda step: (torch.randn(rows[step], 3, device=target.device),), len(rows))
    target.assert_replayed()


def test_split_op_returns_a_size_that_depends_on_the_data(target):
    def fn(x):
        count = count_positive(x * 2)
        return x + count, x.new_ones(count) * x.sum()

    def make_args(step):
        return (torch.arange(8.0, device=target.device) - (2, 2, 2, 5, 9, 2)[step],)

    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        check(target.compile(fn, split_ops=["cases::count_positive"], fullgraph=True), fn, make_args)
    target.assert_replayed()


@torch.library.custom_op("cases::remember_sometimes", mutates_args=())
def remember_sometimes(x: Tensor) -> Tensor:
    if HOST["keep"]:
        HOST["seen"].append(x[1:])
    return x * 2


remember_sometimes.register_fake(lambda x: torch.empty_like(x))


def test_split_op_starts_keeping_views_of_its_input_after_the_recording(target):
    """The first call cannot show what an op will keep later."""

    def fn(x):
        return remember_sometimes(x + 1).sin().cumsum(0)

    compiled = target.compile(fn, split_ops=["cases::remember_sometimes"], fullgraph=True)
    inputs = [torch.randn(6, device=target.device) for _ in range(8)]
    HOST["seen"] = []
    for step, x in enumerate(inputs):
        HOST["keep"] = step in (4, 5)
        same(compiled(x), ((x + 1) * 2).sin().cumsum(0), f"call {step}")
    same(HOST["seen"], [x[1:] + 1 for x in inputs[4:6]], "views kept by the op")
    target.assert_replayed()


def test_mutating_split_op_gets_the_callers_cache_and_not_a_clone(target):
    def fn(level, rate):
        return drain(level, rate.sigmoid())[0] + 1

    compiled = target.compile(fn, split_ops=["cases::drain"], fullgraph=True)
    level = torch.randn(3, 4, device=target.device)
    for _ in range(CALLS):
        compiled(level, torch.randn_like(level))
        assert HOST.pop("level_address") == level.data_ptr()
    target.assert_replayed()


@torch.library.custom_op("cut_ops::add_into", mutates_args=("out",))
def add_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.add_(x)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("named", [False, True], ids=["library call", "cut"])
def test_an_op_writes_a_slice_of_a_cache_that_lies_within_a_pool(target, named, dynamic):
    def fn(cache, x):
        add_into(cache[1:2], x.sin())
        add_into(cache[:, 1:], x[:2])
        return cache * 2

    compiled = target.compile(fn, ["cut_ops::add_into"] * named, fullgraph=True, dynamic=dynamic)
    x, pools = torch.randn(3, device=target.device), [torch.zeros(64, device=target.device) for _ in range(2)]
    for start in (12, 30, 0, 49):
        same(*(f(pool[start : start + 12].view(4, 3), x) for f, pool in zip((compiled, fn), pools)))
        same(*pools)
