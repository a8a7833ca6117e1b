"""Compiled optimizer steps."""

import torch
from torch import nn

from tests.comparing import CALLS, check
from tests.reported.support import INF, MATMUL, same_state, two_layers


def test_optimizer_follows_its_scheduler(target):
    """A compiled AdamW step uses the learning rate that a scheduler has just written."""
    device = target.device
    models = two_layers(device)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=torch.tensor(0.05)) for m in models]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]
    steps = target.compile(lambda: optimizers[0].step()), optimizers[1].step
    for step in range(CALLS):
        x = torch.randn(5, 4, device=device)
        for model, update, scheduler in zip(models, steps, schedulers):
            model.zero_grad()
            model(x).square().sum().backward()
            update()
            scheduler.step()
        same_state(*models, f"step {step}", **MATMUL)


def test_optimizer_skips_a_step_that_overflowed(target):
    """With unscaling and clipping compiled, an infinite gradient skips its step and lowers the scale."""
    device = target.device

    def trainer(model, wrap):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scaler = torch.amp.GradScaler(device, init_scale=64.0, growth_interval=2)

        @wrap
        def update():
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            return norm

        def train(x, factor):
            optimizer.zero_grad()
            scaler.scale(model(x).square().sum() * factor).backward()
            return update().isfinite(), scaler.get_scale(), [p.detach() for p in model.parameters()]

        return train

    model, reference = two_layers(device)
    compiled, eager = trainer(model, target.compile), trainer(reference, lambda fn: fn)
    check(compiled, eager, lambda step: (torch.randn(5, 4, device=device), INF if step == 4 else 1.0), calls=7)


def test_foreach_update_reads_its_own_target(target):
    """An in-place foreach op reads the old values, even from other positions of what it writes."""
    device = target.device

    def fn(a, b):
        torch._foreach_lerp_([a, b], [a.t().clone(), b.roll(700)], 0.25)
        torch._foreach_sub_([a, b], [a.flip(0), b.flip(0)], alpha=0.5)

    def make_args(step):
        return torch.randn(48, 48, device=device), torch.randn(3000, device=device)

    check(target.compile(fn, fullgraph=True), fn, make_args)
