"""A picture is replaced whole or not at all."""

import os
import resource
import stat

import pytest

from fxpasses.viz import render
from tests.viz.samples import decoder


@pytest.fixture
def picture(tmp_path):
    path = tmp_path / "plan.dot"
    path.write_text("earlier")
    return path


def contents(folder):
    return {path.name: path.read_text("utf-8") for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["plan.dot", "new.dot"])
def test_a_write_that_fails_halfway_changes_nothing(picture, tmp_path, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=f"too large.*{name}"):
            render(decoder(1), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {"plan.dot": "earlier"}


def test_a_link_is_written_through_and_permissions_stay(picture, tmp_path):
    picture.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(picture, 1234, 1234)
    before, link = picture.stat(), tmp_path / "link.dot"
    link.symlink_to(picture.name)
    assert render(decoder(1), link) == link and link.is_symlink()
    assert contents(tmp_path).keys() == {"plan.dot", "link.dot"} and "digraph" in picture.read_text("utf-8")
    after = picture.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_a_new_file_has_the_usual_permissions_and_any_legal_name(picture, tmp_path):
    assert render(decoder(1), tmp_path / "new" / f"{'n' * 251}.dot").stat().st_mode == picture.stat().st_mode


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced(picture, tmp_path):
    picture.chmod(0o444)
    with pytest.raises(PermissionError, match="plan.dot"):
        render(decoder(1), picture)
    assert contents(tmp_path) == {"plan.dot": "earlier"}


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.dot")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        render(decoder(1), pipe)
        assert b"digraph" in reader.read() and stat.S_ISFIFO(pipe.stat().st_mode)
