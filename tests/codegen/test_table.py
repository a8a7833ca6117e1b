"""The lookup table: what it reads, what it refuses, how it writes, and what it pins."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxpasses
from fxpasses import LookupTableError
from fxpasses.codegen.templates import Entry, LookupTable
from tests.processes import ROOT, run_python

# Users keep their tables, so this file must open, and mean the same, in every release. Never regenerate it.
VERSION_1 = Path(__file__).with_name("lookup_table_v1.json")
TEXT = VERSION_1.read_text(encoding="utf-8")
KEY = "mm float32 a=4x160/160,1 b=160x24/24,1 fused=tanh"
ATEN = Entry("aten", {})


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(VERSION_1, tmp_path / "table.json"))


def product_with(path, rows=4, **options):
    explain = fxpasses.explain(lambda a, b: (a @ b).tanh(), options={"interpret": True, "lookup_table": path} | options)
    (product,) = explain(torch.randn(rows, 160), torch.randn(160, 24)).products
    return product


def test_a_version_1_table_pins_a_choice_with_no_timing(path):
    timed = fxpasses.stats().candidates_timed
    product = product_with(path, autotune=True)
    assert (product.template, product.parameters["k_split"], product.origin) == ("decompose_k", 5, "table")
    assert fxpasses.stats().candidates_timed == timed
    assert path.read_text() == TEXT


def test_a_miss_uses_the_heuristic_and_writes_nothing(path):
    assert product_with(path, rows=5).origin == "heuristic"
    assert product_with(path.with_name("absent.json")).origin == "heuristic"
    assert list(path.parent.iterdir()) == [path] and path.read_text() == TEXT


def test_another_cards_entry_is_a_miss(path):
    path.write_text(TEXT.replace('"interpreter"', '"another card"'))
    assert product_with(path).origin == "heuristic"


def test_the_templates_option_outranks_an_entry(path):
    product = product_with(path, templates=["tiled"])
    assert (product.template, product.origin) == ("tiled", "heuristic")


def test_an_entry_that_cannot_be_built_is_named(path):
    path.write_text(TEXT.replace('"block_k": 16', '"block_k": 4'))
    with pytest.raises(LookupTableError, match=f"table.json.*{KEY}.*at least 16"):
        product_with(path)


def _reversed(value):
    return {key: _reversed(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "tabs": TEXT.replace("  ", "\t").encode(),
    "one line in another order": json.dumps(_reversed(json.loads(TEXT))).encode(),
    "floats": TEXT.replace(": 16,", ": 16.0,").replace('"version": 1', '"version": 1.0').encode(),
    "spaces in a key": TEXT.replace(KEY, f" {KEY.replace(' ', '  ')} ").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_an_editors_file_reads_the_same(path, how):
    path.write_bytes(SAVED[how])
    assert LookupTable(path).cards == LookupTable(VERSION_1).cards


MALFORMED = {
    "newer": (TEXT.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
    "no version": (TEXT.replace('"version"', '"edition"'), '"version": 1'),
    "a list": ("[]", '"version": 1'),
    "cut short": (TEXT[:200], "line 7, column"),
    "trailing comma": (TEXT.replace('"warps": 4', '"warps": 4,'), "line 2[34], column"),
    "card": ('{"version": 1, "cards": {"H100": []}}', "card 'H100'"),
    "no template": (TEXT.replace('"template": "decompose_k",', ""), f'{KEY}.*"template"'),
    "template": (TEXT.replace('"decompose_k"', '"split_k"'), f"{KEY}.*no template 'split_k'"),
    "parameter": (TEXT.replace('"k_split"', '"alpha"'), f"{KEY}.*no parameter 'alpha'"),
    "text for a number": (TEXT.replace('"k_split": 5', '"k_split": "5"'), f"{KEY}.*k_split.*whole number"),
    "nan": (TEXT.replace('"k_split": 5', '"k_split": NaN'), f"{KEY}.*k_split.*whole number"),
    "zero": (TEXT.replace('"k_split": 5', '"k_split": 0'), f"{KEY}.*k_split.*at least 1"),
    "no power of two": (TEXT.replace('"block_n": 32', '"block_n": 24'), f"{KEY}.*power of two"),
    "repeat": (TEXT.replace('"swap": 0', '"k_split": 6'), "'k_split' is given twice"),
    "latin-1": (TEXT.replace("HBM3", "\xe9"), "not UTF-8"),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_table_is_named_and_never_overwritten(path, fault):
    text, message = MALFORMED[fault]
    opened_before = LookupTable(path)
    path.write_bytes(text.encode("latin-1"))
    for use in (lambda: LookupTable(path), lambda: opened_before.record("card", "key", ATEN)):
        with pytest.raises(LookupTableError, match=f"table.json.*{message}"):
            use()
    assert path.read_bytes() == text.encode("latin-1")


def test_a_folder_is_no_table(tmp_path):
    with pytest.raises(LookupTableError, match="cannot be read"):
        product_with(tmp_path)


def test_recording_keeps_what_was_there_and_sorts(path):
    path.write_text(json.dumps(_reversed(json.loads(TEXT)) | {"comment": "für die H100"}))
    path.chmod(0o640)
    link = path.with_name("link.json")
    link.symlink_to(path)
    LookupTable(link).record("interpreter", "bmm", ATEN)
    expected = json.loads(TEXT) | {"comment": "für die H100"}
    expected["cards"]["interpreter"]["bmm"] = {"template": "aten"}
    assert path.read_text("utf-8") == json.dumps(expected, indent=2, sort_keys=True, ensure_ascii=False) + "\n"
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_recording_replaces_an_entry_however_its_key_is_spaced(path):
    path.write_bytes(SAVED["spaces in a key"])
    LookupTable(path).record("interpreter", KEY, ATEN)
    assert LookupTable(path).cards["interpreter"] == {KEY: ATEN}


def test_recording_finds_a_card_however_its_name_is_spaced(path):
    for key in "ab":
        LookupTable(path).record("My  card", key, Entry("aten", {}))
    assert all(LookupTable(path).get("My card", key) == Entry("aten", {}) for key in "ab")


def test_a_failed_write_leaves_the_table_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LookupTableError, match="table.json.*No space left"):
        LookupTable(path).record("card", "key", ATEN)
    assert path.read_text() == TEXT


RECORD = """
import sys
from fxpasses.codegen.templates import Entry, LookupTable

table = LookupTable(sys.argv[1])
print(flush=True)
sys.stdin.read()
for i in range(60):
    table.record("card", f"{sys.argv[2]} {i}", Entry("aten", {}))
"""


@pytest.mark.slow
def test_two_processes_lose_none_of_each_others_entries(tmp_path):
    path, pipes = tmp_path / "new" / "table.json", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", RECORD, path, name], cwd=ROOT, **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        LookupTable(path)  # raises if a reader can see half a file
    assert [writer.returncode for writer in writers] == [0, 0]
    assert set(LookupTable(path).cards["card"]) == {f"{name} {i}" for name in "ab" for i in range(60)}


TUNE = """
import json, sys, torch, fxpasses

torch.manual_seed(0)
device, path = sys.argv[1:]
options = {"interpret": device == "cpu", "autotune": True, "lookup_table": path, "cache": False}
explain = fxpasses.explain(lambda a, b, c: (a @ b).tanh() @ c, options=options)
report = explain(*(torch.randn(shape, device=device) for shape in [(4, 160), (160, 24), (24, 1)]))
code = [kernel.source for kernel in report.kernels] + report.library_calls
print(json.dumps([code, [product.origin for product in report.products], fxpasses.stats().candidates_timed]))
"""


@pytest.mark.slow
def test_a_table_gives_another_process_the_same_kernels(kernel_target, tmp_path):
    first, second = (json.loads(run_python("-c", TUNE, kernel_target.device, tmp_path / "t.json")) for _ in range(2))
    assert first[1] == ["autotune"] * 2 and first[2] > 0
    assert second == [first[0], ["table"] * 2, 0]
