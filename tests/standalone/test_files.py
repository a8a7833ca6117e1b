"""A saved model runs as it did, with its own weights or others, and is compiled again where its code does not fit."""

import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxpasses
from fxpasses import FxpassesWarning, InputError, NotStorable, Rule
from tests.conftest import Target
from tests.processes import ROOT
from tests.standalone.models import BATCH, CUTS, Decoder, tokens
from tests.standalone.support import as_of_another_release, compiled_decoder, follows, members, no_warnings, rewrite

INTERPRET = Target("interpret")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fxp"


def refuse(*args, **kwargs):
    raise AssertionError("this must not be called")


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 16), (torch.float16, 23)])
def test_loading_compiles_and_unpickles_nothing(target, path, monkeypatch, dtype, width):
    fast, twin = compiled_decoder(target, Decoder(width).to(dtype))
    fxpasses.save(fast, path)
    monkeypatch.setattr("fxpasses.runtime.kernels.KernelCache._binary", refuse)
    for name in "load", "loads", "Unpickler":
        monkeypatch.setattr(pickle, name, refuse)
    before = fxpasses.stats()
    with no_warnings():
        loaded = fxpasses.load(path)
        follows(loaded, twin, **({} if dtype is torch.float32 else {"atol": 0.1, "rtol": 0.02}))
    after = fxpasses.stats()
    assert (after.partitions_lowered, after.cache_misses) == (before.partitions_lowered, before.cache_misses)
    assert loaded.plan == fast.plan and loaded.report.kernels == fast.report.kernels
    assert loaded.state_dict()["head.weight"] is loaded.state_dict()["embed.weight"]
    target.assert_replayed()


def test_each_range_has_its_own_kernels(kernel_target, path):
    linear = nn.Linear(32, 32, device=kernel_target.device)
    options = kernel_target.options(options={"capture_sizes": [4, 64], "templates": ["tiled"]})
    x = torch.randn(130, 32, device=kernel_target.device)
    fxpasses.save(fxpasses.compile(linear, x[:3], dynamic_shapes=({0: Dim.DYNAMIC},), options=options), path)
    loaded, launched = fxpasses.load(path), []
    for rows in 3, 64, 130:
        assert_close(loaded(x[:rows]), linear(x[:rows]), atol=1e-4, rtol=1e-4)
        launched.append(len(loaded._build.kernels.functions))
    assert launched[0] < launched[1] == launched[2]  # beyond the last range, its kernels serve


def test_misaligned_tensors_need_no_compiler(kernel_target, path):
    def fn(x, cache):
        return torch.ops.standalone.attend(x[1:] + 1, cache)[1:] * 2 + x[2:]

    memory, cache = torch.randn(40, device=kernel_target.device), torch.zeros(32, device=kernel_target.device)
    shapes, twin = ({0: Dim("n", min=5, max=20)}, None), cache.clone()
    fxpasses.save(
        fxpasses.compile(fn, (memory[:8], cache), dynamic_shapes=shapes, options=kernel_target.options(CUTS)), path
    )
    with no_warnings():
        loaded = fxpasses.load(path)
        for start, length in (0, 8), (1, 8), (3, 8), (2, 19), (0, 8):
            assert_close(loaded(x := memory[start : start + length], cache), fn(x, twin))


def test_a_variant_that_is_not_stored_is_compiled(kernel_target, path):
    x = torch.zeros(9, device=kernel_target.device)
    fxpasses.save(fxpasses.compile(lambda x: x.add_(1), x[:8], options=kernel_target.options()), path)
    with pytest.warns(FxpassesWarning, match="does not begin on 16 bytes"):
        fxpasses.load(path)(x[1:])
    assert x.tolist() == [0] + [1] * 8


@pytest.mark.parametrize("form", [lambda model: model, lambda model: model.state_dict()])
def test_weights_that_are_given_are_read_in_place(target, path, form):
    fast, _ = compiled_decoder(target)
    fxpasses.save(fast, path, weights=False)
    model, twin = Decoder().to(target.device), Decoder().to(target.device)
    with no_warnings():
        loaded = fxpasses.load(path, weights=form(model))
    model.load_state_dict(twin.state_dict())
    follows(loaded, twin)
    assert model.steps == twin.steps > 0


def test_wrong_weights_are_named(path):
    fast, twin = compiled_decoder(Target("aten"))
    fxpasses.save(fast, path, weights=False)
    state = twin.state_dict()
    for weights, message in [
        (None, "saved without its weights, and needs embed.weight, "),
        ({k: v for k, v in state.items() if k != "layers.1.bias"}, "The given weights lack layers.1.bias"),
        (state | {"layers.0.bias": torch.ones(3)}, r"layers.0.bias must be .* shape \[16\], and is .* shape \[3\]"),
        (state | {"steps": torch.ones((), dtype=torch.half)}, "steps must be torch.float32"),
        (state | {"steps": 1.0}, "steps must be a plain tensor"),
        (state | {"head.weight": torch.ones(32, 16)}, "one tied weight"),
    ]:
        with pytest.raises(InputError, match=message):
            fxpasses.load(path, weights=weights)
    fxpasses.load(path, weights={k: v for k, v in state.items() if k != "head.weight"})  # as safetensors keeps ties


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.gaps, self.repeats = nn.Buffer(torch.randn(4, 9)[:, 1::2]), nn.Buffer(torch.randn(4).expand(4, 4))
        self.complex, self.empty = nn.Buffer(torch.randn(4, 4).cdouble().t()), nn.Buffer(torch.ones(0, 4))
        self.flag = nn.Buffer(torch.tensor(True))

    def forward(self, x):
        return self.conv(x) * self.gaps + self.repeats * self.flag + self.complex.real.float() + self.empty.sum()


def test_weights_of_any_layout(path, monkeypatch):
    monkeypatch.setattr("fxpasses.standalone.weights._SHARD_BYTES", 100)
    model, x = Odd(), torch.randn(1, 3, 6, 6)
    fxpasses.save(fxpasses.compile(model, x, options={"interpret": True}), path)
    assert sum(name.endswith(".safetensors") for name in members(path)) > 1
    assert_close(fxpasses.load(path)(x), model(x))
    with pytest.warns(FxpassesWarning, match="other strides"):
        assert_close(
            fxpasses.load(path, weights={k: v.contiguous() for k, v in model.state_dict().items()})(x), model(x)
        )


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("fxpasses", "another build of fxpasses"),
        ("torch", "torch 1.0"),
        ("card", "1.0"),
        ("settings", "other settings"),
    ],
)
def test_code_that_does_not_fit_is_built_again(kernel_target, path, key, cause):
    fast, twin = compiled_decoder(kernel_target)
    fxpasses.save(fast, path)

    def change(manifest, parts):
        manifest["builds"][0]["built_for"][key] = "1.0"
        parts |= {name: b"unreadable" for name in parts if name.endswith(".zip")}

    rewrite(path, change)
    with pytest.warns(FxpassesWarning, match=f"was built for {cause}.*compiled again"):
        loaded = fxpasses.load(path)
    follows(loaded, twin)
    assert [partition.is_cut for partition in loaded.plan.partitions].count(True) == 2
    assert [p.reasons for p in loaded.plan.partitions] == [p.reasons for p in fast.plan.partitions]
    fxpasses.save(loaded, path)
    with no_warnings():
        follows(fxpasses.load(path), twin)


def test_an_op_that_was_named_and_never_called_need_not_be_registered(path):
    fast, twin = compiled_decoder(INTERPRET)
    fxpasses.save(fast, path)
    rewrite(path, lambda manifest, parts: manifest["options"]["split_ops"].update({"absent::op": None}))
    with pytest.warns(FxpassesWarning, match="other options"):
        follows(fxpasses.load(path), twin, [4])


def test_determinism_needs_code_that_was_built_for_it(path):
    fxpasses.save(compiled_decoder(INTERPRET)[0], path)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(FxpassesWarning, match="need not be deterministic"):
            fxpasses.load(path)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_loaded_model_is_saved_as_it_was(path):
    fxpasses.save(compiled_decoder(INTERPRET)[0], path)
    fxpasses.save(fxpasses.load(path), file := io.BytesIO())
    assert sorted(map(len, members(file).values())) == sorted(map(len, members(path).values()))
    assert fxpasses.load(file).plan == fxpasses.load(path).plan


def test_whole_steps_need_their_rules_again(kernel_target, path):
    rules = [Rule(CUTS[0], capture_if=lambda: True)]
    fast, twin = compiled_decoder(kernel_target, split_ops=rules)
    fxpasses.save(fast, path)
    with no_warnings():
        follows(whole := fxpasses.load(path, options={"split_ops": rules}), twin, [4] * 4)
    with pytest.warns(FxpassesWarning, match="cannot hold the `capture_if`"):
        pieces = fxpasses.load(path)
        for _ in range(3):
            pieces(tokens(4, kernel_target.device))
    for model, graphs in (whole, 1), (pieces, 3):
        before = fxpasses.stats().replays
        model(tokens(4, kernel_target.device))
        assert fxpasses.stats().replays - before == graphs


def test_a_result_whose_class_is_missing_keeps_its_fields(path):
    transformers = pytest.importorskip("transformers")
    kind = transformers.modeling_outputs.BaseModelOutput
    fxpasses.save(fxpasses.compile(lambda x: kind(last_hidden_state=x + 1), x := torch.ones(2)), path)
    assert type(fxpasses.load(path)(x)) is kind
    rewrite(path, lambda manifest, parts: manifest["interface"]["result"].update(name="no.such.Class"))
    result = fxpasses.load(path)(x)
    assert result.last_hidden_state is result["last_hidden_state"] is result[0]


def test_what_cannot_be_saved_leaves_the_old_file(path):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.all = nn.Buffer(torch.zeros(4))
            self.some = nn.Buffer(self.all[1:])

        def forward(self, x):
            return self.all.add_(1).sum() + self.some.sum() + x

    def branches(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    path.write_text("old")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FxpassesWarning)  # that cond is slow
        models = [fxpasses.compile(it, torch.ones(2)) for it in (Shared(), branches)]
    with torch.device("meta"):
        models.append(fxpasses.compile(nn.Linear(2, 2), torch.ones(2)))
    for model, message in zip(models, ["shares memory", "custom_op", "weights=False"]):
        with pytest.raises(NotStorable, match=f"cannot be saved: .*{message}"):
            fxpasses.save(model, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_file_holds_no_path(path, tmp_path):
    options = {"dump_dir": tmp_path / "dump", "split_ops": CUTS}
    fxpasses.save(fxpasses.compile(Decoder(), tokens(2), dynamic_shapes=BATCH, options=options), path)
    assert not [folder for folder in (tmp_path, ROOT) if str(folder).encode() in path.read_bytes()]


def test_the_plan_of_another_release_is_still_drawn(path):
    from fxpasses.standalone.loading import report_of

    fxpasses.save(fast := compiled_decoder(INTERPRET)[0], path)
    rewrite(path, as_of_another_release)
    assert report_of(path).plans == [fast.plan]


@pytest.mark.parametrize("dynamic", [False, True])
def test_torchs_own_route(target, path, dynamic):
    model = Decoder().to(target.device)
    twin = Decoder().to(target.device)
    twin.load_state_dict(model.state_dict())

    def fn(model, tokens):
        return model(tokens)

    example = tokens(4, target.device)
    if dynamic:
        torch._dynamo.mark_dynamic(example, 0, min=2, max=8)
    with torch._dynamo.config.patch(enable_aot_compile=True), torch.no_grad():
        ahead = target.compile(fn, CUTS, fullgraph=True).aot_compile(((model, example), {}))
        cuts = [it for it in ahead._artifacts.compiled_fn.model.plan.partitions if it.is_cut]
        assert "attend(layer(x)" in cuts[0].reasons[0].source
        ahead.save_compiled_function(str(path))
        torch.compiler.reset()
        before = fxpasses.stats().partitions_lowered
        with path.open("rb") as file, no_warnings():
            loaded = torch.compiler.load_compiled_function(file)
            follows(lambda given: loaded(model, given), twin, [4, 4, 4, *[2, 7] * dynamic])
        assert fxpasses.stats().partitions_lowered == before
    target.assert_replayed()
    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(InputError, match="only for inference"):
        target.compile(fn, CUTS, fullgraph=True).aot_compile(((model, example), {}))


def ahead_and_loaded(fn, args, path, **settings):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        torch.compile(fn, backend="fxpasses", fullgraph=True, **settings).aot_compile(
            (args, {})
        ).save_compiled_function(str(path))
        with path.open("rb") as file:
            return torch.compiler.load_compiled_function(file, f_globals={"torch": torch})


@torch.no_grad()
def test_torchs_own_route_with_everything_dynamic(path):
    def fn(norm, x):
        return norm(x) + 1

    norm, x = nn.LayerNorm(5), torch.randn(4, 9)[:, 2:7]
    loaded = ahead_and_loaded(fn, (norm, x), path, dynamic=True)
    for given in x, torch.randn(7, 9)[:, 2:7]:
        assert_close(loaded(norm, given), fn(norm, given))
    with torch.autocast("cpu"), pytest.raises(InputError, match="under autocast"):
        ahead_and_loaded(fn, (norm, x), path)


def test_autocast_around_saving_or_loading_changes_nothing(path):
    model, shapes = nn.Linear(4, 4), ({0: Dim("rows", min=1, max=4)},)
    fast = fxpasses.compile(model, torch.ones(3, 4), dynamic_shapes=shapes)
    with torch.autocast("cpu"), pytest.warns(FxpassesWarning, match="compiled again"):
        fxpasses.save(fast, path)
        loaded = fxpasses.load(path), fxpasses.load(path, options={"interpret": True})
    for each in loaded:
        for x in torch.randn(3, 4), torch.randn(1, 4):
            assert_close(each(x), model(x))


def test_a_model_that_was_loaded_on_another_device_is_saved_again(path):
    with torch.device("meta"):
        fxpasses.save(fxpasses.compile(nn.Linear(4, 4), torch.ones(3, 4)), path, weights=False)
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    with pytest.warns(FxpassesWarning, match="compiled again"):
        fxpasses.save(fxpasses.load(path, weights=model, device=torch.device("cpu")), path)
    with no_warnings():
        assert_close(fxpasses.load(path)(x), model(x))


def test_weights_with_no_names_are_not_passed_over_in_silence(path):
    model = nn.Linear(4, 4)
    with pytest.warns(FxpassesWarning, match="leaves nothing out"):
        fxpasses.save(fxpasses.compile(lambda x: model(x).relu(), torch.ones(4)), path, weights=False)
    with pytest.raises(InputError, match="has none of the given weights"):
        fxpasses.load(path, weights=nn.Linear(4, 4))


def test_a_size_at_which_the_model_fails_does_not_stop_saving(path):
    model, x = nn.BatchNorm1d(4), torch.randn(3, 4)
    fxpasses.save(fxpasses.compile(model, x, dynamic_shapes=({0: Dim.AUTO},)), path)
    assert_close(fxpasses.load(path)(x), model(x))


def test_a_function_that_only_writes(path):
    def fn(x):
        x.add_(1)

    fxpasses.save(fxpasses.compile(fn, x := torch.zeros(2)), path)
    assert fxpasses.load(path)(x) is None and x.tolist() == [1, 1]
