import os
import shutil

import pytest

from graphkiln.storage import cache, files, sources
from graphkiln.storage.files import Stamp
from graphkiln.storage.sources import SourceDigest

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def package(tmp_path):
    (tmp_path / "package" / "inner" / "__pycache__").mkdir(parents=True)
    (tmp_path / "package" / "inner" / "module.py").write_text("x = 1")
    return tmp_path / "package"


def test_only_the_names_and_the_texts_of_the_modules_count(package, tmp_path):
    copy = shutil.copytree(package, tmp_path / "elsewhere")
    (copy / "inner" / "__pycache__" / "module.pyc").write_text("anything")
    assert SourceDigest(copy).digest == SourceDigest(package).digest
    (copy / "inner" / "module.py").rename(copy / "module.py")
    assert SourceDigest(copy).digest != SourceDigest(package).digest
    SourceDigest(copy).remember()
    assert not cache.entries(), "files so new may change again within the same tick"


def test_it_is_remembered_until_a_file_changes_even_if_its_times_are_set_back(package, monkeypatch):
    monkeypatch.setattr(files, "SETTLED_NANOSECONDS", -(10**9))
    digest = SourceDigest(package).digest
    assert not cache.entries()
    SourceDigest(package).remember()
    with monkeypatch.context() as patch:
        patch.setattr(sources, "hashlib", None)
        assert SourceDigest(package).digest == digest
    module = package / "inner" / "module.py"
    before, stamp = module.stat(), Stamp.of(module)
    while Stamp.of(module) == stamp:
        module.write_text("x = 2")
        os.utime(module, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert SourceDigest(package).digest != digest
