"""A file that is cut short, altered or made to mislead gets an error of ours, and nothing of it runs."""

import io
import json
import os
import random
import signal
import subprocess
import sys
import warnings
import zipfile

import pytest
import torch

import fxpasses
from fxpasses import FormatError
from tests.conftest import Target
from tests.processes import ROOT
from tests.standalone.models import Decoder, tokens
from tests.standalone.support import as_of_another_release, compiled_decoder, members, rewrite


@pytest.fixture(scope="module")
def saved():
    torch.manual_seed(0)  # this runs before the tests are seeded
    fxpasses.save(compiled_decoder(Target("interpret"))[0], file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def path(saved, tmp_path):
    (path := tmp_path / "model.fxp").write_bytes(saved)
    return path


def test_cut_short_anywhere(saved):
    inner_ends = [i + 22 for i in range(len(saved) - 22) if saved.startswith(b"PK\x05\x06", i)]  # of zips in the zip
    for length in [0, 1, 30, 44, len(saved) - 1, *inner_ends, *range(45, len(saved), len(saved) // 60)]:
        with pytest.raises(FormatError, match="cut short"):
            fxpasses.load(io.BytesIO(saved[:length]))


def flipped(data, position):
    return io.BytesIO(data[:position] + bytes([data[position] ^ 0x21]) + data[position + 1 :])


def test_a_flipped_byte_in_each_part(saved):
    draw, before = random.Random(0), fxpasses.stats()
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        parts = [info for info in archive.infolist() if info.file_size]
    assert {info.filename.rpartition(".")[2] for info in parts} == {"json", "zip", "safetensors", "sha256"}
    for info in parts:
        start = info.header_offset + 30 + len(info.filename)
        for offset in 0, info.file_size - 1, draw.randrange(info.file_size):
            with pytest.raises(FormatError, match="damaged or altered"):
                fxpasses.load(flipped(saved, start + offset))
    assert fxpasses.stats() == before


def test_a_flipped_byte_in_the_zips_own_records_is_an_error_or_harmless(saved):
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        headers = [info.header_offset + i for info in archive.infolist()[:3] for i in range(30)]
        directory = random.Random(0).sample(range(archive.start_dir, len(saved) - 22), 150)
    expected, errors = fxpasses.load(io.BytesIO(saved)).state_dict(), 0
    for position in *headers, *directory, *range(len(saved) - 22, len(saved)):
        try:
            torch.testing.assert_close(fxpasses.load(flipped(saved, position)).state_dict(), expected, atol=0, rtol=0)
        except FormatError:
            errors += 1
    assert errors > 50


def test_a_part_that_was_replaced_or_removed(path):
    parts = members(path)
    for name in list(parts)[1:]:
        for content in parts[name][::-1], parts[name] + b" ", None:
            with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                for member, data in (parts | {name: content}).items():
                    if data is not None:
                        archive.writestr(member, data)
            with pytest.raises(FormatError, match="altered"):
                fxpasses.load(file)


def test_a_newer_format_and_other_files(path):
    rewrite(path, lambda manifest, parts: manifest.update(version=2, interface=None))
    with pytest.raises(FormatError, match="version 2 of the format, which is newer.*Upgrade"):
        fxpasses.load(path)
    torch.export.save(torch.export.export(Decoder(), (tokens(2),)), other := path.with_suffix(".pt2"))
    path.write_text("Some other file, of more than a few bytes in length.")
    for file in path, other:
        with pytest.raises(FormatError, match="is not a file from fxpasses.save"):
            fxpasses.load(file)


def test_an_op_that_is_missing_or_has_changed(path):
    (name, schema), *_ = json.loads(members(path)["manifest.json"])["ops"].items()
    rewrite(path, lambda manifest, parts: manifest["builds"][0].update(ops={name: schema.replace("(a!)", "")}))
    with pytest.raises(fxpasses.OpNameError, match="which is now"):
        fxpasses.load(path)
    rewrite(path, lambda manifest, parts: manifest["builds"][0].update(ops={"absent::op.default": ""}))
    with pytest.raises(fxpasses.OpNameError, match="custom op absent::op, which is not registered"):
        fxpasses.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it["interface"]["weights"][0].update(sizes=[1 << 40, 16]),
        lambda it: it["interface"]["weights"][0].update(strides=[1 << 40, 1]),
        lambda it: it["interface"]["weights"][0].update(sizes=[-32, 16]),
        lambda it: it["interface"]["weights"][0].update(sizes=["9**9**9", 16]),
        lambda it: it["interface"]["weights"][0].update(dtype="load"),
        lambda it: it["interface"]["operands"][0].update(dtype="int32"),
        lambda it: it["interface"]["operands"][0].update(sizes=["__import__('os').getpid()"]),
        lambda it: it["interface"]["dimensions"][0].update(scale=0),
        lambda it: it["interface"]["dimensions"][0].update(operand=7),
        lambda it: it["interface"]["weights"].pop(),
        lambda it: it["builds"][0].update(binaries="../../etc/passwd"),
        lambda it: it["builds"][0]["cases"][0].update(executable="/etc/passwd"),
        lambda it: it["builds"].clear(),
        lambda it: it["options"].update(dump_dir="elsewhere"),
        lambda it: it.update(graph=[]),
        lambda it: it.update(weights=[]),
        lambda it: it.update(version="1"),
    ],
)
def test_a_manifest_that_misleads(path, change):
    rewrite(path, lambda manifest, parts: change(manifest))
    before = fxpasses.stats()
    with pytest.raises(FormatError):
        fxpasses.load(path)(tokens(4).to(torch.int32 if b"int32" in members(path)["manifest.json"] else torch.int64))
    assert fxpasses.stats() == before and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"expr_str":"', '"expr_str":"open(%r, \'w\').close() or '),
        ('"expr_str":"Symbol(', '"expr_str":"Add(\\"open(%r, \'w\')\\", '),
        ('"name":"tokens"', '"name":"tokens=open(%r, \'w\')"'),
        ('"target":"torch.ops.aten.tanh.default"', '"target":"torch.os.system","x":"%r"'),
        ('"guards_code":[]', '"guards_code":["open(%r, \'w\')"]'),
    ],
)
def test_no_text_of_the_graph_is_run(path, old, new):
    def change(manifest, parts):
        assert old.encode() in parts[manifest["graph"]]
        parts[manifest["graph"]] = parts[manifest["graph"]].replace(old.encode(), (new % str(marker)).encode())
        as_of_another_release(manifest)

    marker = path.with_name("marker")
    rewrite(path, change)
    with warnings.catch_warnings(), pytest.raises(FormatError, match="graph cannot be read: it holds"):
        warnings.simplefilter("ignore", fxpasses.FxpassesWarning)
        fxpasses.load(path)
    assert not marker.exists()


WRITER = """
import os, signal, sys, fxpasses, tests.standalone.ops
from fxpasses.standalone.archive import Parts

model, write = fxpasses.load(sys.argv[1]), Parts._write

def write_and_die(self, name, content):
    write(self, name, content)
    self.archive.fp.flush()
    if name.endswith(".safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)

Parts._write = write_and_die
fxpasses.save(model, sys.argv[1])
"""


@pytest.mark.slow
def test_a_writer_that_is_killed_leaves_the_old_file(path, saved):
    done = subprocess.run([sys.executable, "-c", WRITER, path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert path.read_bytes() == saved
    (draft,) = path.parent.glob(".*.part")
    with pytest.raises(FormatError, match="cut short"):
        fxpasses.load(draft)
