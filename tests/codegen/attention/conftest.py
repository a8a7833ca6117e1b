import pytest
from torch.nn.attention import flex_attention


@pytest.fixture(autouse=True)
def _flex_backward_on_the_cpu(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
