import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import fxpasses
from fxpasses.cli import main
from tests.viz.samples import needs_graphviz, svg_texts

ROOT = Path(__file__).parents[2]
LIBRARY = """
import torch

print("importing")


@torch.library.custom_op("cli_test::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shift.register_fake(torch.empty_like)
shift.register_autograd(lambda ctx, grad: grad)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, x, scale=2):
        return shift(x * self.weight).sin() * scale


def build():
    return Model(), (torch.ones(4),)


def with_keywords():
    return Model(), [torch.ones(4)], {"scale": 3}


def exported():
    return torch.export.export(*build())


def no_inputs():
    return Model()


def fails():
    raise KeyError("checkpoint")
"""
CUT = ["--split-op", "cli_test::shift"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with a module, a model exported from it, and files that are no exported programs."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "cli_library.py").write_text(LIBRARY)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        program = __import__("cli_library").exported()
    torch.export.save(program, folder / "model.pt2")
    program.example_inputs = None
    torch.export.save(program, folder / "no_inputs.pt2")
    torch.save({"weight": torch.ones(4)}, folder / "weights.pt")
    (folder / "notes.txt").write_text("not a model")
    # As if its op came from a module that was never imported.
    with zipfile.ZipFile(folder / "model.pt2") as source, zipfile.ZipFile(folder / "foreign.pt2", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"ops.cli_test", b"ops.absent_lib"))
    return folder


@pytest.fixture
def cli(project, monkeypatch, capfd):
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def run(*argv):
        capfd.readouterr()
        return main(list(map(str, argv))), *capfd.readouterr()

    return run


@needs_graphviz
def test_explain_reports_and_draws_an_exported_file(cli, tmp_path):
    status, out, _ = cli("explain", "model.pt2", "--import", "cli_library", *CUT, "-o", tmp_path / "plan.html")
    assert status == 0
    assert out.startswith("1 graph, 2 capturable partitions, 1 cut")
    assert "shift(x * self.weight)" in out  # the user's line, not one of the code that export generated
    assert "@triton.jit" in (tmp_path / "plan.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("target", ["cli_library:build", "cli_library.py:with_keywords", "cli_library:exported"])
def test_explain_takes_a_function(cli, target):
    status, out, _ = cli("explain", target, *CUT, "--json")
    assert (status, json.loads(out)["partitions"]) == (0, 2)


def test_what_the_users_code_prints_stays_out_of_the_json(cli, tmp_path):
    (tmp_path / "cli_noisy.py").write_text("print('hello')")
    _, out, err = cli("explain", "cli_library:build", "--import", tmp_path / "cli_noisy.py", "--json")
    assert json.loads(out)["partitions"] == 1 and "hello" in err


def test_train_adds_the_backward_graph_and_options_reach_the_backend(cli):
    _, out, _ = cli("explain", "cli_library:build", "--train", "--json", "--option", 'split_ops=["cli_test::shift"]')
    assert [(graph["kind"], graph["cuts"]) for graph in json.loads(out)["graphs"]] == [("forward", 1), ("backward", 0)]


def test_profile_adds_the_times(cli):
    _, out, _ = cli("explain", "cli_library:build", *CUT, "--profile", "--json")
    rows = json.loads(out)["profile"]["rows"]
    assert [row["name"] for row in rows if row["kind"] == "cut" and row["host_us"] > 0] == ["cli_test::shift"]
    assert "profile" not in json.loads(cli("explain", "cli_library:build", *CUT, "--json")[1])


def test_max_partitions_fails_only_above_the_limit_and_still_reports(cli, tmp_path):
    assert cli("explain", "cli_library:build", *CUT, "--max-partitions", 2)[0] == 0
    status, out, err = cli("explain", "cli_library:build", *CUT, "--max-partitions", 1, "-o", tmp_path / "plan.dot")
    assert status == 1 and "2 capturable partitions, but --max-partitions is 1" in err
    assert "cli_test::shift" in out and (tmp_path / "plan.dot").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.pt2"], "No such file: missing.pt2"),
        (["notes.txt"], "notes.txt is not an exported program"),
        (["weights.pt"], "weights.pt is not an exported program"),
        (["foreign.pt2"], "absent_lib.shift"),
        (["no_inputs.pt2"], "holds no example inputs"),
        (["model.pt2", "--split-op", "cli_test::shfit"], "cli_test::shift"),
        (["model.pt2", "--import", "cli_absent"], "Cannot import cli_absent"),
        (["model.pt2", "-o", "plan.jpg"], "End the name with one of"),
        (["model.pt2", "--option", "interpret"], "KEY=VALUE"),
        (["model.pt2", "--option", "split_ops=[]", *CUT], "not with both"),
        (["nope/cli_library.py:build"], "No such file: nope/cli_library.py"),
        (["model.pt2", "--import", "nope/cli_library.py"], "No such file: nope/cli_library.py"),
        (["cli_library:absent"], "cli_library has no function 'absent'"),
        (["cli_library:no_inputs"], "must return (model, args)"),
        (["cli_library:fails"], "KeyError: 'checkpoint'"),
    ],
)
def test_bad_input_is_one_line_and_status_two(cli, argv, message):
    status, out, err = cli("explain", *argv)
    assert (status, out) == (2, "")
    assert err.startswith("fxpasses: error: ") and message in err and err.count("\n") == 1


def test_traceback_shows_where_the_users_code_failed(cli):
    status, _, err = cli("explain", "cli_library:fails", "--traceback")
    assert status == 2 and 'raise KeyError("checkpoint")' in err


# Says where it is each time that it runs.
SCRIPT = """
from __future__ import annotations

import dataclasses
import pickle

import torch

print("ran", __file__)


@dataclasses.dataclass
class Config:
    scale: int = 2


def model(x):
    return torch.sin(x) * Config.scale


def build():
    assert pickle.loads(pickle.dumps(Config())) == Config()
    return model, (torch.ones(4),)
"""


@pytest.fixture
def write(cli, tmp_path, monkeypatch):
    """Writes the user's files into an empty current folder, and forgets their modules afterwards."""
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)

    def write(name, text=SCRIPT):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


def files_run(cli, *argv):
    status, out, err = cli("explain", *argv)
    assert status == 0 and out.startswith("1 graph, 1 capturable partition"), err
    return [Path(line[4:]).relative_to(Path.cwd()).as_posix() for line in err.splitlines() if line.startswith("ran ")]


@pytest.mark.parametrize("stem", ["net", "json", "torch", "colorsys", "time", "my.model", "my-model", "__main__"])
def test_a_path_loads_that_file_once_and_hides_no_other_module(cli, write, monkeypatch, stem):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)  # a standard module that is yet to be imported
    before, path = dict(sys.modules), f"sub/{stem}.py"
    write(path)
    write(f"{stem}.py", "raise AssertionError('the wrong file')")
    assert files_run(cli, f"{path}:build", "--import", path, "--import", Path(path).resolve()) == [path]
    assert not [name for name, module in before.items() if sys.modules[name] is not module]
    assert hasattr(__import__("colorsys"), "rgb_to_hsv")


def test_files_of_one_name_stay_apart(cli, write):
    for name in ("a/net.py", "b/net.py", "a/net/__init__.py", "c/net.py"):
        write(name)
    ran = files_run(cli, "c/net.py:build", "--import", "a/net.py", "--import", "b/net.py")
    assert ran == ["a/net.py", "b/net.py", "c/net.py"]


@pytest.mark.parametrize(
    "argv",
    [
        ["pkg/user.py:build", "--import", "pkg/net.py"],
        ["pkg/net.py:build", "--import", "pkg/user.py"],
        ["pkg.relative:build", "--import", "pkg/net.py"],
        ["pkg.net:build", "--import", "pkg/net.py"],
        ["pkg/net.py:build", "--import", "pkg.net"],
        ["link.py:build", "--import", "pkg/net.py"],
        ["pkg/user.py:build", "--import", "link.py"],
    ],
    ids=" ".join,
)
def test_a_file_runs_once_however_it_is_reached(cli, write, argv):
    write("pkg/net.py")
    write("pkg/user.py", "from net import build")
    write("pkg/relative.py", "from .net import build")
    Path("link.py").symlink_to("pkg/net.py")
    assert files_run(cli, *argv) == ["pkg/net.py"]


def test_siblings_come_before_the_rest_of_the_path(cli, write, monkeypatch):
    write("sub/user.py", "from net import build")
    write("sub/net.py")
    write("other/net.py")
    for folder in ("sub", "other"):
        monkeypatch.syspath_prepend(Path(folder).resolve())
    assert files_run(cli, "sub/user.py:build") == ["sub/net.py"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("sys.exit()", "called sys.exit()"),
        ("sys.exit(1)", "called sys.exit(1)"),
        ("sys.exit('no\\ncheckpoint')", "called sys.exit('no\\ncheckpoint')"),
        ("raise BaseException('cancelled')", "BaseException: cancelled"),
    ],
)
@pytest.mark.parametrize(
    "place",
    [
        "{}",
        "def build():\n    {}",
        "def model(x):\n    x = x.sin()\n    {}",
    ],
    ids=["module", "function", "model"],
)
def test_an_exit_in_the_users_code_is_an_error(cli, write, place, statement, message):
    write("net.py", f"{SCRIPT}\nimport sys\n{place.format(statement)}")
    status, out, err = cli("explain", "net.py:build", "--max-partitions", 0)
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("fxpasses: error: ") and message in err


def test_a_graph_that_runs_eagerly_fails_max_partitions(cli, write):
    step = "def step(x):\n    x.data = x * 2\n    return x.sin()"
    write("net.py", f"import torch\n{step}\ndef build():\n    return step, (torch.ones(4),)")
    status, _, err = cli("explain", "net.py:build", "--max-partitions", 5)
    assert status == 1 and "ran eagerly (moved_storage)" in err


def test_an_interrupt_still_stops_the_command(cli, write):
    write("net.py", "raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        cli("explain", "net.py:build")


def test_cache_info_and_clear(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("FXPASSES_CACHE_DIR", str(tmp_path))
    for action in ("info", "clear"):
        status, out, _ = cli("cache", action)
        assert status == 0 and str(tmp_path) in out and "0 B" in out


@pytest.mark.slow
@needs_graphviz
def test_the_demo_matches_eager_and_draws(cli, tmp_path):
    status, out, err = cli("demo", "--layers", 3, "-o", tmp_path / "demo.svg")
    assert status == 0, err
    assert "4 capturable partitions" in out and "Matches eager" in out
    assert {"fxpasses_demo::attention", "×2"} <= set(svg_texts(tmp_path / "demo.svg"))


@pytest.mark.parametrize(("argv", "status"), [(["--help"], 0), (["cache", "info"], 0), (["explain", "missing.pt2"], 2)])
def test_quick_answers_do_not_import_torch(argv, status):
    command = [sys.executable, "-X", "importtime", "-m", "fxpasses", *argv]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "fxpasses.cli" in imported and "torch" not in imported


def test_compile_writes_a_file_that_loads_and_is_drawn(cli, tmp_path):
    path, model = tmp_path / "model.fxp", __import__("cli_library").Model()
    status, out, err = cli("compile", "model.pt2", "-o", path, *CUT, "--option", "interpret=true", "--no-weights")
    assert status == 0 and out.startswith("2 capturable partitions"), err
    torch.testing.assert_close(fxpasses.load(path, weights=model)(x := torch.randn(4)), model(x))
    status, out, _ = cli("explain", path, "-o", tmp_path / "plan.dot", "--max-partitions", 1)
    assert status == 1 and "2 distinct kernels" in out and "cli_test::shift" in (tmp_path / "plan.dot").read_text()
    for argv, message in [
        (["explain", path, *CUT], "compiled already"),
        (["explain", path, "--profile"], "holds no inputs"),
        (["compile", path, "-o", tmp_path / "other.fxp"], "compiled already"),
        (["compile", "model.pt2", "-o", "model.pt2"], "would replace model.pt2"),
        (["compile", "model.pt2", "-o", path, "--target", "h100"], "sm_90"),
        (["compile", "foreign.pt2", "-o", path], "--import"),
    ]:
        status, _, err = cli(*argv)
        assert status == 2 and message in err
    path.write_bytes(path.read_bytes()[:-99])
    assert "cut short" in cli("explain", path)[2]


def test_compile_takes_a_function_and_a_target(cli, tmp_path):
    assert cli("compile", "cli_library:with_keywords", *CUT, "-o", tmp_path / "model.fxp", "--target", "sm_90")[0] == 0
    assert "cuda:0" in cli("explain", tmp_path / "model.fxp")[1]
