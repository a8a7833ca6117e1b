"""transformers' `generate` decodes through the backend when its CompileConfig names it, as docs/serving.md shows."""

import pytest
import torch

from tests.comparing import same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
GREEDY = {"do_sample": False, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


def generate_for_two_prompts(target):
    # With weights as small as the default's, the next token would hardly depend on the cache.
    settings = transformers.LlamaConfig(**SIZES, initializer_range=0.3, eos_token_id=None)
    model = transformers.LlamaForCausalLM(settings).to(target.device, torch.float32).eval()
    config = transformers.CompileConfig(backend="fxpasses", mode=None, options=target.options(), fullgraph=True)
    if target.device == "cpu":
        config._compile_all_devices = True

    for length in (3, 6):
        prompt, replays = torch.randint(64, (1, length), device=target.device), target.count("replays")
        eager = model.generate(prompt, **GREEDY)
        ours = model.generate(prompt, **GREEDY, cache_implementation="static", max_cache_len=16, compile_config=config)
        assert ours.sequences.tolist() == eager.sequences.tolist()
        same(list(ours.logits), list(eager.logits), "the logits", rtol=1e-3, atol=1e-3)
        assert target.count("cache_hits") + target.count("cache_misses") == 1, "one graph of ours serves both prompts"
        assert target.count("replays") > replays or not target.uses_graphs, "no step of this prompt was replayed"


@pytest.mark.parametrize("target", ["aten", "interpret"], indirect=True)
def test_generate_gives_eagers_tokens_on_the_cpu(target):
    generate_for_two_prompts(target)


def test_generate_gives_eagers_tokens_and_replays_on_a_gpu(cuda_target):
    generate_for_two_prompts(cuda_target)
