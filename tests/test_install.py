"""The package works once installed outside the checkout, beside a user's own viz.py and codegen.py."""

import os
import shutil
import sys
import sysconfig
import venv
import zipfile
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


torch.manual_seed(0)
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


def as_wheel(source, built_from="."):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, built_from, cwd=source)
    (wheel,) = source.glob("fxpasses-*.whl")
    return wheel


def as_sdist(source):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    return sdist


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add the source"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


def as_zip(source):
    """Whatever unpacks it in Python, as pip does, turns the symbolic links into small plain files."""
    as_git_url(source)
    run("git", "archive", "--format=zip", "--prefix=fxpasses-main/", "-o", "main.zip", "HEAD", cwd=source)
    return source / "main.zip"


def as_unpacked_zip(source):
    shutil.unpack_archive(as_zip(source), source)
    assert (source / "fxpasses-main/fxpasses/viz").is_file()
    return source / "fxpasses-main"


def install(tmp_path, *arguments):
    """Installs into a new environment, and returns a function that runs its programs in a user's folder."""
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

    run(python, "-m", "pip", "install", "--no-deps", *OFFLINE, *arguments, cwd=tmp_path, env=environment)
    assert all("fxpasses" in path.name or path.stem in ("borrowed", "__pycache__") for path in site.iterdir())

    project = tmp_path / "project"
    project.mkdir()
    for name in ("viz.py", "codegen.py"):
        (project / name).write_text('OWNER = "the user"\n')
    return lambda program, *rest: run(prefix / "bin" / program, *rest, cwd=project, env=environment)


@pytest.mark.parametrize("package", [lambda source: source, as_sdist, as_zip], ids=["tree", "sdist", "zip"])
def test_the_wheel_holds_every_file_and_no_other(package, source):
    folders = {"fxpasses": "fxpasses", "codegen": "fxpasses/codegen", "viz": "fxpasses/viz"}
    expected = set()
    for folder, installed in folders.items():
        (source / folder / "added").mkdir()
        (source / folder / "added/__init__.py").touch()
        for at, _, names in os.walk(source / folder):  # which does not follow the links
            expected |= {Path(installed, Path(at).relative_to(source / folder), name).as_posix() for name in names}
    with zipfile.ZipFile(as_wheel(source, package(source))) as wheel:
        assert sorted(name for name in wheel.namelist() if ".dist-info/" not in name) == sorted(expected)


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_installed_package(package, source, tmp_path):
    run_installed, project = install(tmp_path, package(source)), tmp_path / "project"
    shutil.rmtree(source)
    (project / "main.py").write_text(USER_PROGRAM)
    run_installed("python", "main.py")
    assert "mylib::attention" in (project / "plan.svg").read_text()
    assert "triton" in (project / "report.html").read_text()
    assert "explain" in run_installed("fxpasses", "--help")


def test_the_demo_runs_once_installed_from_a_zip(source, tmp_path):
    run_installed = install(tmp_path, as_zip(source))
    shutil.rmtree(source)
    assert "Matches eager" in run_installed("fxpasses", "demo", "--layers", 1, "-o", "plan.html")
    assert "triton" in (tmp_path / "project/plan.html").read_text()


@pytest.mark.parametrize("package", [lambda source: source, as_unpacked_zip], ids=["tree", "zip"])
def test_an_editable_install_uses_the_source_under_one_name(package, source, tmp_path):
    tree = package(source)
    run_installed = install(tmp_path, "--editable", tree)
    for name in ("codegen.ir.sizes", "viz.text"):
        found = run_installed("python", "-c", f"import fxpasses.{name} as module; print(module.__file__)")
        assert Path(found.strip()).samefile(tree / f"{name.replace('.', '/')}.py")
    alone = "from importlib.util import find_spec; assert not find_spec('codegen') and not find_spec('viz')"
    run_installed("python", "-I", "-c", alone)
