import errno
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from fxpasses.cache import digests
from fxpasses.cache import store as cache
from fxpasses.errors import FxpassesWarning, OptionError

# The package's own __init__ may import torch, which these processes neither need nor can wait for.
PRELUDE = f"""
import sys, types
sys.modules["torch"] = None
sys.modules["fxpasses"] = types.ModuleType("fxpasses")
sys.modules["fxpasses"].__path__ = [{str(Path(cache.__file__).parents[1])!r}]
from fxpasses.cache import store as cache
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXPASSES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FXPASSES_CACHE", raising=False)
    monkeypatch.delenv("FXPASSES_CACHE_LIMIT_MB", raising=False)
    return tmp_path / "cache"


def test_entries_come_back_and_are_private(folder):
    store = cache.open_store()
    store.put("../a key", b"one")
    store.put("empty", b"")
    assert [cache.open_store().get(key) for key in ("../a key", "empty", "absent")] == [b"one", b"", None]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))
    assert (cache.info().path, cache.info().entries, cache.info().limit) == (folder, 2, 2048 << 20)


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b"", lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_a_miss_and_can_be_rewritten(folder, damage):
    store = cache.open_store()
    store.put("key", b"data")
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert store.get("key") is None
    store.put("key", b"data")
    assert store.get("key") == b"data"


def test_another_format_is_a_miss(folder, monkeypatch):
    cache.open_store().put("key", b"data")
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert cache.open_store().get("key") is None


def test_the_least_recently_used_entries_go_first(folder):
    store = cache.DiskStore(folder, limit=10_000)
    for i in range(30):
        store.put(f"key {i}", bytes(1000))
        for file in folder.iterdir():  # file times are coarse, so age them by hand
            os.utime(file, (0, file.stat().st_mtime - 10))
        assert store.get("key 0") is not None and cache.info().bytes <= 10_000
    store.put("too large", bytes(20_000))
    assert [store.get(key) is not None for key in ("key 1", "key 29", "too large")] == [False, True, False]


def test_an_abandoned_write_is_swept_up(folder):
    store = cache.open_store()
    old, fresh = (folder / f"{digit * 64}.abc.fxp-part" for digit in "01")
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    store.put("key", b"data")
    assert fresh.exists() and not old.exists()


def test_clear_leaves_other_files(folder):
    cache.open_store().put("key", b"data")
    (folder / "notes.fxp").write_text("mine")
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.fxp"] and cache.info().bytes == 0


def test_the_environment_chooses(folder, monkeypatch):
    monkeypatch.delenv("FXPASSES_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert cache.info().path == folder / "fxpasses"
    monkeypatch.setenv("FXPASSES_CACHE", "0")
    assert cache.open_store() is None and not folder.exists()
    monkeypatch.setenv("FXPASSES_CACHE_LIMIT_MB", "lots")
    with pytest.raises(OptionError, match="FXPASSES_CACHE_LIMIT_MB is 'lots'"):
        cache.info()


def warnings_from(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [action(), action()] == [None, None]
    assert all(warning.category is FxpassesWarning for warning in caught)
    return [str(warning.message) for warning in caught]


def test_a_folder_that_others_can_write_is_refused(folder):
    folder.mkdir()
    folder.chmod(0o777)
    (message,) = warnings_from(cache.open_store)
    assert "other users can write" in message


def test_a_folder_that_cannot_be_made_warns_once(folder):
    folder.write_text("a file")
    (message,) = warnings_from(cache.open_store)
    assert "cannot be created" in message


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_warns_once_and_still_serves(folder, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    store = cache.open_store()
    store.put("old", b"data")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    (message,) = warnings_from(lambda: store.put("new", b"data"))
    assert os.strerror(code) in message
    assert store.get("old") == b"data" and len(list(folder.iterdir())) == 1


def test_eight_processes_with_one_killed(folder):
    work = """
import os, signal, warnings
warnings.simplefilter("error")
store = cache.DiskStore(cache.open_store().path, limit=300_000)
for i in range(120):
    if sys.argv[1] == "0" and i == 60:  # die with an entry written but not yet renamed
        os.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    store.put(str(i % 20), bytes([i % 20]) * 20_000)
    assert store.get(str(i * 7 % 20)) in (None, bytes([i * 7 % 20]) * 20_000)
"""
    processes = [subprocess.Popen([sys.executable, "-c", PRELUDE + work, str(i)]) for i in range(8)]
    assert [process.wait(60) for process in processes] == [-9] + [0] * 7
    found = {i: cache.open_store().get(str(i)) for i in range(20)}
    assert any(found.values()) and all(data in (None, bytes([i]) * 20_000) for i, data in found.items())


def test_digests_tell_parts_apart():
    cases = [("ab", "c"), ("a", "bc"), ("abc",), (b"'abc'",), (1,), (1.0,), ("1",), ()]
    assert len({digests.digest(*parts) for parts in cases}) == len(cases)


def test_the_source_digest_follows_links(tmp_path, monkeypatch):
    for name in "package", "codegen":
        (tmp_path / name).mkdir()
    (tmp_path / "package" / "codegen").symlink_to("../codegen")
    monkeypatch.setattr(digests, "__file__", str(tmp_path / "package" / "cache" / "digests.py"))
    found = set()
    for text in "a = 1", "a = 2":
        (tmp_path / "codegen" / "emit.py").write_text(text)
        found.add(digests.source_digest.__wrapped__())
    assert len(found) == 2
