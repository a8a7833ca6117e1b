"""The package works once installed outside the checkout, beside a user's own viz.py and codegen.py."""

import os
import shutil
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from tests.processes import ROOT, run

pytestmark = pytest.mark.slow

SOURCES = ["pyproject.toml", "README.md", "fxpasses", "codegen", "viz"]
# With a setuptools that builds wheels by itself, nothing is downloaded.
OFFLINE = ["--no-build-isolation", "--no-index"] if Version(version("setuptools")) >= Version("70.1") else []

USER_PROGRAM = """
import sys
from pathlib import Path

import torch

import codegen
import viz


@torch.library.custom_op("mylib::attention", mutates_args=())
def attention(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


attention.register_fake(torch.empty_like)


def model(x):
    return torch.ops.mylib.attention(x.sin() + 1).cos() * 2


x, options = torch.randn(4, 8), {"split_ops": ["mylib::attention"]}
assert "fxpasses" not in sys.modules  # the entry point must find the backend
torch.testing.assert_close(torch.compile(model, backend="fxpasses", options=options)(x), model(x))

import fxpasses

assert Path(fxpasses.__file__).is_relative_to(sys.prefix), fxpasses.__file__
assert Path(fxpasses.__file__).with_name("py.typed").exists()

split = fxpasses.apply_partition_pass(torch.fx.symbolic_trace(model), ["mylib::attention"])
assert [partition.capturable for partition in split.plan.partitions] == [True, False, True]
torch.testing.assert_close(split(x), model(x))
fxpasses.render(split, "plan.svg")

report = fxpasses.explain(model, options=options | {"interpret": True})(x)
assert len(report.plans) == 1 and len(report.kernels) == 2 and not report.library_calls
fxpasses.render(report, "report.html")  # needs the package's data files
print(fxpasses.stats())
assert viz.OWNER == codegen.OWNER == "the user"
"""


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that a build neither leaves files in the checkout nor finds stale ones there."""
    copy = tmp_path / "source"
    copy.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, ".", cwd=source)
    (wheel,) = source.glob("fxpasses-*.whl")
    return wheel


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add the source"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_installed_package(package, source, tmp_path):
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())

    # Borrow torch and the other dependencies from this environment, and leave its own fxpasses behind.
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "fxpasses" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")

    run(python, "-m", "pip", "install", "--no-deps", *OFFLINE, package(source), cwd=tmp_path, env=environment)
    shutil.rmtree(source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"fxpasses", "borrowed.pth"}

    project = tmp_path / "project"
    project.mkdir()
    for name in ("viz.py", "codegen.py"):
        (project / name).write_text('OWNER = "the user"\n')
    (project / "main.py").write_text(USER_PROGRAM)
    run(python, "main.py", cwd=project, env=environment)
    assert "mylib::attention" in (project / "plan.svg").read_text()
    assert "triton" in (project / "report.html").read_text()
    assert "explain" in run(prefix / "bin" / "fxpasses", "--help", cwd=project, env=environment)
