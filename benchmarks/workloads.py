"""The programs on which fxpasses and its peers are timed. Weights are random; shapes are real."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from benchmarks.harness import default_dtype


@dataclass
class Workload:
    model: Callable[..., Tensor]  # a module, if it trains
    make_inputs: Callable[[], tuple[Tensor, ...]]
    split_ops: tuple[str, ...] = ()
    trains: bool = False
    warmup_steps: int = 4
    rewind: Callable[[], None] = lambda: None  # puts back any state that a step advances
    inputs: int = 8  # how many distinct ones, which are taken in turn
    changes: Callable[[], list[Tensor]] = list  # what steps have done since the rewind, if the output does not show it
    caches: Sequence[Tensor] = ()  # what a step reads besides its inputs and the model's own tensors
    unchecked: str = ""  # why a result that is not eager's may still be right


LENGTH = 200  # of the cache's filled part. A server changes it between steps, which makes attention unsafe to capture.
MAX_LENGTH = 256

_library = torch.library.Library("bench", "DEF")
_library.define("attention(Tensor q, Tensor k, Tensor v, Tensor(a!) cache, Tensor(b!) out) -> ()")
_library.define("exchange(Tensor x) -> Tensor")


@triton.jit(do_not_specialize=["length"])
def _attention_kernel(q, k, v, cache, out, length, q_row, k_row, v_row,
                      HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, L: tl.constexpr):  # fmt: skip
    b, h = tl.program_id(0), tl.program_id(1)
    group = HEADS // KV_HEADS
    d, t = tl.arange(0, D), tl.arange(0, L)[:, None]
    keys = cache + (b * KV_HEADS + h // group) * 2 * L * D
    values = keys + L * D
    new_k = tl.load(k + b * k_row + h // group * D + d)
    new_v = tl.load(v + b * v_row + h // group * D + d)
    ks = tl.where(t == length, new_k[None, :], tl.load(keys + t * D + d, t < length, 0.0))
    vs = tl.where(t == length, new_v[None, :], tl.load(values + t * D + d, t < length, 0.0))
    query = tl.load(q + b * q_row + h * D + d).to(tl.float32)
    score = tl.sum(ks.to(tl.float32) * query[None, :], 1, keep_dims=True) * D**-0.5
    score = tl.where(t <= length, score, float("-inf"))
    weight = tl.exp(score - tl.max(score))
    tl.store(out + (b * HEADS + h) * D + d, tl.sum(weight * vs.to(tl.float32), 0) / tl.sum(weight))
    if h % group == 0:
        tl.store(keys + length * D + d, new_k)
        tl.store(values + length * D + d, new_v)


def _attention_cuda(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
    batch, heads, dim = q.shape
    _attention_kernel[batch, heads](
        q, k, v, cache, out, LENGTH, q.stride(0), k.stride(0), v.stride(0),
        heads, k.shape[1], dim, MAX_LENGTH, num_warps=8,
    )  # fmt: skip


def _attention_cpu(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
    n, cache = LENGTH, cache[: len(q)]
    cache[:, :, 0, n], cache[:, :, 1, n] = k, v
    keys, values = cache[:, :, :, : n + 1].unbind(2)
    out.copy_(F.scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)[:, :, 0])


_library.impl("attention", _attention_cuda, "CUDA")
_library.impl("attention", _attention_cpu, "CPU")
_library.impl("exchange", torch.neg, "CompositeExplicitAutograd")
torch.library.register_fake("bench::attention", lambda q, k, v, cache, out: None)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


class DecoderLayer(nn.Module):
    """A Llama layer as serving engines write it: merged projections, attention as a custom op."""

    def __init__(self, batch: int, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.dim = width // heads
        self.split = (heads, kv_heads, kv_heads)
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.qkv = nn.Linear(width, sum(self.split) * self.dim, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.cache = nn.Buffer(torch.randn(batch, kv_heads, 2, MAX_LENGTH, self.dim))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, (-1, self.dim)).split(self.split, 1)
        attended = torch.empty(q.shape, dtype=x.dtype, device=x.device)
        torch.ops.bench.attention(rotate(q, cos, sin), rotate(k, cos, sin), v, self.cache, attended)
        x = x + self.out(attended.flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, batch: int, layers: int, vocab: int, width: int, **layer: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.layers = nn.ModuleList(DecoderLayer(batch, width, **layer) for _ in range(layers))
        self.norm, self.head = RMSNorm(width), nn.Linear(width, vocab, bias=False)
        half = width // layer["heads"] // 2
        angles = torch.outer(torch.arange(MAX_LENGTH), 1e4 ** -(torch.arange(half, dtype=torch.float32) / half))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x, cos, sin = self.embed(tokens), self.cos[positions, None], self.sin[positions, None]
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


LLAMA_1B = {"layers": 16, "vocab": 128256, "width": 2048, "hidden": 8192, "heads": 32, "kv_heads": 8}
SMOL_135M = {"layers": 30, "vocab": 49152, "width": 576, "hidden": 1536, "heads": 9, "kv_heads": 3}


def bfloat16_decoder(batch: int, shape: dict[str, int]) -> Decoder:
    """Its weights never exist in float32, which would take twice the memory."""
    with default_dtype(torch.bfloat16):
        return Decoder(batch, **shape).bfloat16()


def decoder_inputs(batch: int, vocab: int) -> tuple[Tensor, ...]:
    return torch.randint(vocab, (batch,)), torch.randint(MAX_LENGTH, (batch,))


def decode(batch: int, shape: dict[str, int]) -> Workload:
    make_inputs = partial(decoder_inputs, batch, shape["vocab"])
    return Workload(bfloat16_decoder(batch, shape), make_inputs, ("bench::attention",))


class Towers(nn.Module):
    """A ranking model: independent feature towers, each with an op that cannot be captured."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()

        def mlp() -> nn.Module:
            return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width))

        self.before = nn.ModuleList(mlp() for _ in range(count))
        self.after = nn.ModuleList(mlp() for _ in range(count))
        self.top = nn.Linear(count * width, 64)

    def forward(self, x: Tensor) -> Tensor:
        towers = zip(self.before, self.after, x.unbind(0))
        joined = torch.cat([after(torch.ops.bench.exchange(before(f))) for before, after, f in towers], -1)
        return self.top(joined).sigmoid()


def towers() -> Workload:
    return Workload(Towers(16, 512).bfloat16(), lambda: (torch.randn(16, 64, 512).bfloat16(),), ("bench::exchange",))


class Chain(nn.Module):
    """Almost no GPU work between 32 cuts: the time is the cost of a partition boundary."""

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(32):
            x = torch.ops.bench.exchange(torch.sin(x) + 1)
        return x * 2


def chain() -> Workload:
    return Workload(Chain(), lambda: (torch.randn(1024),), ("bench::exchange",))


class Call(nn.Module):
    """Reduces a library model's output object to one tensor."""

    def __init__(self, inner: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.inner, x)


def bert(batch: int) -> Workload:
    from transformers import BertConfig, BertModel

    model = Call(BertModel(BertConfig()).bfloat16().eval(), lambda m, ids: m(ids).last_hidden_state)
    return Workload(model, lambda: (torch.randint(30522, (batch, 128)),))


def resnet50() -> Workload:
    import torchvision

    model = torchvision.models.resnet50().bfloat16().eval().to(memory_format=torch.channels_last)
    return Workload(model, lambda: (torch.randn(1, 3, 224, 224).bfloat16().to(memory_format=torch.channels_last),))


def train_llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=8192, hidden_size=512, intermediate_size=1408, num_hidden_layers=4,
                         num_attention_heads=8, use_cache=False)  # fmt: skip
    model = Call(LlamaForCausalLM(config).bfloat16(), lambda m, ids: m(ids, labels=ids).loss)
    return Workload(model, lambda: (torch.randint(8192, (8, 256)),), trains=True)


def cached_decode(lm: Any, batch: int, prompt_length: int, room: int, **prefill: int) -> Workload:
    """A transformers model as it is, decoding into a static cache of which a prompt fills a part."""
    from transformers import StaticCache

    vocab, cache = lm.config.vocab_size, StaticCache(config=lm.config, max_cache_len=room)
    with torch.no_grad():
        lm(torch.randint(vocab, (batch, prompt_length)), past_key_values=cache, **prefill)
    caches = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(prompt_length)
        for tensor in caches:
            tensor[:, :, prompt_length:] = 0

    model = Call(lm, lambda m, ids: m(ids, past_key_values=cache).logits)
    return Workload(model, lambda: (torch.randint(vocab, (batch, 1)),), rewind=rewind, caches=caches)


def hf_llama_decode() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=LLAMA_1B["vocab"],
        hidden_size=LLAMA_1B["width"],
        intermediate_size=LLAMA_1B["hidden"],
        num_hidden_layers=LLAMA_1B["layers"],
        num_attention_heads=LLAMA_1B["heads"],
        num_key_value_heads=LLAMA_1B["kv_heads"],
    )
    return cached_decode(LlamaForCausalLM(config).bfloat16().eval(), batch=1, prompt_length=200, room=1024)


def timm_vit() -> Workload:
    import timm

    model = timm.create_model("vit_base_patch16_224").bfloat16().eval()
    return Workload(model, lambda: (torch.randn(8, 3, 224, 224).bfloat16(),))


def dynamic_batch(batch: int, vocab: int) -> tuple[Tensor, ...]:
    """A decoder's inputs, marked so that one compile serves every batch size."""
    inputs = decoder_inputs(batch, vocab)
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    return inputs


def decode_varying() -> Workload:
    """A server's decoder: requests come and go, so the batch size changes on every call."""
    sizes = (3, 16, 7, 24, 2, 12, 32, 5)
    batches = itertools.cycle(sizes)

    def make_inputs() -> tuple[Tensor, ...]:
        return dynamic_batch(next(batches), LLAMA_1B["vocab"])

    model = bfloat16_decoder(max(sizes), LLAMA_1B)
    return Workload(model, make_inputs, ("bench::attention",), warmup_steps=3 * len(sizes))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "decode_135m_b1": partial(decode, 1, SMOL_135M),
    "decode_1b_b1": partial(decode, 1, LLAMA_1B),
    "decode_1b_b16": partial(decode, 16, LLAMA_1B),
    "towers": towers,
    "chain": chain,
    "bert_b1": partial(bert, 1),
    "bert_b32": partial(bert, 32),
    "resnet50_b1": resnet50,
    "train_llama": train_llama,
    "hf_llama_decode": hf_llama_decode,
    "timm_vit": timm_vit,
    "decode_varying": decode_varying,
}
