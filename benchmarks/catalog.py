"""Every workload, with what the race has to know of it before it is built."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks import wider_workloads, workloads

WORKLOADS = workloads.WORKLOADS | wider_workloads.WORKLOADS
GROUPS = {"core": list(workloads.WORKLOADS), "wider": list(wider_workloads.WORKLOADS)}

PLAIN = ("inductor", "fxpasses")
PIECES = (*PLAIN, "piecewise")
ONE_GRAPH = ("inductor-whole", "fxpasses-whole")
BOTH_WAYS = (*PIECES, *ONE_GRAPH, "piecewise-whole")
ONE_ROW = (*ONE_GRAPH, "inductor-cd-whole")


@dataclass(frozen=True)
class Entry:
    gib: float  # an estimate of the most GPU memory that one contender's process takes
    contenders: tuple[str, ...] = PLAIN  # those that run beside eager unless others are named
    cuts: bool = False
    one_size: bool = True
    slow_to_compile: bool = False


CATALOG = {
    "decode_135m_b1": Entry(1.25, BOTH_WAYS, cuts=True, slow_to_compile=True),
    "decode_1b_b1": Entry(3.75, BOTH_WAYS, cuts=True),
    "decode_1b_b16": Entry(4, BOTH_WAYS, cuts=True),
    "towers": Entry(1, PIECES, cuts=True),
    "chain": Entry(1, PIECES, cuts=True),
    "bert_b1": Entry(1.25),
    "bert_b32": Entry(1.5),
    "resnet50_b1": Entry(1, slow_to_compile=True),
    "train_llama": Entry(1.5, slow_to_compile=True),
    "hf_llama_decode": Entry(10, slow_to_compile=True),
    "timm_vit": Entry(1.25),
    "decode_varying": Entry(4, cuts=True, one_size=False, slow_to_compile=True),
    "serve": Entry(4, (*PLAIN, *ONE_GRAPH, "fxpasses-captured"), cuts=True, one_size=False),
    "embedder": Entry(2, one_size=False, slow_to_compile=True),
    "bf16_decode": Entry(5, ONE_ROW, cuts=True),
    "int8_decode": Entry(6.5, ONE_ROW, cuts=True),
    "int8_decode_b16": Entry(6.5, ONE_GRAPH, cuts=True),
    "int4_decode": Entry(6.5, ONE_ROW, cuts=True),
    "tinygemm_decode": Entry(6.5, ONE_GRAPH, cuts=True),
    "fp8_decode_b16": Entry(9, ONE_GRAPH, cuts=True),
    "long_decode": Entry(5),
    "flex": Entry(7),
    "train_flex": Entry(36),
    "train_gpt2": Entry(14, slow_to_compile=True),
    "train_gpt2_dropout": Entry(14, slow_to_compile=True),
    "adamw": Entry(7, slow_to_compile=True),
    "train_resnet": Entry(7, slow_to_compile=True),
    "convnext_b32": Entry(1.5),
    "whisper": Entry(1.5),
}
