import pytest

from tests.runtime.poison import Poison


@pytest.fixture
def poison(monkeypatch):
    return Poison(monkeypatch)
