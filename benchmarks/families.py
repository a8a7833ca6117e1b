"""Public model families at their real widths, as unmodified transformers models. Nothing is downloaded.

Small test models never fill a card's shared memory, and depth only repeats a layer: so width is fixed and depth is not.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.harness import default_dtype


@dataclass(frozen=True)
class Family:
    model_class: str
    settings: Mapping[str, Any]
    depth: tuple[str, ...] = ("num_hidden_layers",)  # the settings that count its layers

    @property
    def is_decoder(self) -> bool:
        return self.model_class.endswith(("ForCausalLM", "LMHeadModel"))


def _widths(hidden: int, intermediate: int, heads: int, vocabulary: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads}
    return {**sizes, "vocab_size": vocabulary, **others}


def _llama3(factor: float) -> dict[str, Any]:
    rope = {"rope_type": "llama3", "rope_theta": 500_000.0, "original_max_position_embeddings": 8192}
    rope |= {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 131_072, "rope_parameters": rope}


FAMILIES = {
    "llama-3.2-1b": Family(
        "LlamaForCausalLM", _widths(2048, 8192, 32, 128_256, head_dim=64, tie_word_embeddings=True, **_llama3(32.0))
    ),
    "llama-3.1-8b": Family("LlamaForCausalLM", _widths(4096, 14_336, 32, 128_256, head_dim=128, **_llama3(8.0))),
    "qwen2.5-7b": Family("Qwen2ForCausalLM", _widths(3584, 18_944, 28, 152_064, num_key_value_heads=4)),
    "qwen3-4b": Family(
        "Qwen3ForCausalLM",
        _widths(2560, 9728, 32, 151_936, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True),
    ),
    "gemma-2b": Family("GemmaForCausalLM", _widths(2048, 16_384, 8, 256_000, num_key_value_heads=1, head_dim=256)),
    "gemma-2-2b": Family("Gemma2ForCausalLM", _widths(2304, 9216, 8, 256_000, num_key_value_heads=4, head_dim=256)),
    "mistral-7b-v0.3": Family(
        "MistralForCausalLM",
        _widths(4096, 14_336, 32, 32_768, num_key_value_heads=8, head_dim=128, sliding_window=None),
    ),
    "phi-3-mini": Family("Phi3ForCausalLM", _widths(3072, 8192, 32, 32_064, num_key_value_heads=32)),
    "gpt2": Family("GPT2LMHeadModel", {"n_embd": 768, "n_head": 12, "vocab_size": 50_257}, ("n_layer",)),
    "pythia-2.8b": Family("GPTNeoXForCausalLM", _widths(2560, 10_240, 32, 50_304)),
    "falcon-7b": Family(
        "FalconForCausalLM",
        {"hidden_size": 4544, "ffn_hidden_size": 18_176, "num_attention_heads": 71, "vocab_size": 65_024}
        | {"multi_query": True, "parallel_attn": True},
    ),
    "bert-base": Family("BertForMaskedLM", _widths(768, 3072, 12, 30_522)),
    "t5-large": Family(
        "T5ForConditionalGeneration",
        {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "d_kv": 64, "vocab_size": 32_128},
        ("num_layers", "num_decoder_layers"),
    ),
    "opt-1.3b": Family(
        "OPTForCausalLM", {"hidden_size": 2048, "ffn_dim": 8192, "num_attention_heads": 32, "vocab_size": 50_272}
    ),
}


def build(name: str, layers: int, dtype: torch.dtype, device: str, **changes: Any) -> Any:
    """A model with random weights, made on the device in that dtype so that no larger copy ever exists."""
    import transformers

    family = FAMILIES[name]
    model_class = getattr(transformers, family.model_class)
    config = model_class.config_class(**{**family.settings, **dict.fromkeys(family.depth, layers), **changes})
    with default_dtype(dtype), torch.device(device):  # a cast afterwards would also round the rotary frequencies
        return model_class(config).eval()
