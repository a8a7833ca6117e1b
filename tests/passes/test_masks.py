import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxpasses.ops.cuts import resolve_cuts
from fxpasses.passes.masks import simplify_attention_masks
from tests.frontend.custom_ops import bump, tag

INF = float("inf")

pytestmark = pytest.mark.filterwarnings("error:Raw Sym")  # of a graph that the prover writes


def verdicts(fn, *args, dynamic):
    """What became of each attention call's mask. Checks the result against eager."""
    found = []

    def backend(gm, inputs):
        simplify_attention_masks(gm, resolve_cuts([]))
        for module in gm.modules():
            for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
                dropped = node.kwargs.get("attn_mask", True) is None
                found.append(("causal" if node.kwargs["is_causal"] else "open") if dropped else "kept")
        return gm

    results = []
    for run in (fn, torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)):
        torch.manual_seed(0)
        results.append(run(*args))
    torch.testing.assert_close(*results)
    return found


def lower(n):
    return torch.arange(n)[:, None] >= torch.arange(n)


def written_later(q, n):
    mask = lower(n)
    mask[2] = True
    return mask


def written_by_an_op(q, n):
    mask = torch.zeros(n, n)
    bump(mask[1, :2], q)
    return mask


MASKS = {
    "ones": (lambda q, n: q.new_ones(n, n, dtype=torch.bool), "open"),
    "zeros": (lambda q, n: torch.zeros(1, n), "open"),
    "compare": (lambda q, n: lower(n), "causal"),
    "tril": (lambda q, n: torch.ones(n, n).tril().bool(), "causal"),
    "not triu": (lambda q, n: ~torch.ones(n, n, dtype=torch.bool).triu(1), "causal"),
    "additive": (lambda q, n: torch.full((n, n), -INF).triu(1)[None, None], "causal"),
    "filled": (lambda q, n: torch.zeros(n, n).masked_fill(~lower(n), torch.finfo(q.dtype).min), "causal"),
    "cropped": (lambda q, n: torch.full((n, n + 1), -INF).triu(1)[None, None].expand(2, 1, -1, -1)[..., :n], "causal"),
    "corner of a constant": (lambda q, n: torch.ones(64, 64, dtype=torch.bool).tril()[:n, :n], "causal"),
    "from an offset": (
        lambda q, n: torch.arange(len(q), len(q) + n)[:, None] >= torch.arange(len(q), len(q) + n),
        "causal",
    ),
    "within a root": (lambda q, n: torch.arange(n)[:, None] - torch.arange(n) < int(math.sqrt(n)), "kept"),
    "lazily negated": (lambda q, n: torch._neg_view(torch.full((n, n), torch.finfo(q.dtype).min).triu(1)), "kept"),
    "one key ahead": (lambda q, n: torch.ones(n, n, dtype=torch.bool).tril(1), "kept"),
    "upper": (lambda q, n: torch.arange(n)[:, None] <= torch.arange(n), "kept"),
    "window": (lambda q, n: lower(n) & (torch.arange(n)[:, None] - torch.arange(n) < 3), "kept"),
    "mild bias": (lambda q, n: torch.full((n, n), -2.0).triu(1), "kept"),
    "float ones": (lambda q, n: torch.ones(n, n).tril(), "kept"),
    "input": (lambda q, n: q[0, 0, :, :1] < INF, "kept"),
    "random": (lambda q, n: torch.rand(n, n) < 2, "kept"),
    "custom op": (lambda q, n: tag(torch.zeros(n, n), "mask"), "kept"),
    "written later": (written_later, "kept"),
    "written by an op": (written_by_an_op, "kept"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, dynamic):
    make, expected = MASKS[name]

    def fn(q):
        return F.scaled_dot_product_attention(q, q, q, make(q, q.shape[2]))

    assert verdicts(fn, torch.randn(2, 3, 5, 4), dynamic=dynamic) == [expected]


@pytest.mark.parametrize(("dynamic", "expected"), [(False, "causal"), (True, "kept")])
def test_a_window_wider_than_this_sequence_is_causal_only_at_this_size(dynamic, expected):
    def fn(q):
        ones = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool)
        return F.scaled_dot_product_attention(q, q, q, ones.tril() & ones.triu(-8))

    assert verdicts(fn, torch.randn(2, 3, 5, 4), dynamic=dynamic) == [expected]


def random_mask(seed):
    """Mostly a causal or an open mask in disguise, and else one that is off by a little."""
    rng = random.Random(seed)
    shift, offset = rng.choice([0, 0, 0, 1, -1]), rng.choice([0, 3])
    start = rng.choice(
        [
            lambda i, j, n: j + offset <= i + offset + shift,
            lambda i, j, n: ~(i - j < shift),
            lambda i, j, n: (n - 1 - j > n - 2 - i - shift) & (j < n),
            lambda i, j, n: torch.ones(n, n, dtype=torch.bool).triu(shift).t(),
            lambda i, j, n: (i > j) | (i == j + shift) if shift else i >= j,
            lambda i, j, n: (i - j).abs() >= shift,
            lambda i, j, n: (j <= i) & (i - j < 6),
            lambda i, j, n: i + j >= shift,
        ]
    )
    disguises = [
        lambda m: m.logical_not().logical_not(),
        lambda m: m.long() * 2 > 1,
        lambda m: m.half().bool().clone(),
        lambda m: m[None].expand(2, -1, -1)[1],
        lambda m: m & torch.ones_like(m),
    ]
    ends = [
        lambda m: m,
        lambda m: torch.where(m, 0.0, -INF),
        lambda m: (1.0 - m.float()) * torch.finfo(torch.float32).min,
        lambda m: m.float().log(),
    ]
    steps = [*rng.sample(disguises, rng.randrange(3)), rng.choice(ends)]

    def make(n):
        mask = start(torch.arange(n)[:, None], torch.arange(n), n)
        for step in steps:
            mask = step(mask)
        return mask

    return make


def test_a_verdict_on_symbolic_sizes_holds_at_every_size():
    found = []
    for make in map(random_mask, range(40)):
        torch.compiler.reset()
        attend = partial(lambda make, q: F.scaled_dot_product_attention(q, q, q, make(q.shape[2])), make)
        torch._dynamo.mark_dynamic(q := torch.randn(2, 3, 5, 4), 2)
        found += verdicts(attend, q, dynamic=None)
        for n in (2, 3, 9, 20) if found[-1] != "kept" else ():
            mask = make(n)
            shown = mask if mask.dtype == torch.bool else mask == 0
            assert shown.equal(lower(n) if found[-1] == "causal" else torch.ones(n, n, dtype=torch.bool))
    assert min(map(found.count, ("causal", "open", "kept"))) >= 3, found


@pytest.mark.parametrize("name", ["compare", "written later"])
def test_inference_mode(name):
    with torch.inference_mode():
        test_masks(name, dynamic=False)


def test_a_mask_passed_into_a_checkpoint():
    def fn(q):
        return checkpoint(lambda q, m: F.scaled_dot_product_attention(q, q, q, m), q, lower(5), use_reentrant=False)

    assert verdicts(fn, torch.randn(2, 3, 5, 4, requires_grad=True), dynamic=False) == ["causal"]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("family", "expected"), [("Bert", "open"), ("Llama", "causal")])
def test_transformers(family, expected, dynamic):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, num_hidden_layers=1, use_cache=False)
    model = getattr(transformers, f"{family}Model")(config).eval()
    assert verdicts(lambda ids: model(ids).last_hidden_state, torch.randint(32, (3, 7)), dynamic=dynamic) == [expected]


@pytest.mark.parametrize("transform", ["vmap", "grad"])
def test_attention_inside_and_beside_a_function_transform(transform):
    def attend(x):
        mask = torch.ones(4, 4, dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    def function(x):
        inner = torch.vmap(attend) if transform == "vmap" else torch.func.grad(lambda x: attend(x).sum())
        return inner(x) + attend(x)

    x = torch.randn(2, 3, 4, 8)
    torch.testing.assert_close(torch.compile(function, backend="fxpasses", fullgraph=True)(x), function(x))
