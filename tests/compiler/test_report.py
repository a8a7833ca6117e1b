import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest
import torch

from fxpasses import passes, to_dot
from fxpasses.backend import explain
from fxpasses.compiler.dump import dump
from fxpasses.compiler.report import Report
from fxpasses.errors import OpNameError, OptionError
from fxpasses.partition.plan import Plan
from tests.viz.samples import NORM, PRODUCT, compiled, cut, decoder, hostile, needs_graphviz, towers

CALLS = []
CUT = {"split_ops": ["report_test::double"]}


@torch.library.custom_op("report_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.shape)
    return x * 2


double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, grad: double(grad))


def model(x):
    return double(x.sin() + 1).cos()


def test_a_report_gathers_its_graphs():
    forward, backward = compiled(decoder(2), "forward"), compiled(towers(3), "backward")
    report = Report((forward, backward))
    assert report.plans == [forward.plan, backward.plan]
    assert report.kernels == [NORM, PRODUCT]
    assert report.library_calls == ["aten::mm.default"] * 5
    assert [product.template for product in report.products] == ["decompose_k"] * 5
    assert report.seconds == {"partition": 0.5, "codegen": 1.0}


def test_the_text_groups_cuts_and_stays_short_for_a_deep_model():
    text = str(Report((compiled(decoder(80)),)))
    assert text.startswith("1 graph, 81 capturable partitions, 80 cuts, 2 distinct kernels, 81 library calls, 4.0 KiB")
    assert "cut: named ×80\n  mylib::attention is in split_ops\n    at model.py:7: attention(q, cache, out)" in text
    assert text.count("hint: Remove it from split_ops.") == 1
    assert len(text.splitlines()) < 25


def test_the_json_has_what_the_text_cuts_short():
    plan = Plan(tuple(cut(n, "mylib::log", source=f"model.py:{n}: log()") for n in range(30)))
    report = Report((compiled(decoder(2)), compiled(plan)))
    assert "and 19 more" in str(report)
    data = json.loads(report.to_json())
    assert (data["version"], data["partitions"], data["bytes_copied"]) == (1, 3, 4096)
    assert [(group["reason"], group["count"], len(group["sites"])) for group in data["cuts"]] == [("named", 32, 31)]
    assert data["kernels"][1] == {"name": "down", "template": "decompose_k", "ops": ["aten::mm.default"], "launches": 3}
    assert data["library_calls"] == {"aten::mm.default": 3}
    assert Plan.from_json(json.dumps(data["plans"][1])) == plan


def test_an_op_is_unused_only_if_no_graph_calls_it():
    first, second = replace(decoder(1), unused=("a::b", "a::c")), replace(decoder(1), unused=("a::c",))
    text = str(Report((compiled(first, "forward"), compiled(second, "backward"))))
    assert "a::c is named but never called" in text and "a::b" not in text


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in str(Report((hostile("\x1b[2J"),)))


@needs_graphviz
def test_dump_writes_the_plan_the_diagram_and_the_source(tmp_path):
    record = compiled(decoder(2))
    folder = dump(record, tmp_path / "new")
    assert folder == tmp_path / "new" / "graph_000_inference"
    assert Plan.from_json((folder / "plan.json").read_text()) == record.plan
    assert (folder / "kernels" / "rms_norm.py").read_text() == NORM.source
    assert (folder / "partitions" / "partition_2.txt").read_text() == record.code["partition_2"].listing
    assert {path.name for path in folder.glob("diagram.*")} == {"diagram.svg", "diagram.html"}


def test_dump_writes_dot_without_graphviz_and_keeps_names_inside_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    folder = dump(hostile("../../up"), tmp_path / "dump")
    written = {path.relative_to(folder).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {"plan.json", "plan.txt", "diagram.dot", "kernels/______up.py", "partitions/______up.txt"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="forks, to save importing torch again")
def test_processes_that_share_a_dump_dir_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        folders = list(pool.map(dump, [compiled(decoder(1))] * 20, [tmp_path] * 20))
    assert len(set(folders)) == 20


def test_dump_never_reuses_a_folder_after_an_earlier_one_is_deleted(tmp_path):
    (tmp_path / "graph_001_inference").mkdir()
    assert dump(compiled(towers(1)), tmp_path).name == "graph_002_inference"


def test_a_dump_dir_that_cannot_be_written_is_a_clear_error(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(OptionError, match="Cannot write to dump_dir"):
        dump(compiled(decoder(1)), tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def test_explain_calls_the_model_once_and_finds_the_cut():
    CALLS.clear()
    report = explain(model, options=CUT)(x=torch.ones(4))
    assert len(CALLS) == 1
    assert [p.capturable for p in report.plans[0].partitions] == [True, False, True]
    assert "double(x.sin() + 1)" in str(report)
    assert len(report.kernels) == 2


def test_explain_shows_the_backward_graph_without_running_it():
    CALLS.clear()
    x = torch.ones(4, requires_grad=True)
    assert [graph.kind for graph in explain(model, options=CUT)(x).graphs] == ["forward", "backward"]
    assert len(CALLS) == 1 and x.grad is None


def test_explain_says_when_there_are_several_graphs_or_none():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    assert "as 2 graphs" in str(explain(broken)(torch.ones(4)))
    assert "compiled no graph" in str(explain(lambda: 1)())


def test_explain_works_past_the_recompile_limits_and_keeps_sizes_static():
    run = explain(model, options=CUT, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        for size in (4, 4, 5, 6):
            assert run(torch.ones(size)).plans[0].inputs[0].shape == (size,)


def test_explain_leaves_the_users_own_compiled_function_as_it_was():
    shapes = []

    def backend(gm, inputs):
        shapes.append([tuple(x.shape) if isinstance(x, torch.Tensor) else "symbol" for x in inputs])
        return gm

    fast = torch.compile(model, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        fast(torch.ones(4))
        for size in (5, 6, 7):
            assert len(explain(model)(torch.ones(size)).graphs) == 1
        fast(torch.ones(4))
        assert len(shapes) == 1  # still cached
        fast(torch.ones(4, dtype=torch.float64))
    assert shapes == [[(4,)], [(4,)]]  # the limit was not used up, and no size turned dynamic


def test_explain_looks_through_torch_compile():
    layer = torch.nn.Sequential(torch.nn.ReLU())
    for wrapped in (torch.compile(layer, backend="eager"), torch.compile(model, backend="eager")):
        assert len(explain(wrapped)(torch.ones(4)).graphs) == 1


def test_explain_raises_our_errors_bare():
    with pytest.raises(OpNameError, match="report_test::double"):
        explain(model, options={"split_ops": ["report_test::doubel"]})(torch.ones(4))
    with pytest.raises(TypeError, match="a module or a function"):
        explain("model.pt2")


def test_the_dump_dir_option_writes_each_graph(tmp_path):
    report = explain(model, options={**CUT, "dump_dir": str(tmp_path)})(torch.ones(4, requires_grad=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph_000_forward", "graph_001_backward"]
    assert {path.read_text() for path in tmp_path.glob("*/kernels/*.py")} == {k.source for k in report.kernels}


def test_a_partition_of_views_is_not_counted_as_a_cut():
    report = explain(lambda x: x.t().sin().t(), options={"split_ops": ["aten::sin"]})(torch.ones(2, 3))
    (plan,), summary = report.plans, json.loads(report.to_json())
    assert [partition.is_cut for partition in plan.partitions] == [False, True, False]
    assert summary["graphs"][0]["cuts"] == 1 and [group["reason"] for group in summary["cuts"]] == ["named"]
    assert to_dot(report).source.count("shape=octagon") == 1


def test_dump_dir_shows_the_executable_the_host_routine_and_each_pass(tmp_path):
    with torch.no_grad():
        explain(model, options={**CUT, "dump_dir": tmp_path, "interpret": True, "cache": False})(torch.ones(4))
    (folder,) = tmp_path.iterdir()
    assert "captured partition_1\n  check x2 is float32[4]\n  run plan 1(" in (folder / "executable.txt").read_text()
    assert "stage2.launch()" in (folder / "host/replay.py").read_text()
    assert "stage2([x2, x3])" in (folder / "host/uncaptured.py").read_text()
    names = [each.__name__ for each in (*passes.BEFORE_TRACING, *passes.BEFORE_PARTITIONING)]
    assert [path.stem[3:] for path in sorted((folder / "passes").iterdir())] == names
    assert all("sin" in path.read_text() for path in (folder / "passes").iterdir())
