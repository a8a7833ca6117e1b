"""Data flows one way through the stages, so imports do too. And the public names are the documented ones."""

import ast
import os
import re
from functools import cache
from pathlib import Path

import pytest

import fxpasses
from tests.processes import ROOT

CODEGEN_BASE = {"codegen.compat", "codegen.errors", "codegen.target", "codegen.ir"}
FOR_ALL = {"errors", "diagnostics", "compat", "ops", "graphs"}  # they warn, and explain what a version of torch lacks

# What each part may import besides itself. The modules that are not named here tie these parts together.
MAY_IMPORT = {
    "codegen": {"codegen"},
    "codegen.ir": {"codegen.compat", "codegen.errors"},
    "codegen.lower": CODEGEN_BASE,
    "codegen.templates": CODEGEN_BASE,
    "codegen.schedule": CODEGEN_BASE,
    "codegen.emit": CODEGEN_BASE,
    "codegen.compiler": CODEGEN_BASE | {"codegen.emit.prelude"},  # the helpers that kernels call
    "cache": {"errors"},
    "record": set(),
    "passes": {"errors"},
    "viz": {"errors", "record", "wording"},
    "partition": {"errors", "viz", "wording"},  # a plan draws itself in a notebook
    "frontend": {"errors", "cache", "partition"},
    "devices": {"errors", "codegen.compiler"} | CODEGEN_BASE,
    "runtime": {"errors", "cache", "counters", "progress", "options", "partition", "frontend", "codegen", "devices"},
}


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@cache
def modules():
    """Each module's syntax tree, by its name inside fxpasses. os.walk follows the links to codegen and viz."""
    package = ROOT / "fxpasses"
    files = [Path(at, name) for at, _, names in os.walk(package, followlinks=True) for name in names]
    trees = {}
    for file in sorted(file for file in files if file.suffix == ".py"):
        trees[".".join(file.relative_to(package).with_suffix("").parts)] = ast.parse(file.read_text("utf-8"))
    return trees


def imports(node):
    """The dotted names that running the code imports, at once or inside a function."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import would escape these tests"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def importers(*packages):
    return {name for name, tree in modules().items() if any(within(found, *packages) for found in imports(tree))}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    allowed = [f"fxpasses.{name}" for name in (part, *MAY_IMPORT[part], *FOR_ALL)]
    found = [(name, other) for name, tree in modules().items() if within(name, part) for other in imports(tree)]
    assert found
    assert not [(name, other) for name, other in found if within(other, "fxpasses") and not within(other, *allowed)]


def test_codegen_and_viz_are_imported_only_through_fxpasses():
    assert not importers("codegen", "viz")


def test_only_kernels_and_their_compiler_need_triton():
    assert importers("triton") == {
        "compat.triton_compiler",
        "compat.triton_interpreter",
        "compat.triton_parser",
        "codegen.emit.prelude",
    }


def test_only_lowering_knows_fx():
    knowing = {name for name in importers("torch.fx") if within(name, "codegen")}
    assert all(within(name, "codegen.lower", "codegen.compat", "codegen.__init__") for name in knowing), knowing


def test_viz_reads_plain_data():
    assert not [name for name in importers("torch") if within(name, "viz", "cache", "record")]


def test_nothing_of_inductor_is_used_but_its_settings():
    used = {found for tree in modules().values() for found in imports(tree) if within(found, "torch._inductor")}
    assert used <= {"torch._inductor.config"}


def test_private_apis_stay_in_compat_modules():
    def private(tree):
        attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        names = [name for name in (*imports(tree), *attributes) if not name.startswith("torch.ops.")]
        return [name for name in names if re.match(r"(torch|triton)(\.\w+)*\._(?!_)", name)]

    found = {name: private(tree) for name, tree in modules().items() if not within(name, "compat")}
    assert not {name: uses for name, uses in found.items() if uses}


def test_every_public_name_resolves():
    assert all(getattr(fxpasses, name).__name__ == name for name in fxpasses.__all__)
    assert sorted(fxpasses.__all__) == sorted(name for names in fxpasses._HOMES.values() for name in names)


API = ROOT / "docs/api.md"


@pytest.mark.skipif(not API.exists(), reason="there is no docs/api.md")
def test_the_api_page_has_every_public_name_and_no_other():
    text = API.read_text("utf-8")
    assert not [name for name in fxpasses.__all__ if not re.search(rf"`(fxpasses\.)?{name}\b", text)]
    submodules = {name.partition(".")[0] for name in modules()}
    assert set(re.findall(r"`fxpasses\.(\w+)", text)) <= {*fxpasses.__all__, *submodules, "__all__"}
