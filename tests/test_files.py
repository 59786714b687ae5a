import hashlib
import os
import time

import pytest

import graphkiln as gk
from graphkiln import cache, files
from graphkiln.files import LARGE, ModelFiles

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"a" * LARGE)
    return tmp_path / "model.onnx"


def overwrite_keeping_times(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"b" * LARGE)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_settled_file_is_hashed_once(path, monkeypatch):
    later = time.time_ns() + 2 * files.SETTLED_NANOSECONDS
    monkeypatch.setattr(time, "time_ns", lambda: later)
    digest = ModelFiles.open(path).model.digest
    assert digest == hashlib.sha256(b"a" * LARGE).digest()
    with monkeypatch.context() as patch:
        patch.delattr(files.MappedFile, "_hash")
        assert ModelFiles.open(path).model.digest == digest
    overwrite_keeping_times(path)
    assert ModelFiles.open(path).model.digest == hashlib.sha256(b"b" * LARGE).digest()


def test_the_digest_of_a_new_file_is_not_remembered(path, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns + 1)
    assert ModelFiles.open(path).model.digest and not cache.entries()


@pytest.mark.parametrize("change", [overwrite_keeping_times, lambda path: path.write_bytes(b"")])
def test_a_write_to_an_open_file_is_noticed(path, change):
    opened = ModelFiles.open(path)
    assert opened.model.digest
    change(path)
    with pytest.raises(gk.ModelError, match="has changed since it was opened"):
        opened.check_unchanged()


def replace(path):
    (new := path.with_name("new")).write_bytes(b"b")
    new.replace(path)


@pytest.mark.parametrize("change", [os.unlink, replace, os.utime, lambda path: path.chmod(0o400)])
def test_an_open_file_survives_all_else(path, change):
    opened = ModelFiles.open(path)
    assert opened.model.digest
    change(path)
    opened.check_unchanged()
    assert opened.model.contents[:] == b"a" * LARGE
