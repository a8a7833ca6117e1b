"""A batch sees nothing of earlier batches of other sizes."""

import torch

from tests.comparing import check, same
from tests.reported.support import BATCHES, INF, NAN
from tests.runtime.custom_ops import MIX, mix


def test_batch_scale_ignores_earlier_batches(target):
    """A scale taken over the whole batch sees no NaN or large value from an earlier, larger one."""

    def fn(x):
        hidden = mix(x * 2) + 3
        scale = hidden.abs().amax() / 127
        return hidden / scale, hidden.mean(0), hidden.amin(0)

    def make_args(step):
        x = torch.rand(BATCHES[step], 4, device=target.device) - 0.5
        if len(x) == 8:
            x[5], x[6], x[7] = 1e6, INF, NAN
        return (x,)

    check(target.compile(fn, split_ops=MIX, dynamic=True), fn, make_args, calls=len(BATCHES))


def test_batch_writes_only_its_own_cache_slots(target):
    """A batch of n tokens changes n slots of a paged cache: not the first, the last or an old one."""
    device = target.device

    def fn(cache, slots, keys):
        cache[slots // 4, slots % 4] = keys.tanh()
        return mix(cache[slots // 4].sum(1))

    def make_args(step):
        n = BATCHES[step]
        slots = torch.randperm(22, device=device)[:n] + 1
        return torch.randn(6, 4, 2, device=device), slots, torch.randn(n, 2, device=device)

    check(target.compile(fn, split_ops=MIX, dynamic=True), fn, make_args, calls=len(BATCHES))


def test_batch_counts_only_its_own_rows(target):
    """A router's load counters grow by exactly the tokens that were passed in."""
    device = target.device

    def fn(load, logits):
        experts = mix(logits).topk(2, -1).indices.flatten()
        load.index_add_(0, experts, torch.ones_like(experts))
        return logits.softmax(-1).sum(0) / logits.shape[0]

    def make_args(step):
        return torch.arange(4, device=device), torch.randn(BATCHES[step], 4, device=device)

    check(target.compile(fn, split_ops=MIX, dynamic=True), fn, make_args, calls=len(BATCHES))


def test_batch_draws_depend_only_on_the_seed(target):
    """One seed and one batch size give the same draws, and the same generator state, every time."""
    device = target.device

    def fn(x):
        return mix(x + torch.rand_like(x)), torch.randn_like(x)

    compiled, first = target.compile(fn, split_ops=MIX, dynamic=True), {}
    for step, n in enumerate(BATCHES):
        torch.manual_seed(7)
        draws = *compiled(torch.zeros(n, 16, device=device)), torch.rand(4, device=device)
        assert len(draws[0].unique(dim=0)) == n, f"call {step}: rows share their draws"
        same(draws, first.setdefault(n, [x.clone() for x in draws]), f"call {step}")
