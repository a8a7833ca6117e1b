"""A write leaves a tensor's strides as they were, so what follows it aliases and is laid out as in eager."""

import pytest
import torch

from tests.codegen.contract import copy_of, difference
from tests.frontend.harness import compiled


def rows(x):
    return torch.arange(2, device=x.device)


# The result of each, out of place, has a layout of its own.
WRITES = {
    "masked_fill_": lambda x: x.masked_fill_(x > 0, 1),
    "index_copy_": lambda x: x.index_copy_(0, rows(x), x[-2:] * 2),
    "index_add_": lambda x: x.index_add_(0, rows(x), x[-2:] * 2),
    "scatter_": lambda x: x.scatter_(0, rows(x)[None], 3),
    "tril_": lambda x: x.tril_(),
    "cumsum_": lambda x: x.cumsum_(0),
    "addmm_": lambda x: x.addmm_(x[:, :1] * 1, x[:1] * 1),
    "through a view": lambda x: x.T.masked_fill_(x.T > 0, 1),
    "in a list": lambda x: torch._foreach_add_([x], 1),
}
LAYOUTS = {"rows": lambda x: x, "columns": lambda x: x.T, "holes": lambda x: x[:, ::2]}


def whole_numbers(*shape, device):
    return torch.randint(-4, 5, shape, device=device).float()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("write", WRITES)
def test_what_follows_a_write_is_as_in_eager(target, write, layout):
    def function(given):
        results = []
        for x in (given * 2, given):
            WRITES[write](x)
            later = x + 1
            later.contiguous().zero_()
            x[0].contiguous().neg_()
            results += [x, later]
        return results

    fast = target.compile(function, fullgraph=True, dynamic=write == "masked_fill_")
    for _ in range(3):
        theirs = LAYOUTS[layout](whole_numbers(5, 8, device=target.device))
        ours = copy_of(theirs)
        assert difference((fast(ours), ours), (function(theirs), theirs)) is None


def test_an_out_argument_keeps_its_strides(target):
    def function(x):
        out = x.new_empty(x.shape)
        torch.add(x, 1, out=out)
        return out, out * 2

    x = whole_numbers(5, 8, device=target.device).T
    assert difference(target.compile(function, fullgraph=True)(x), function(x)) is None


def test_gradients_pass_through_such_a_write(target):
    def function(x):
        y = x.T * 2
        y.masked_fill_(y > 0, 1)
        return y * y

    x = whole_numbers(5, 8, device=target.device).requires_grad_()
    runs = [f(x) for f in (target.compile(function, fullgraph=True), function)]
    assert difference(*[(y, torch.autograd.grad(y.sum(), x)[0].contiguous()) for y in runs]) is None


@pytest.mark.parametrize("layout", [lambda x: x.transpose(0, 1), lambda x: x[:, ::2]], ids=["transposed", "holes"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_cache_of_any_layout_gets_only_its_new_rows_written(layout, inside):
    def function(cache, place, new):
        (layout(cache) if inside else cache).index_copy_(1, place, new)

    fast, backend = compiled(function)
    caches = torch.zeros(3, 6, 4), torch.zeros(3, 6, 4)
    for run, cache in zip((fast, function), caches):
        run(cache if inside else layout(cache), torch.tensor([1]), torch.ones_like(layout(cache)[:, :1]))
    assert caches[0].equal(caches[1])
    assert "index_copy_" in backend.ops() and not {"copy", "copy_", "clone"} & set(backend.ops())
