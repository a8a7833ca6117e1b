"""Keys and values that a model repeats for each group of heads reach attention without the copy."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.comparing import check
from tests.frontend.harness import compiled

REPEATS = {
    "expand": lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(len(x), 6, -1, 64),
    "flatten": lambda x: x.unsqueeze(2).expand(-1, -1, 3, -1, -1).flatten(1, 2),
    "interleave": lambda x: x.repeat_interleave(3, dim=1),
}
OTHER_ORDERS = {
    "tiled": lambda x: x.repeat(1, 3, 1, 1),
    "expanded outside": lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2),
    "uneven": lambda x: x.repeat_interleave(torch.tensor([1, 5]), dim=1, output_size=6),
}


def inputs(device="cpu", dtype=torch.float32, queries=5):
    q, k, v = (torch.randn(2, *shape, 64, device=device, dtype=dtype) for shape in [(6, queries), (2, 16), (2, 16)])
    return q, k, v, (torch.rand(2, 1, queries, 16, device=device) > 0.3).index_fill(3, torch.tensor(0).to(device), True)


def attention(repeat):
    return lambda q, k, v, mask: F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask)


def heads_read(backend):
    (call,) = (node for node in backend.graphs[0].gm.graph.nodes if "scaled_dot_product" in str(node.target))
    return call.args[1].meta["val"].shape[1]


@pytest.mark.parametrize("name", {**REPEATS, **OTHER_ORDERS})
def test_only_heads_repeated_in_groups_are_shared(name):
    function = attention({**REPEATS, **OTHER_ORDERS}[name])
    fast, backend = compiled(function)
    check(fast, function, lambda step: inputs(), calls=2)
    assert heads_read(backend) == (2 if name in REPEATS else 6)


def test_symbolic_sizes():
    function = attention(REPEATS["flatten"])
    fast, backend = compiled(function, dynamic=True)
    check(fast, function, lambda step: inputs(queries=5 + 2 * step), calls=2)
    assert heads_read(backend) == 2


@pytest.mark.parametrize("written", ["source", "copy"])
def test_a_write_after_the_copy_keeps_it(written):
    def function(q, k, v, mask):
        keys, values = REPEATS["expand"](k), REPEATS["expand"](v)
        (k if written == "source" else keys)[:, 1].mul_(2)
        return F.scaled_dot_product_attention(q, keys, values, mask)

    check(compiled(function)[0], function, lambda step: inputs(), calls=2)


def test_a_model_that_chooses_its_kernel_keeps_the_copy():
    def function(*args):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return attention(REPEATS["expand"])(*args)

    fast, backend = compiled(function)
    check(fast, function, lambda step: inputs(), calls=1)
    assert heads_read(backend) == 6


def test_keys_may_change_before_the_backward():
    function, (q, k, v, mask) = attention(REPEATS["expand"]), inputs()
    results = [f(q.requires_grad_(), k, v, mask).sum() for f in (compiled(function)[0], function)]
    k.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(result, q) for result in results))


@pytest.mark.parametrize("queries", [1, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_attention_stays_fused(kernel_target, dtype, queries):
    function = attention(REPEATS["expand"])

    def make_args(step):
        return inputs(kernel_target.device, dtype, queries)

    check(kernel_target.compile(function), function, make_args, calls=3, rtol=2e-2, atol=2e-2)
    (call,) = kernel_target.explain(function, options={"templates": ["aten"]})(*make_args(0)).library_calls
    assert "scaled_dot_product" in call
