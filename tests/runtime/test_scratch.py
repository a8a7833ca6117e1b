"""Scratch lies in activations that are dead or not yet made, and never in one that somebody can still see."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpasses.executable.formulas import value_at
from fxpasses.runtime import scratch
from fxpasses.runtime.recording import Recording
from fxpasses.runtime.runner import Runner
from fxpasses.runtime.sizing import SizedExecutable
from tests.comparing import CALLS, same, same_grads
from tests.runtime.custom_ops import MIX, mix

LIBRARY = {"templates": ["aten"]}


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(scratch, "SMALL_BYTES", 0)


@pytest.fixture
def runners(monkeypatch):
    """Each compiled graph, by its kind."""
    found, start = {}, Runner.__init__

    def starting(runner, executable, *args):
        start(runner, executable, *args)
        found[executable.kind] = runner

    monkeypatch.setattr(Runner, "__init__", starting)
    return found


@pytest.fixture
def overwrites(monkeypatch):
    """For each recording, whether it writes over a saved activation."""
    found, record = [], Recording.record

    def recording(self, *args):
        found.append(any(self.sized.plan.buffers[host].role == "input" for host in self.scratch.hosts))
        record(self, *args)

    monkeypatch.setattr(Recording, "record", recording)
    return found


class Classifier(nn.Module):
    def __init__(self, depth=3, classes=96, between=lambda x: x, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16)) for _ in range(depth)
        )
        self.head, self.between, self.wrap = nn.Linear(16, classes), between, wrap

    def forward(self, x):
        for layer in self.layers:
            x = self.between(x + self.wrap(layer, x))
        return F.cross_entropy(self.head(x), torch.arange(len(x), device=x.device) % 96)


def twins(target, split_ops=(), options=LIBRARY, dynamic=None, **settings):
    model = Classifier(**settings).to(target.device)
    return target.compile(model, split_ops, options, fullgraph=True, dynamic=dynamic), copy.deepcopy(model)


def needs(runner):
    return SizedExecutable(runner.executable, {}, runner.binder.kernels, None).needs


def saved_bytes(runner):
    return sum(value_at(it.nbytes, {}) for it in runner.executable.buffers.values() if it.home == "saved")


def test_the_gradient_of_the_logits_takes_their_place(kernel_target, runners, overwrites):
    models = twins(kernel_target, classes=960)
    for _ in range(4):
        x = torch.randn(128, 16, device=kernel_target.device)
        for model in models:
            model.zero_grad()
            model(x).backward()
        same_grads(*models)
    assert overwrites[-1] and overwrites.count(True) <= 4
    logits = 128 * 960 * 4
    assert saved_bytes(runners["forward"]) > logits > 4 * max(needs(it)["scratch"] for it in runners.values())


def keep_through_hooks(model, x, kept):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        return model(x)


def keep_from_the_node(how):
    def run(model, x, kept):
        loss = model(x)
        kept += map(how, loss.grad_fn.saved_tensors)
        return loss

    return run


@pytest.mark.parametrize(
    "keep",
    [keep_through_hooks, *map(keep_from_the_node, (lambda t: t, torch.Tensor.detach, torch.Tensor.untyped_storage))],
    ids=["hooks", "tensors", "aliases", "storages"],
)
def test_an_activation_that_someone_holds_is_left_alone(kernel_target, keep, overwrites):
    compiled, reference = twins(kernel_target)
    for step in range(8):
        x, kept = torch.randn(32, 16, device=kernel_target.device), []
        loss = keep(compiled, x, kept) if step in (0, 4, 7) else compiled(x)
        before = [it.tolist() for it in kept]
        loss.backward()
        assert [it.tolist() for it in kept] == before
        reference(x).backward()
        same_grads(compiled, reference)
    assert True in overwrites


def test_memory_that_a_hook_only_lends_is_left_alone(kernel_target):
    compiled, reference = twins(kernel_target)
    for _ in range(3):
        x, copies = torch.randn(32, 16, device=kernel_target.device), []
        pack = lambda t, copies=copies: copies.append(t.detach().clone()) or copies[-1]  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(pack, torch.from_dlpack):
            loss = compiled(x)
        before = [it.clone() for it in copies]
        loss.backward()
        same(copies, before, "the hook's copies")
        reference(x).backward()
        same_grads(compiled, reference)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_forwards_and_backwards_gives_eagers_gradients(kernel_target, seed):
    """With retained graphs, several forwards at once, accumulation, cuts, offloading and sizes that vary."""
    rng = random.Random(seed)
    settings = {"between": lambda x: mix(x), "split_ops": MIX} if seed % 2 else {}
    models = twins(kernel_target, options=LIBRARY if seed % 3 else {}, dynamic=seed > 3, depth=2, **settings)
    waiting = []
    for _ in range(24):
        if len(waiting) < rng.choice([1, 1, 2, 4]):
            x = torch.randn(rng.randint(17, 40) if seed > 3 else 32, 16, device=kernel_target.device)
            with torch.autograd.graph.save_on_cpu() if rng.random() < 0.15 else nullcontext():
                waiting.append([model(x) for model in models])
            continue
        which, retain, clear = rng.randrange(len(waiting)), rng.random() < 0.3, rng.random() < 0.6
        for model, loss in zip(models, waiting[which] if retain else waiting.pop(which)):
            model.zero_grad() if clear else None
            loss.backward(retain_graph=retain)
        same_grads(*models, atol=1e-4)
    kernel_target.assert_replayed()


def test_a_chain_of_kernels_writes_over_what_it_reads(kernel_target, runners):
    def fn(x, weight):
        return (x @ weight).relu() @ weight.t()

    x, weight = torch.randn(64, 16, device=kernel_target.device), torch.randn(16, 256, device=kernel_target.device) / 4
    compiled = kernel_target.compile(fn, options=LIBRARY)
    for _ in range(3):
        same(compiled(x, weight), fn(x, weight), atol=1e-4)
    assert needs(runners["inference"])["scratch"] == 64 * 256 * 4


@pytest.mark.parametrize("how", ["checkpoint", "budget"])
def test_recomputing_lowers_what_is_held(kernel_target, runners, how):
    def held(**settings):
        torch.compiler.reset()
        models = twins(kernel_target, depth=12, **settings)
        x = torch.randn(256, 16, device=kernel_target.device)
        for model in models:
            model(x).backward()
        same_grads(*models)
        scratch_bytes = max(needs(runner)["scratch"] for runner in runners.values())
        # torch's budget is for what is saved. It may then recompute every layer before the first gradient.
        return saved_bytes(runners["forward"]) + scratch_bytes * (how == "checkpoint")

    everything = held()
    if how == "checkpoint":
        less = held(wrap=lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    else:
        with torch._functorch.config.patch(activation_memory_budget=0.3):
            less = held()
    assert less < 0.6 * everything


def test_the_passes_and_the_optimizer_share_one_pool(cuda_target, runners):
    compiled, reference = twins(cuda_target)

    def smooth(weights):
        for weight in weights:
            weight.copy_(weight @ (weight.t() @ weight).tanh() / 100 + weight)

    step = cuda_target.compile(smooth)
    for _ in range(CALLS):
        x = torch.randn(32, 16, device="cuda")
        for model, update in ((compiled, step), (reference, smooth)):
            model(x).backward()
            with torch.no_grad():
                update([layer[0].weight for layer in model.layers])
        same_grads(compiled, reference)
    memories = [state.memory for runner in runners.values() for state in runner.binder.states]
    assert len(memories) == 3 and len({id(it.pool) for it in memories}) == 1
    assert not any(it.arena.numel() for it in memories)
