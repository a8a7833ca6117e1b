"""Two layers of public decoders, at their real widths and with default options, decode as eager does and replay."""

import gc
from itertools import pairwise

import pytest
import torch

import fxpasses
from benchmarks import families

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

MODELS = ["llama-3.2-1b", "llama-3.1-8b", "qwen2.5-7b", "gemma-2b"]
BATCHES = [1, 3, 8, 32, 64, 200]
PROMPT, STEPS, CACHE_LENGTH = 4, 12, 32
MOST_RECORDINGS = (
    4  # cuBLAS writes large logits, so the graph is recorded for three of their addresses and then for any
)
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"head_dim": 8, "vocab_size": 64}

# Each bfloat16 rounding costs up to 2^-8, and they add up: eager's own logits are 0.009 to 0.014 from float32's in
# these models. Two such results differ by about 0.02 at most, and a position that is off by one costs 0.19 or more.
BOUND = 0.04


def worst_error(actual, expected):
    """By sequence, so that one wrong row cannot hide among two hundred."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@torch.no_grad()
def check_decoding(model, compiled, batch):
    """Both are fed eager's tokens, so that a near tie cannot send them down different texts."""
    ours, eagers = (transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH) for _ in range(2))
    tokens, counts = torch.randint(model.config.vocab_size, (batch, PROMPT), device=model.device), []
    for step in range(1 + STEPS):
        actual = compiled(tokens, past_key_values=ours, logits_to_keep=1).logits
        expected = model(tokens, past_key_values=eagers, logits_to_keep=1).logits
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert worst_error(actual, expected) < BOUND, f"batch {batch}, step {step}"
        tokens = expected.argmax(-1)
        counts.append(fxpasses.stats())
    # Past its recompile limit Dynamo runs eager, which is right and counts nothing. Only `replays` shows that.
    for step, (before, after) in enumerate(pairwise(counts[1:]), 2):
        assert after.replays > before.replays and after.uncaptured_runs == before.uncaptured_runs, (batch, step)
    assert counts[-1].captures - counts[1].captures <= MOST_RECORDINGS, f"batch {batch}"


def check_batches(name, changes, batches, device, **settings):
    model = families.build(name, 2, torch.bfloat16, device, **changes)
    compiled = torch.compile(model, backend="fxpasses", **settings)
    for batch in batches:
        check_decoding(model, compiled, batch)


@pytest.fixture(autouse=True)
def _memory_goes_back():
    """Compiled code keeps gigabytes of weights alive, and other test processes share the card."""
    yield
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_one_compiled_model_serves_every_batch(cuda_target, name):
    """The first batch gets static graphs, and the others share symbolic ones."""
    check_batches(name, {}, BATCHES, cuda_target.device)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", MODELS)
def test_each_batch_at_static_sizes(cuda_target, name, batch):
    check_batches(name, {}, [batch], cuda_target.device, dynamic=False)


@pytest.mark.gpu
def test_a_sliding_window_serves_every_batch(cuda_target):
    """Its cache counts tokens in a Python int."""
    check_batches("gemma-2-2b", {}, BATCHES, cuda_target.device)


def test_tiny_widths_in_the_interpreter():
    check_batches("llama-3.2-1b", TINY, BATCHES[:3], "cpu", options={"interpret": True})


def test_a_sliding_window_replays():
    check_batches("gemma-2-2b", TINY, [3], "cpu", options={"interpret": True})
