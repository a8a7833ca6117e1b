"""Saved models match eager in a new process, which has neither their code, nor Dynamo, nor a compiler."""

import os
import sys

import pytest
import torch
from torch.export import Dim

import fxpasses
from tests.processes import ROOT, run, run_python
from tests.standalone.models import BATCH, CUTS, Decoder, tokens

pytestmark = pytest.mark.slow

SERVER = """
import sys, warnings, torch, fxpasses
from torch.utils._pytree import tree_map

path, device, tolerance = sys.argv[1:]
warnings.simplefilter("error", fxpasses.FxpassesWarning)
if "decoder" in path:
    import tests.standalone.ops
model = fxpasses.load(path + ".fxp")
heavy = {"torch._dynamo", "torch._inductor", "triton", "sympy", "fxpasses.compiler", "transformers", "torchvision"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
results = [model(**tree_map(lambda x: x.to(device), call)) for call, _ in torch.load(path + ".calls")]
imported = heavy & sys.modules.keys()
assert imported <= ({"triton"} if device == "cpu" else set()), imported  # the interpreter is Triton's
for result, (_, expected) in zip(results, torch.load(path + ".calls")):
    for key, value in expected.items():
        error = (result[key].cpu() - value).norm() / value.norm()
        assert error < float(tolerance), (key, error)
counts = fxpasses.stats()
assert counts.replays and not counts.kernels_compiled and not counts.partitions_lowered, counts
"""


def decoder():
    return Decoder(), [{"tokens": tokens(n)} for n in (4, 4, 3, 1, 8)], BATCH, CUTS


def bert():
    """Two layers of a pretrained one, since the interpreter is slow."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=2)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return encoder(model)


def random_bert():
    transformers = pytest.importorskip("transformers")
    return encoder(transformers.BertModel(transformers.BertConfig(num_hidden_layers=2)))


def encoder(model):
    masks = [torch.arange(n) < torch.tensor([[n], [5]]) for n in (8, 8, 7)]
    calls = [{"input_ids": torch.randint(999, mask.shape), "attention_mask": mask} for mask in masks]
    length = {1: Dim("length", min=5, max=8)}
    return model.eval(), calls, {"input_ids": length, "attention_mask": length}, []


def resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=5)
    calls = [{"pixel_values": torch.randn(2, 3, 32, 32)} for _ in range(3)]
    return transformers.ResNetForImageClassification(config).eval(), calls, None, []


@torch.no_grad()
def build(name, path, **settings):
    torch.manual_seed(0)  # a new process has no seed
    model, calls, shapes, cuts = globals()[name]()
    options = {"split_ops": cuts, "interpret": not settings, "templates": ["tiled"] if cuts else None}
    fxpasses.save(fxpasses.compile(model, calls[0], dynamic_shapes=shapes, options=options, **settings), f"{path}.fxp")
    torch.save([(call, dict(model(**call))) for call in calls], f"{path}.calls")


@pytest.mark.parametrize("name", ["decoder", "bert", "resnet"])
def test_in_the_interpreter(name, tmp_path):
    build(name, tmp_path / name)
    run_python("-c", SERVER, tmp_path / name, "cpu", 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["decoder", "bert", "random_bert", "resnet"])
def test_on_a_gpu_from_a_file_built_without_one(name, tmp_path):
    globals()[name]()  # which may skip
    card = "sm_{}{}".format(*torch.cuda.get_device_capability())
    script = (
        f"from {__name__} import *; assert not torch.cuda.is_available(); build(*sys.argv[1:3], target=sys.argv[3:])"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run(sys.executable, "-c", script, name, tmp_path / name, "sm_80", card, env=hidden)
    run_python("-c", SERVER, tmp_path / name, "cuda", 5e-3)  # convolutions use TensorFloat-32


def test_the_toy_backend():
    lines = run_python(ROOT / "examples/toy_backend/saved.py").splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["loaded", "compiled again"]


BARE = """
import importlib.metadata, sys
importlib.metadata.entry_points = lambda **kwargs: importlib.metadata.EntryPoints()  # as with no installation
import fxpasses
assert "torch" not in sys.modules
import torch
assert torch.compile(lambda x: x + 1, backend="fxpasses")(torch.ones(1)) == 2 and "fxpasses.backend" in sys.modules
"""


def test_a_bare_source_tree_registers_the_backend_once_dynamo_comes():
    run_python("-c", BARE)
