"""The examples run, and DistilGPT2's gives eager's tokens."""

import pytest
import torch

from tests.processes import ROOT, run_python

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


@pytest.fixture
def pretrained_weights():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_pretrained_on_the_cpu(pretrained_weights):
    assert "All 20 tokens equal eager's." in run_python("examples/distilgpt2.py", "--device", "cpu")


@pytest.mark.gpu
def test_random_weights_on_a_gpu():
    output = run_python("examples/distilgpt2.py", "--device", "cuda", "--random-weights")
    assert "All 20 tokens equal eager's." in output
    assert "replays=" in output and "replays=0" not in output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantizing(device):
    output = run_python("examples/quantize.py", "--device", device, "--random-weights", "--tokens", "6")
    assert "cache_misses=1" in output and ("replays=0" in output) == (device == "cpu")


def test_fine_tuning_the_pretrained_model_on_the_cpu(pretrained_weights):
    assert "The loss follows eager's." in run_python("examples/finetune.py", "--device", "cpu", "--steps", "3")


@pytest.mark.gpu
def test_fine_tuning_on_a_gpu():
    output = run_python("examples/finetune.py", "--device", "cuda", "--random-weights")
    assert "The loss follows eager's." in output and "replays=0" not in output


@pytest.mark.parametrize("target", ["aten", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("eps", "dtype", "dynamic"), [(1e-6, torch.bfloat16, None), (0.03, torch.float32, True)])
def test_the_fused_norm_matches_in_every_layer_at_any_batch_size(target, eps, dtype, dynamic):
    from examples import fuse_norm

    model, options = fuse_norm.int8_llama(2, eps).to(target.device, dtype), {"passes": [fuse_norm.FUSE]}
    compiled = target.compile(model, options=options, dynamic=dynamic)
    for batch in (3, 5, 5, 5) if dynamic else (1, 1, 1):
        tokens = torch.randint(256, (batch, 8), device=target.device)
        actual, expected = compiled(tokens).logits, model(tokens).logits
        assert (actual - expected).norm() < 0.05 * expected.norm()
    target.assert_replayed()
    report = target.explain(model, options=options, dynamic=dynamic)(tokens)
    # Two norms a layer. The very first follows no add, and the one before the head does.
    assert report.library_calls.count("example::add_norm_quantize.default") == report.graphs[0].passes[0].matches == 4


def test_editing_the_fused_norm_is_a_cache_miss(tmp_path):
    source, script = (ROOT / "examples/fuse_norm.py").read_text(), tmp_path / "fuse_norm.py"
    source = source.replace("layers: int = 4", "layers: int = 1") + "    print(fxpasses.stats())\n"
    source = source.replace("print(fxpasses.explain(model, options=options)(tokens))", "")
    edited = source.replace("fused_op(out, scale, residual, x,", "fused_op(out, scale, residual, x.contiguous(),")
    for text, misses in [(source, 1), (source, 0), (edited, 1)]:
        script.write_text(text)
        assert f"cache_misses={misses}" in run_python(str(script))
