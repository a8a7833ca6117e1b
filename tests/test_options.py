"""Options and modes: what they mean, which outranks which, and what a wrong one says."""

from pathlib import Path

import pytest
import torch

import fxpasses
from fxpasses import OptionError
from fxpasses.compiler.context import CompileContext
from fxpasses.options import Options, parse_options


def parse(given=None, mode=None, defaults=None):
    return parse_options(given, mode, defaults or {})


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (None, Options()),
        ("default", Options()),
        ("reduce-overhead", Options()),
        ("max-autotune", Options(autotune=True)),
        ("max-autotune-no-cudagraphs", Options(autotune=True, capture=False)),
    ],
)
def test_modes(mode, expected):
    assert parse(mode=mode) == expected


def test_the_user_outranks_the_mode_which_outranks_the_device():
    defaults = {"autotune": False, "capture": True, "max_recordings": 3}
    parsed = parse({"capture": True}, "max-autotune-no-cudagraphs", defaults)
    assert parsed == Options(autotune=True, capture=True, max_recordings=3)


def test_inductors_name_for_the_cuts_is_accepted_and_the_users_dict_is_left_alone():
    given = {"custom_should_partition_ops": ["aten::mm"]}
    assert parse(given, defaults={"split_ops": ["aten::sin"]}).split_ops == ["aten::mm"]
    assert list(given) == ["custom_should_partition_ops"]


@pytest.mark.parametrize("given", ["tiled", ["tiled"], ("tiled", "tiled"), {"tiled"}])
def test_templates_have_one_spelling(given):
    assert parse({"templates": given}).templates == ("tiled",)


def test_paths_are_settled_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parsed = parse({"lookup_table": "table.json", "dump_dir": Path("~/dumps")})
    assert (parsed.lookup_table, parsed.dump_dir) == (tmp_path / "table.json", Path.home() / "dumps")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"split_op": []}, "no option 'split_op'. Did you mean 'split_ops'"),
        ({"max_autotune": True}, "Did you mean 'autotune'"),
        ({3: 4}, "no option 3.*The choices are split_ops, capture"),
        (["capture"], "must be a dict"),
        ({"split_ops": [], "custom_should_partition_ops": []}, "only one of the two"),
        ({"split_ops": True}, "split_ops must be a list of op names"),
        ({"capture": "false"}, "capture must be True or False, and is 'false'"),
        ({"cache": 0}, "cache must be True or False"),
        ({"max_recordings": -1}, "max_recordings must be a whole number"),
        ({"max_recordings": True}, "max_recordings must be a whole number"),
        ({"lookup_table": {}}, "lookup_table must be a path"),
        ({"lookup_table": ""}, "lookup_table must be a path"),
        ({"dump_dir": True}, "dump_dir must be a path"),
        ({"templates": []}, "one or more template names"),
        ({"templates": ["decomposek"]}, "Did you mean 'decompose_k'"),
        ({"templates": [["tiled"]]}, "which is no template"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(OptionError, match=message):
        parse(given)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "max_autotune"}, "Did you mean 'max-autotune'"),
        ({"options": {"verfy": True}}, "Did you mean 'verify'"),
    ],
)
def test_the_error_reaches_the_caller_of_a_compiled_function(keywords, message):
    with pytest.raises(Exception, match=f"OptionError: .*{message}"):
        torch.compile(lambda x: x + 1, backend="fxpasses", **keywords)(torch.ones(2))


def test_the_interpreter_refuses_another_devices_tensors():
    with pytest.raises(OptionError, match="interpret=True needs CPU tensors, and these are on cuda:0"):
        CompileContext.of(torch.device("cuda:0"), Options(interpret=True), watched=False)


@pytest.mark.parametrize("options", [{"capture": False}, {"max_recordings": 0}, {"max_recording_bytes": 0}], ids=str)
def test_recording_can_be_switched_off(kernel_target, options):
    def fn(x):
        return x.sin().sort()[0].cos()

    compiled, x = kernel_target.compile(fn, options=options), torch.randn(64, device=kernel_target.device)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), fn(x))
    assert (kernel_target.count("captures"), kernel_target.count("uncaptured_runs")) == (0, 3)


def test_max_autotune_times_nothing_where_aten_runs_the_partitions():
    timed = fxpasses.stats().candidates_timed
    report = fxpasses.explain(lambda x: x @ x, mode="max-autotune")(torch.ones(4, 4))
    assert [product.origin for product in report.products] == ["heuristic"]
    assert fxpasses.stats().candidates_timed == timed


@pytest.mark.parametrize("once", [iter, lambda names: (name for name in names)], ids=["iterator", "generator"])
def test_an_iterator_of_split_ops_cuts_every_graph(once):
    def two_graphs(x):
        x = x.cumsum(0).sin()
        torch._dynamo.graph_break()
        return x.cumsum(0).cos()

    report = fxpasses.explain(two_graphs, options={"split_ops": once(["aten::cumsum"])})(torch.ones(4))
    assert [sum(partition.is_cut for partition in plan.partitions) for plan in report.plans] == [1, 1]
