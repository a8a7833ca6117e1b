"""The DistilGPT2 example gives eager's tokens."""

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
