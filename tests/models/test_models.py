"""Unmodified library models, in configurations small enough for Triton's interpreter, match eager."""

import copy

import pytest
import torch

from tests.comparing import same, same_grads

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

VOCABULARY = 64
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**LAYERS, "vocab_size": VOCABULARY, "num_key_value_heads": 2, "use_cache": False}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGURATIONS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16, "use_cache": False}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "bert": ("BertForMaskedLM", {**LAYERS, **NO_DROPOUT, "vocab_size": VOCABULARY, "max_position_embeddings": 16}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
        | {"dropout_rate": 0.0, "use_cache": False},
    ),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_hidden_layers": 1, "num_local_experts": 4}),
    "vit": ("ViTForImageClassification", {**LAYERS, **NO_DROPOUT, "image_size": 16, "patch_size": 8}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
    ),
}

# Parts of the names of the ops that may stay library calls in a transformer's forward pass.
MATMULS = ("::mm.", "::addmm.", "::bmm.", "::baddbmm.")
LIBRARY = (*MATMULS, "convolution", "attention", "::rand", "dropout", "::sort.", "::topk.")
EXPERT_ROUTING = ("grouped_mm", "::histc.", "::bincount.", "::nonzero.")


def build(name, device, **changes):
    class_name, settings = CONFIGURATIONS[name]
    model_type = getattr(transformers, class_name)
    return model_type(model_type.config_class(**settings | changes)).to(device)


def make_batch(name, device):
    """The model's arguments, and labels for its loss."""
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(4, 3, 16, 16, device=device)}, torch.randint(2, (4,), device=device)
    tokens, labels = torch.randint(VOCABULARY, (2, 2, 7), device=device)
    arguments = {"input_ids": tokens.clone()}
    if name in ("bert", "t5"):
        arguments["attention_mask"] = torch.ones_like(tokens)
        arguments["attention_mask"][0, -int(torch.randint(1, 4, ())) :] = 0
    if name == "t5":
        arguments["decoder_input_ids"] = labels.roll(1, 1)
    return arguments, labels.clone()


@pytest.fixture(autouse=True)
def _no_tf32_convolutions(monkeypatch):
    """TF32 would turn a last-bit difference in a convolution's input into one in the fourth digit."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", CONFIGURATIONS)
@torch.no_grad()
def test_inference(kernel_target, name):
    model = build(name, kernel_target.device).eval()
    compiled = kernel_target.compile(model, fullgraph=True)
    for step in range(3):
        arguments, _ = make_batch(name, kernel_target.device)
        same(compiled(**arguments).logits, model(**arguments).logits, f"call {step}", **TOLERANCE)
    kernel_target.assert_replayed()


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_training(kernel_target, name):
    # The backward of Mixtral's default experts reads sizes on the host, which no backend can trace.
    changes = {"experts_implementation": "batched_mm"} if name == "mixtral" else {}
    model = build(name, kernel_target.device, **changes).train()
    reference = copy.deepcopy(model)
    compiled = kernel_target.compile(model, fullgraph=name != "gpt2")  # its loss logs a warning, a graph break
    for step in range(3):  # a classifier notes its kind of loss on the first step, and so compiles again
        arguments, labels = make_batch(name, kernel_target.device)
        losses = [f(**arguments, labels=labels).loss for f in (compiled, reference)]
        same(*losses, f"loss of step {step}", **TOLERANCE)
        for loss in losses:
            loss.backward()
        same_grads(model, reference, **TOLERANCE)
    same(list(model.buffers()), list(reference.buffers()), "running statistics", **TOLERANCE)
    kernel_target.assert_replayed()


@pytest.mark.parametrize("name", [name for name in CONFIGURATIONS if name != "resnet"])
@torch.no_grad()
def test_only_heavy_ops_stay_library_calls(kernel_target, name):
    model = build(name, kernel_target.device).eval()
    arguments, _ = make_batch(name, kernel_target.device)
    report = kernel_target.explain(lambda: model(**arguments).logits)()
    allowed = LIBRARY + EXPERT_ROUTING if name == "mixtral" else LIBRARY
    assert report.kernels
    assert {call for call in report.library_calls if not any(part in call for part in allowed)} == set()


def test_llama_generates_eagers_tokens_with_a_static_cache(kernel_target):
    # Large weights keep the best token well ahead of the next, and the text from repeating one token.
    model = build("llama", kernel_target.device, use_cache=True, initializer_range=0.5, eos_token_id=None).eval()
    prompts = torch.randint(VOCABULARY, (2, 1, 5), device=kernel_target.device)

    def generate(prompt):
        settings = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)

    expected = [generate(prompt) for prompt in prompts]
    model.forward = kernel_target.compile(model.forward, fullgraph=True, dynamic=False)
    same([generate(prompt) for prompt in prompts], expected, "tokens")
    kernel_target.assert_replayed()


@torch.no_grad()
def test_experts_that_read_sizes_on_the_host_are_cut(kernel_target):
    """Left inside a partition, they would keep the whole model from being captured."""
    model = build("mixtral", kernel_target.device).eval()
    arguments, _ = make_batch("mixtral", kernel_target.device)
    report = kernel_target.explain(lambda: model(**arguments).logits)()
    assert not any("grouped_mm_fallback" in call for call in report.library_calls)
