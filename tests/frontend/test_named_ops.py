import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxpasses.errors import OpNameError
from tests.frontend.custom_ops import LOG, bump, fused, note, tag
from tests.frontend.harness import Backend, compiled


def logs_of(fn, split_ops, backward):
    logs = []
    for run in (fn, compiled(fn, split_ops)[0]):
        LOG.clear()
        x = torch.arange(3.0, requires_grad=backward)
        result = run(x)
        if backward:
            LOG.append("backward starts")
            result.sum().backward()
        logs.append((list(LOG), result.tolist(), x.grad.tolist() if backward else None))
    return logs


@pytest.mark.parametrize("backward", [False, True])
def test_count_and_order_are_eagers(backward):
    def fn(x):
        tag(x, "dropped")
        note(x.detach(), "no result")
        bump(torch.zeros(2), x.detach())
        return (tag(x, "twin") * tag(x, "twin")).sin()

    eager, ours = logs_of(fn, ["frontend::tag", "frontend::note", "frontend::bump"], backward)
    assert ours == eager


def test_a_cheap_named_op_is_not_recomputed():
    fast, backend = compiled(lambda x: x.tanh().tanh().tanh().exp(), ["aten::tanh"])
    fast(torch.randn(64, requires_grad=True)).sum().backward()
    assert backend.ops(0).count("tanh") == 3 and "tanh" not in backend.ops(1)


def test_the_users_checkpoint_recomputes_a_named_op():
    def fn(x):
        return checkpoint(lambda y: y.tanh().sin(), x, use_reentrant=False)

    fast, backend = compiled(fn, ["aten::tanh"])
    fast(torch.randn(4, requires_grad=True)).sum().backward()
    assert backend.ops(0).count("tanh") == backend.ops(1).count("tanh") == 1


def test_a_named_op_is_not_decomposed():
    table = {torch.ops.aten.silu.default: lambda x: x * x.sigmoid()}
    for names, expected in ([], ["sigmoid", "mul"]), (["aten::silu"], ["silu"]):
        fast, backend = compiled(lambda x: F.silu(x), names, decompositions=table)
        fast(torch.randn(3))
        assert backend.ops() == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("aten::linear", lambda x: F.linear(x, x[0, 0]).relu()),
        ("aten::scaled_dot_product_attention", lambda x: F.scaled_dot_product_attention(x, x, x) + 1),
        ("aten::matmul", lambda x: F.linear(x, x[0, 0])),
        ("frontend::inner", lambda x: torch.ops.frontend.outer(x)),
        ("frontend::grow", lambda x: (y := x * 2, torch.ops.frontend.grow(y))[0]),
        ("frontend::fused", lambda x: fused(x) * 2),
    ],
)
def test_an_op_that_torch_inlines_is_kept_whole(name, fn, mode):
    fast, backend = compiled(fn, [name])
    with mode():
        x = torch.randn(2, 2, 4, 4)
        torch.testing.assert_close(fast(x), fn(x))
    assert sum(node.target in backend.cuts.overloads for node in backend.graphs[0].gm.graph.nodes) == 1


@pytest.mark.parametrize(
    ("name", "fn", "advice"),
    [
        ("aten::linear", lambda x: F.linear(x, x), "gradient.*aten::mm"),
        ("aten::reshape", lambda x: x.detach().reshape(-1), "return or write its argument"),
        ("aten::add_", lambda x: x.sin().add_(1), "Name aten::add instead"),
    ],
)
def test_an_op_that_cannot_be_kept_is_refused(name, fn, advice):
    x = torch.randn(3, 3, requires_grad=True)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=advice) as caught:
        compiled(fn, [name])[0](x)
    assert isinstance(caught.value.inner_exception, OpNameError)
    torch.testing.assert_close(torch.compile(fn, backend=Backend())(x), fn(x))


def test_a_named_op_survives_inside_a_decomposition():
    table = {torch.ops.aten.tan.default: lambda x: torch.ops.frontend.inner(x) * 2}
    fast, backend = compiled(lambda x: x.tan() + x, ["frontend::inner", "aten::add"], decompositions=table)
    fast(torch.ones(2))
    assert backend.ops() == ["inner", "mul", "add"]


def test_other_backends_still_inline_and_drop():
    def fn(x):
        note(x, "dropped")
        return torch.ops.frontend.inner(x)

    compiled(fn, ["frontend::note", "frontend::inner"])[0](torch.ones(2))
    fast, backend = compiled(fn)
    fast(torch.ones(2))
    assert backend.ops() == ["sin", "add"]
