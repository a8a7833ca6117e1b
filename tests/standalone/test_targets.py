"""Building for cards that are not there."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxpasses
from fxpasses.devices import INTERPRETER, Binary, CudaBackend, DeviceError
from fxpasses.devices.offline import OfflineBackend
from fxpasses.executable import from_bytes
from fxpasses.options import Options
from fxpasses.standalone.fitting import circumstances, differences
from tests.standalone.models import BATCH, CUTS, Decoder, tokens
from tests.standalone.support import follows, members, no_warnings, rewrite

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.mark.slow
@without_a_gpu
def test_several_cards_in_one_file(tmp_path, monkeypatch):
    model, path = Decoder(layers=1), tmp_path / "model.fxp"
    shapes = {"tokens": {0: Dim("batch", min=3, max=4)}}
    fast = fxpasses.compile(
        model, tokens(4), dynamic_shapes=shapes, options={"split_ops": CUTS}, target=["sm_80", "sm_90"]
    )
    with pytest.raises(DeviceError, match="fxpasses.save"):
        fast(tokens(4))
    fxpasses.save(fast, path)
    parts = members(path)
    builds = json.loads(parts["manifest.json"])["builds"]
    for build, arch in zip(builds, (80, 90), strict=True):
        binaries = from_bytes(parts[build["binaries"]], dict).values()
        assert all(type(it) is Binary and it.code.startswith(b"\x7fELF") for it in binaries)
        assert all(f"sm_{arch}".encode() in it.code for it in binaries) and build["device"] == "cuda:0"

    # Any card of the architecture fits, whatever its name and its number of processors.
    card = SimpleNamespace(name="NVIDIA H200", major=9, minor=0, multi_processor_count=114)
    vars(card).update(shared_memory_per_block_optin=232_448, L2_cache_size=1 << 25)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    here = circumstances(CudaBackend(), torch.device("cuda", 1), Options(), CUTS)
    assert [differences(build["built_for"], here) for build in builds] == [["sm_80"], []]

    with pytest.raises(DeviceError, match='built for cuda, which this machine lacks.*device="cpu"'):
        fxpasses.load(path)
    with pytest.warns(fxpasses.FxpassesWarning, match="built for sm_80"):
        follows(loaded := fxpasses.load(path, device="cpu"), model, [3, 4])
    fxpasses.save(loaded, path)
    cards = [build["built_for"]["card"] for build in json.loads(members(path)["manifest.json"])["builds"]]
    assert sorted(cards) == ["ATen on cpu", "sm_80", "sm_90"]


@pytest.fixture
def through_a_card(monkeypatch, tmp_path):
    """Traces and compiles for CUDA with no card, and runs what comes of that in the interpreter."""
    target = dataclasses.replace(INTERPRETER.target(torch.device("cpu")), device_type="cuda")
    monkeypatch.setattr(OfflineBackend, "target", lambda self, device: target)
    monkeypatch.setattr(OfflineBackend, "compile", lambda self, source, variant, device: (source, variant))
    monkeypatch.setattr("fxpasses.runtime.kernels._LOADED", {})

    def through(model, args, cuts=(), **settings):
        options, path = {"split_ops": list(cuts), "cache": False}, tmp_path / "model.fxp"
        fxpasses.save(fxpasses.compile(model, args, options=options, target="sm_90", **settings), path)
        here = circumstances(INTERPRETER, torch.device("cpu"), Options(), cuts)
        rewrite(path, lambda manifest, parts: manifest["builds"][0].update(built_for=here))
        with no_warnings():
            return fxpasses.load(path, device="cpu", options={"interpret": True})

    return through


def test_a_decoder(through_a_card):
    model = Decoder()
    follows(through_a_card(model, tokens(4), CUTS, dynamic_shapes=BATCH), model)


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "mask", "is_causal"),
    [
        (torch.float16, 4, 9, None, True),
        (torch.float16, 2, 1, None, False),
        (torch.float16, 2, 5, None, True),
        (torch.bfloat16, 2, 5, torch.bool, False),
        (torch.float16, 4, 9, torch.float16, False),
        (torch.float32, 1, 9, torch.bool, False),
    ],
)
def test_attention_is_generated(through_a_card, dtype, heads, queries, mask, is_causal):
    def fn(q, k, v, *mask):
        attended = F.scaled_dot_product_attention(q, k, v, *mask, is_causal=is_causal, enable_gqa=True)
        return attended.transpose(1, 2).contiguous().view(2, queries, -1) + torch.tensor([1.0, 2.0]).repeat(32)

    def arguments(keys):
        shown = (torch.rand(2, 1, queries, keys) < 0.7).index_fill(-1, torch.tensor(0), True)
        masks = [] if mask is None else [shown if mask is torch.bool else torch.where(shown, 0.5, -9).to(mask)]
        q = torch.randn(2, queries, 4, 16, dtype=dtype).transpose(1, 2)
        return q, *(torch.randn(2, heads, keys, 16, dtype=dtype) for _ in "kv"), *masks

    keys = Dim("keys", min=9, max=16)
    shapes = {"q": None, "k": {2: keys}, "v": {2: keys}, "mask": ({3: keys},)} if mask else None
    fast = through_a_card(fn, arguments(9), dynamic_shapes=shapes)
    assert not fast.report.library_calls and len(fast.plan.partitions) == 1
    assert any("softmax" in (kernel.template or "") for kernel in fast.report.kernels)
    for count in (9, 16) if mask else (9,):
        torch.testing.assert_close(fast(*(args := arguments(count))), fn(*args), atol=3e-2, rtol=1e-2)


def test_convolutions_are_laid_out_as_on_a_card(through_a_card):
    model = (
        nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1)).half().to(memory_format=torch.channels_last)
    )
    x = torch.randn(2, 4, 6, 6).half().to(memory_format=torch.channels_last)
    fast = through_a_card(model, x)
    assert fast.report.library_calls == ["aten::convolution.default"]  # the other is a product, if channels are last
    torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2, check_stride=True)


@without_a_gpu
def test_what_needs_the_card():
    def fn(x):
        with torch.autocast("cpu"):
            return x @ x

    with pytest.raises(fxpasses.InputError, match="turns autocast on"):
        fxpasses.compile(fn, torch.ones(2, 2), target="sm_90")
    with pytest.raises(fxpasses.OptionError, match="Autotuning"):
        fxpasses.compile(torch.sin, torch.ones(2), mode="max-autotune", target="sm_90")


def test_literals_and_recurrent_states(through_a_card):
    lstm = nn.LSTM(3, 4, num_layers=2)

    def fn(x):
        y = torch.where(x > 0, x * torch.tensor(2.0), torch.tensor(0.0))
        y[0] = 1.0
        return y + 0, lstm.forward(y)[1]

    x = torch.randn(2, 2, 3)
    torch.testing.assert_close(through_a_card(fn, x)(x), fn(x), atol=1e-4, rtol=1e-4)


def test_a_write_through_a_view_is_never_lost(through_a_card):
    def fn(q):
        attended = F.scaled_dot_product_attention(q, q, q).contiguous()
        attended.view(-1)[::2].zero_()
        return attended

    q = torch.randn(2, 2, 4, 16)
    torch.testing.assert_close(through_a_card(fn, q)(q), fn(q), atol=1e-4, rtol=1e-4)
