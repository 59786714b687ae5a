import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GRAPHKILN_VERIFY", "1")

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True, scope="session")
def _private_kernel_cache(tmp_path_factory):
    """Keep the tests out of the user's cache. The workers of one parallel run share a folder."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "GRAPHKILN_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    )


@pytest.fixture(params=["ref", "cpu"])
def target(request):
    return request.param


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GRAPHKILN_CACHE_MB", raising=False)
    return tmp_path / "cache"
