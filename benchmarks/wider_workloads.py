"""What people run in production: sizes that vary, narrow weights, attention variants, whole training steps."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.quantized_workloads import Fp8, Int4, Int8, Tinygemm, quantized
from benchmarks.workloads import LLAMA_1B, Call, Workload, bfloat16_decoder, cached_decode, dynamic_batch

SERVED = LLAMA_1B | {"layers": 8, "vocab": 32000}


def serve() -> Workload:
    """A server's batch: sizes up to 256, most of them small."""
    rng, shape = random.Random(0), SERVED

    def make_inputs() -> tuple[Tensor, ...]:
        batch = rng.choice([rng.randint(2, 16), rng.randint(2, 64), rng.randint(2, 256)])
        return dynamic_batch(batch, shape["vocab"])

    return Workload(bfloat16_decoder(256, shape), make_inputs, ("bench::attention",), inputs=100, warmup_steps=300)


def embedder() -> Workload:
    """Sentences of every length with a padding mask, as an embedding server gets them."""
    from transformers import BertConfig, BertModel

    rng = random.Random(0)
    bert = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)).half().eval()

    def make_inputs() -> tuple[Tensor, ...]:
        ids = torch.randint(1, 30000, (rng.randint(2, 8), rng.randint(8, 200)))
        ids[0, ids.shape[1] // 2 :] = 0
        torch._dynamo.mark_dynamic(ids, 0)
        torch._dynamo.mark_dynamic(ids, 1)
        return (ids,)

    model = Call(bert, lambda m, ids: m(ids, attention_mask=ids > 0).last_hidden_state.mean(1))
    return Workload(model, make_inputs, inputs=400, warmup_steps=1200)


def long_decode() -> Workload:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=32000, hidden_size=2048, intermediate_size=8192, num_hidden_layers=8,
                         num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=32768)  # fmt: skip
    lm = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return cached_decode(lm, batch=4, prompt_length=2000, room=16384, logits_to_keep=1)


class Flex(nn.Module):
    """One attention layer with a sliding window."""

    def __init__(self) -> None:
        from torch.nn.attention.flex_attention import create_block_mask

        super().__init__()
        self.qkv, self.out = nn.Linear(1024, 3072), nn.Linear(1024, 1024)
        self.mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 512), None, None, 4096, 4096)

    def forward(self, x: Tensor) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        q, k, v = self.qkv(x).unflatten(2, (3, 16, 64)).permute(2, 0, 3, 1, 4)
        return x + self.out(flex_attention(q, k, v, block_mask=self.mask).transpose(1, 2).flatten(2))


def flex(trains: bool) -> Workload:
    model = Call(Flex().bfloat16(), lambda m, x: m(x).float().square().mean() if trains else m(x))
    return Workload(model, lambda: (torch.randn(4 if trains else 1, 4096, 1024).bfloat16(),), trains=trains)


def autocast(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def inner(model: nn.Module, x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return call(model, x)

    return inner


def gpt2(**extra: Any) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=50304, use_cache=False, **extra))


def train_gpt2(dropout: float) -> Workload:
    lm = gpt2(n_layer=6, resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=0.0).train()
    loss = autocast(lambda m, ids: F.cross_entropy(m(ids).logits.flatten(0, 1), ids.flatten()))
    unchecked = "dropout draws other masks than eager's" if dropout else ""
    return Workload(Call(lm, loss), lambda: (torch.randint(50304, (8, 1024)),), trains=True, unchecked=unchecked)


def adamw() -> Workload:
    """An optimizer's step alone. It moves a weight by 1e-7, so the changes are compared, not just the output."""
    lm = gpt2()
    for weight in lm.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(lm.parameters(), lr=1e-7, capturable=True, foreach=True)
    optimizer.step()  # creates the moments
    state = [[weight.detach() for weight in lm.parameters()]]
    state += [[entry[key] for entry in optimizer.state.values()] for key in ("exp_avg", "exp_avg_sq", "step")]
    saved = [[tensor.clone() for tensor in kind] for kind in state]

    def step(x: Tensor) -> Tensor:
        optimizer.step()
        return lm.transformer.ln_f.weight + x

    def rewind() -> None:
        for now, before in zip(state, saved):
            torch._foreach_copy_(now, before)

    def changes() -> list[Tensor]:
        return [torch.cat([(a - b).flatten() for a, b in zip(now, before)]) for now, before in zip(state, saved)]

    return Workload(step, lambda: (torch.zeros(()),), rewind=rewind, changes=changes)


def vision(name: str, batch: int, trains: bool = False) -> Workload:
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last).train(trains)

    def image() -> Tensor:
        return torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)

    if trains:
        loss = autocast(lambda m, x: m(x).float().logsumexp(1).mean())
        return Workload(Call(model, loss), lambda: (image(),), trains=True)
    return Workload(model.half(), lambda: (image().half(),))


def whisper() -> Workload:
    from transformers import WhisperConfig, WhisperModel

    config = WhisperConfig(d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072,
                           decoder_layers=1, decoder_attention_heads=12)  # fmt: skip
    model = Call(WhisperModel(config).encoder.half().eval(), lambda m, x: m(x).last_hidden_state)
    return Workload(model, lambda: (torch.randn(1, 80, 3000).half(),))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "serve": serve,
    "embedder": embedder,
    "bf16_decode": partial(quantized, None),
    "int8_decode": partial(quantized, Int8),
    "int8_decode_b16": partial(quantized, Int8, 16),
    "int4_decode": partial(quantized, Int4),
    "tinygemm_decode": partial(quantized, Tinygemm),
    "fp8_decode_b16": partial(quantized, Fp8, 16),
    "long_decode": long_decode,
    "flex": partial(flex, False),
    "train_flex": partial(flex, True),
    "train_gpt2": partial(train_gpt2, 0.0),
    "train_gpt2_dropout": partial(train_gpt2, 0.1),
    "adamw": adamw,
    "train_resnet": partial(vision, "resnet18", 128, True),
    "convnext_b32": partial(vision, "convnext_tiny", 32),
    "whisper": whisper,
}
