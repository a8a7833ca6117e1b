import pytest
import torch

from fxpasses.compiler.compiled import CompiledGraph
from tests.executable import decoder


@pytest.fixture
def executables(monkeypatch):
    """Each Executable that is started during the test."""
    found, start = [], CompiledGraph.start
    monkeypatch.setattr(CompiledGraph, "start", lambda self, *args: found.append(self.executable) or start(self, *args))
    return found


@pytest.fixture
def compile_decoder(executables):
    def compile_for(target):
        inputs = decoder.inputs(3, 0, target.device)
        torch._dynamo.mark_dynamic(inputs[0], 0, min=2, max=64)
        for weight in inputs[3:]:
            torch._dynamo.mark_static_address(weight, guard=False)
        with torch.no_grad():
            target.compile(decoder.decode, ["decoder::attend"], fullgraph=True)(*inputs)
        return executables[-1]

    return compile_for
