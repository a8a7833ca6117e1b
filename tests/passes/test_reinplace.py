import operator
import random

import pytest
import torch
from torch import fx

from fxpasses.compat.higher_order_ops import triton_kernel_wrapper_functional
from fxpasses.graphs.nodes import run_fake
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.passes import simplify
from tests.frontend.custom_ops import LOG, TABLE, bump, bump_all, ordered, table
from tests.frontend.harness import compiled, ops


@pytest.fixture(params=[True, False], ids=["v2", "v1"])
def version(request):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


def check(fn, split_ops=(), offsets=(2, 5), dynamic=False):
    """Compare results and writes with eager, on a cache that moves within its storage. Returns the graph's ops."""
    fast, backend = compiled(fn, split_ops, dynamic=dynamic)
    for offset in offsets:
        storage, x = torch.randn(80), torch.randn(4)
        runs = []
        for run in (fn, fast):
            memory = storage.clone()
            runs.append((run(memory[offset : offset + 60].view(3, 5, 4), x), memory))
        torch.testing.assert_close(runs[1], runs[0])
    return backend.ops()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_and_its_views_are_never_cloned(version, dynamic):
    def fn(cache, x):
        bump(cache, x)
        bump(cache[1], x)
        seen = cache.sum()
        bump(cache[:, 2:4].transpose(0, 2), x)
        out = torch.empty(4)
        out.zero_()
        bump(out, x)
        return seen + out, cache

    found = check(fn, ["frontend::bump"], dynamic=dynamic)
    assert found.count("bump") == 4
    assert not {"clone", "copy_", "select_scatter", "slice_scatter"} & set(found)


def test_lists_and_absent_arguments(version):
    def fn(cache, x):
        y = x + 1
        return bump_all([cache, y], None), y

    assert not {"clone", "copy_"} & set(check(fn))


def test_a_list_may_hold_a_view_and_a_value_that_must_be_cloned(version):
    def fn(cache, x):
        return bump_all([cache[1], table(x)], x + 1)

    before = TABLE.clone()
    cache = torch.zeros(2, 2)
    fast, backend = compiled(fn, ["frontend::table"])
    assert fast(cache, torch.ones(1)).tolist() == [2, 2] and cache.tolist() == [[0, 0], [1, 1]]
    assert backend.ops().count("clone") == 1 and TABLE.equal(before)


def test_two_inputs_in_one_storage_are_not_cloned():
    def fn(keys, values, x):
        bump(keys, x)
        bump(values, x)

    fast, backend = compiled(fn)
    cache = torch.zeros(2, 3)
    fast(cache[0], cache[1], torch.ones(2))
    assert backend.ops() == ["bump", "bump"] and cache.eq(2).all()


def test_what_a_cut_op_returned_is_not_written(version):
    def fn(x):
        owned = table(x)
        bump(owned, x)
        return owned + 1

    fast, backend = compiled(fn, ["frontend::table"])
    assert fast(torch.ones(1)).tolist() == [2, 3, 4, 5]
    assert TABLE.tolist() == [0, 1, 2, 3] and "clone" in backend.ops()


def test_a_value_saved_for_backward_is_cloned_first():
    def fn(x):
        y = x.exp()
        z = y.detach().clone()
        bump(z, x.detach())
        return y * z

    x, twin = (torch.arange(3.0, requires_grad=True) for _ in range(2))
    compiled(fn)[0](x).sum().backward()
    fn(twin).sum().backward()
    torch.testing.assert_close(x.grad, twin.grad)


ROWS = torch.tensor([2, 0])
UPDATES = {
    "index_put_": lambda c, x: c.index_put_((ROWS,), x),
    "index_copy_": lambda c, x: c[1].index_copy_(0, ROWS, x.expand(2, 4)),
    "index_add_": lambda c, x: c.index_add_(1, ROWS, x.expand(3, 2, 4)),
    "scatter_": lambda c, x: c.view(-1).scatter_(0, ROWS, x),
    "slices": lambda c, x: c[1:, 2:4].copy_(x),
    "nested": lambda c, x: c[2].view(-1).index_put_((ROWS,), x[:2]),
    "row += x": lambda c, x: c[:, 1].add_(x),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_writes_only_its_rows(name):
    def fn(cache, x):
        UPDATES[name](cache, x)
        between = cache.sum(0)
        UPDATES[name](cache, x * 2)
        return between + cache

    writes = [op for op in check(fn) if op.startswith(("index", "copy", "clone")) or "scatter" in op]
    assert len(writes) == 2 and all(op.endswith("_") for op in writes)


def test_an_update_that_the_caller_gets_too_stays_a_copy():
    def fn(cache, x):
        new = cache.index_put((ROWS,), x)
        old = cache.sum()
        cache.copy_(new)
        return new, old

    assert "index_put" in check(fn)


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_agree_with_eager(seed):
    rng = random.Random(seed)
    views = [lambda t: t, lambda t: t[1:], lambda t: t.transpose(0, 1), lambda t: t[:, 1:4], lambda t: t[:, :, :]]
    steps = [
        *(lambda t, x: bump(t, x), lambda t, x: bump(t[0], t[1] * 0.1), lambda t, x: t[1].copy_(x)),
        *(lambda t, x: t.index_put_((ROWS // 2,), x), lambda t, x: t.mul_(0.5), lambda t, x: t[0].copy_(t[1])),
        *(lambda t, x: t * 1, lambda t, x: t + 1, lambda t, x: t.index_put((ROWS // 2,), x), lambda t, x: t.clone()),
    ]
    program = [(rng.randrange(3), rng.choice(views), rng.choice(steps)) for _ in range(10)]

    def fn(cache, x):
        tensors = [cache, cache + 1, cache + 1]
        results = [step(view(tensors[which]), x) for which, view, step in program]
        return [result for result in results[::2] if result is not None], tensors[1]

    with torch._inductor.config.patch(enable_auto_functionalized_v2=seed % 2 == 0):
        assert not any(op.startswith("auto_functionalized") for op in check(fn))


def test_effects_become_direct_calls():
    def fn(x):
        ordered(x)
        first, second = ordered(x)
        return first * second

    fast, backend = compiled(fn)
    LOG.clear()
    assert fast(torch.ones(1)).item() == 6 and LOG == ["ordered"] * 2
    graph = backend.graphs[0].gm.graph
    assert "with_effects" not in backend.ops()
    assert graph.output_node().args[0][0] is graph.find_nodes(op="placeholder")[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_reads_past_its_view(dynamic):
    def fn(cache, x):
        return cache[1, 2].as_strided((3, 2), (5, 1)) + 1, (cache + 1)[1:].as_strided((4,), (2,), 3) * x

    assert "select" not in check(fn, dynamic=dynamic)


@pytest.mark.parametrize("old_value_is_read", [False, True])
def test_a_triton_kernel_writes_in_place(old_value_is_read):
    graph, mode = fx.Graph(), torch._subclasses.FakeTensorMode()

    def add(target, *args, fake=None, **kwargs):
        node = graph.call_function(target, args, kwargs)
        node.meta["val"] = run_fake(torch.empty, (4,), {}, mode) if fake is None else fake
        return node

    out, new = add(torch.ops.aten.zeros.default, [4]), run_fake(torch.empty, (4,), {}, mode)
    launch = {"kernel_idx": 0, "constant_args_idx": 0, "grid": [(1,)], "tma_descriptor_metadata": {}}
    wrapper = triton_kernel_wrapper_functional
    call = add(wrapper, **launch, kwargs={"out": out}, tensors_to_clone=["out"], fake={"out": new})
    graph.output((add(operator.getitem, call, "out", fake=new), out if old_value_is_read else None))
    gm = fx.GraphModule({}, graph)
    simplify(gm, resolve_cuts([]))
    assert ops(gm) == ["zeros", *["clone"] * old_value_is_read, "triton_kernel_wrapper_mutation"]
