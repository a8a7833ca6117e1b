"""Data flows one way through the stages, so imports do too. And the public names are the documented ones."""

import ast
import importlib
import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

import networkx
import pytest

import fxpasses
from tests.processes import ROOT

FOR_ALL = {"errors", "diagnostics", "compat", "ops"}
CODEGEN_BASE = {"executable", "codegen.ir"}

# What each part may import besides itself and FOR_ALL.
#   frontend -> passes -> partition -> codegen -> executable -> runtime -> devices, and the compiler runs them in order
MAY_IMPORT = {
    "cache": set(),
    "graphs": set(),
    "viz": {"cache.files"},
    "executable": set(),
    "frontend": {"graphs", "cache", "executable"},
    # Masks are proved on the kernel IR.
    "passes": {"graphs", "codegen.ir", "codegen.lower", "executable.target", "cache.digests"},
    "partition": {"graphs", "viz"},  # a plan draws itself in a notebook
    "codegen": CODEGEN_BASE,
    "codegen.ir": {"executable"},
    "codegen.lower": CODEGEN_BASE,
    "codegen.templates": CODEGEN_BASE,
    "codegen.schedule": CODEGEN_BASE,
    "codegen.emit": CODEGEN_BASE,
    "runtime": {"executable", "devices", "cache"},
    "devices": {"executable", "cache"},
    "options": {"runtime.options", "codegen.templates"},
    "compiler": {*"frontend passes partition codegen executable runtime devices cache viz graphs options".split()},
    "standalone": {*"compiler frontend passes graphs partition executable runtime devices cache options".split()},
    "backend": {"compiler", "devices", "options", "partition", "standalone"},
    "cli": {"backend", "standalone", "compiler.report", "cache", "viz"},
}
LAYERS = ["errors", "diagnostics", "compat", "ops"]  # each of these imports only the earlier ones


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@cache
def modules():
    """Each module's syntax tree, by its name inside fxpasses. os.walk follows the links to codegen and viz."""
    package = ROOT / "fxpasses"
    files = [Path(at, name) for at, _, names in os.walk(package, followlinks=True) for name in names]
    trees = {}
    for file in sorted(file for file in files if file.suffix == ".py"):
        name = ".".join(file.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
        trees[name] = ast.parse(file.read_text("utf-8"))
    return trees


def imports(tree):
    """The dotted names that the code imports: at once, inside a function, or only for annotations."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(name):
    for found in imports(modules()[name]):
        if found.startswith("fxpasses."):
            inner = found.removeprefix("fxpasses.")
            yield inner if inner in modules() else inner.rpartition(".")[0] or "__init__"


def importers(*packages):
    return {name for name, tree in modules().items() if any(within(found, *packages) for found in imports(tree))}


def test_only_the_ways_in_lie_loose_and_every_folder_has_its_rule():
    loose = {path.stem for path in (ROOT / "fxpasses").glob("*.py")}
    assert loose == {"__init__", "__main__", "backend", "errors", "options"}
    assert {name.partition(".")[0] for name in modules()} <= {*MAY_IMPORT, *FOR_ALL, "__init__", "__main__"}


@pytest.mark.parametrize("part", [*LAYERS, *MAY_IMPORT])
def test_imports_point_one_way(part):
    allowed = LAYERS[: LAYERS.index(part)] if part in LAYERS else [*MAY_IMPORT[part], *FOR_ALL]
    inside = [name for name in modules() if within(name, part)]
    assert inside
    assert not [(name, other) for name in inside for other in our_imports(name) if not within(other, part, *allowed)]


def test_there_are_no_circles():
    graph = networkx.DiGraph((name, other) for name in modules() for other in our_imports(name))
    assert not [group for group in networkx.strongly_connected_components(graph) if len(group) > 1]


def test_tests_mirror_the_source():
    def packages(folder):
        return {path.parent.name for path in (ROOT / folder).glob("*/__init__.py")}

    tested = {name for name in packages("tests") if any((ROOT / "tests" / name).glob("test_*.py"))}
    assert tested == packages("fxpasses") | {"benchmarks", "models", "released", "reported"}


def test_codegen_and_viz_are_imported_only_through_fxpasses():
    assert not importers("codegen", "viz")


def test_only_kernels_and_their_compiler_need_triton():
    assert importers("triton") == {
        "devices.prelude",
        *(name for name in modules() if name.startswith("compat.triton_")),
    }


def test_in_the_code_generator_only_lowering_knows_fx():
    knowing = {name for name in importers("torch.fx") if within(name, "codegen")}
    assert all(within(name, "codegen.lower", "codegen.pipeline") for name in knowing), knowing


def test_the_runtime_knows_neither_fx_nor_dynamo_nor_sympy():
    graph = networkx.DiGraph((name, other) for name in modules() for other in our_imports(name))
    reached = networkx.descendants(graph, "runtime") | networkx.descendants(graph, "executable")
    assert not reached & importers("torch.fx", "torch._dynamo", "sympy")


def test_viz_reads_plain_data():
    assert not [name for name in importers("torch") if within(name, "viz", "cache", "diagnostics")]


def test_nothing_of_inductor_is_used_but_its_settings():
    used = {found for tree in modules().values() for found in imports(tree) if within(found, "torch._inductor")}
    assert used <= {"torch._inductor.config"}


def test_private_apis_stay_in_compat():
    def private(tree):
        attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        names = [name for name in (*imports(tree), *attributes) if not name.startswith("torch.ops.")]
        return [name for name in names if re.match(r"(torch|triton)(\.\w+)*\._(?!_)", name)]

    found = {name: private(tree) for name, tree in modules().items() if not within(name, "compat")}
    assert not {name: uses for name, uses in found.items() if uses}


def test_each_file_of_compat_says_what_it_needs_and_what_happens_without():
    for name in (name for name in modules() if name.startswith("compat.") and name != "compat.probing"):
        headings = re.findall(r"^([\w ]+): ", ast.get_docstring(modules()[name]).partition("\n\n")[2], re.MULTILINE)
        assert headings == ["Needs", "Why", "Versions", "Probe", "On failure"], name


def classes():
    found = ((name, node) for name, tree in modules().items() for node in tree.body)
    return [(name, node.name) for name, node in found if isinstance(node, ast.ClassDef)]


def test_no_two_classes_share_a_name():
    assert not [name for name, count in Counter(name for _, name in classes()).items() if count > 1]


def test_every_error_is_an_fxpasses_error():
    """Those with a leading underscore only end a search, and never leave their module."""
    public = [(module, name) for module, name in classes() if name[0] != "_" and not within(module, "compat")]
    found = [getattr(importlib.import_module(f"fxpasses.{module}"), name) for module, name in public]
    errors = {cls for cls in found if issubclass(cls, Exception) and not issubclass(cls, Warning)}
    assert len(errors) > 10 and all(issubclass(cls, fxpasses.FxpassesError) for cls in errors)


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
