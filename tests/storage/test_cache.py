import errno
import os
import time
from unittest import mock

import numpy as np
import pytest
from support.systems import IS_WINDOWS, needs_permission_bits

from graphkiln.storage import cache
from graphkiln.storage.bulk import HUGE_PAGE

pytestmark = pytest.mark.usefixtures("empty_cache")

NAME = cache.name_for("kernel", "first")
CONTENTS = np.random.default_rng(0).bytes(2 * HUGE_PAGE + 77)

DAMAGES = {
    "emptied": lambda contents: b"",
    "cut short": lambda contents: contents[:-1],
    "lengthened": lambda contents: contents + b"\0",
    "zeroed": lambda contents: bytes(len(contents)),
    "one bit": lambda contents: contents[:-9] + bytes([contents[-9] ^ 1]) + contents[-8:],
}


def write_weights(*pieces):
    return cache.write_weights("owner", sum(map(len, pieces)), map(memoryview, pieces))


def test_a_name_depends_on_where_its_parts_meet():
    assert len({cache.name_for("kernel", *parts) for parts in (("ab", "c"), ("a", "bc"), ("abc",))}) == 3


def test_an_entry_is_read_back_and_is_private(empty_cache):
    assert cache.read(NAME) is None
    cache.write(NAME, b"code")
    assert cache.read(NAME) == b"code"
    if not IS_WINDOWS:
        paths = empty_cache, *empty_cache.iterdir()
        assert [path.stat().st_mode & 0o777 for path in paths] == [
            0o700,
            0o600,
        ]


@pytest.mark.parametrize("cuts", [(), (0, 0), (1,), (HUGE_PAGE,), (5, 2 * HUGE_PAGE + 1)])
def test_a_block_is_the_same_however_it_was_cut(cuts):
    block, mapping = write_weights(*(CONTENTS[a:b] for a, b in zip((0, *cuts), (*cuts, None))))
    assert mapping.contents == cache.read_weights(block).contents == CONTENTS
    assert write_weights(CONTENTS)[0] == block
    del mapping  # Until then, Windows keeps the file that was replaced.
    assert len(cache.entries()) == 1


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_missing(empty_cache, damage):
    cache.write(NAME, CONTENTS)
    block = write_weights(CONTENTS)[0]
    for path in empty_cache.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert cache.read(NAME) is None and cache.read_weights(block) is None


def test_an_entry_under_another_name_is_missing(empty_cache):
    cache.write(NAME, b"code")
    (empty_cache / NAME).rename(empty_cache / (other := cache.name_for("kernel", "second")))
    assert cache.read(other) is None


@needs_permission_bits
def test_an_entry_that_others_could_have_written_is_missing(empty_cache):
    cache.write(NAME, b"code")
    (empty_cache / NAME).chmod(0o666)
    with pytest.warns(UserWarning, match="other users may write.*chmod"):
        assert cache.read(NAME) is None


@pytest.mark.parametrize(
    ("denied", "use"),
    [
        (None, lambda: cache.read(NAME)),
        ("os.open", lambda: cache.read(NAME)),
        ("os.open", lambda: cache.write(NAME, b"new")),
        ("os.scandir", cache.entries),
    ],
    ids=["readable", "unreadable", "unwritable", "unlistable"],
)
@needs_permission_bits
def test_the_cache_of_another_user_is_ignored_with_one_warning(monkeypatch, denied, use):
    cache.write(NAME, b"code")
    with monkeypatch.context() as patch, pytest.warns(UserWarning) as warned:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        if denied:
            patch.setattr(denied, mock.Mock(side_effect=PermissionError))
        results = use(), use()
    assert not any(results) and len(warned) == 1
    assert f"another user (uid {os.getuid()})" in str(warned[0].message)
    assert "Set GRAPHKILN_CACHE" in str(warned[0].message)


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setenv("GRAPHKILN_CACHE", "~/x")
    cache.write(NAME, b"code")
    assert os.listdir() == ["home"] and os.listdir("home/x") == [NAME]
    if IS_WINDOWS:
        return
    monkeypatch.delenv("GRAPHKILN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/y")
    assert cache.folder().is_relative_to(tmp_path / "home")


def test_a_full_disk_leaves_nothing_behind(empty_cache):
    def pieces():
        yield memoryview(CONTENTS)
        raise OSError(errno.ENOSPC, "No space left on device")

    assert cache.write_weights("owner", 2 * len(CONTENTS), pieces()) is None
    assert not list(empty_cache.iterdir())


def test_the_entry_that_was_used_longest_ago_goes_first(empty_cache, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_MB", "1")
    names = [cache.name_for("kernel", number) for number in range(4)]
    for age, name in zip((30, 20, 10), names):
        cache.write(name, bytes(300_000))
        os.utime(empty_cache / name, (time.time() - age,) * 2)
    (empty_cache / "holiday.jpg").write_bytes(CONTENTS)
    cache.read(names[0])
    cache.write(names[3], bytes(300_000))
    assert {path.name for path in empty_cache.iterdir()} == {names[0], *names[2:], "holiday.jpg"}


def test_an_entry_larger_than_the_cache_displaces_nothing(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_MB", "1")
    cache.write(NAME, b"code")
    assert write_weights(CONTENTS) is None
    assert cache.read(NAME) == b"code"


def test_only_old_unfinished_entries_are_swept_up(empty_cache):
    empty_cache.mkdir()
    old, new = (empty_cache / f"{NAME}.{digit * 16}" for digit in "01")
    old.touch(), new.touch()
    os.utime(old, (time.time() - 2 * cache.ABANDONED_SECONDS,) * 2)
    write_weights(CONTENTS)
    assert (old.exists(), new.exists()) == (False, True)


def test_a_mapping_outlives_its_entry(empty_cache):
    block, mapping = write_weights(CONTENTS)
    (empty_cache / block.name).unlink()
    assert mapping.contents == CONTENTS
