"""The examples run, and DistilGPT2's gives eager's tokens."""

import pytest

from tests.processes import run_python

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
