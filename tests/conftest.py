import os
import signal
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GRAPHKILN_VERIFY", "1")

import numpy as np
import pytest

from graphkiln.runtime import store

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--hardware", action="store_true", help="run the GPU's tests on a GPU, not in the interpreter"
    )


@pytest.fixture(autouse=True, scope="session")
def _private_kernel_cache(tmp_path_factory):
    """Keep the tests out of the user's cache. The workers of one parallel run share a folder."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("GRAPHKILN_CACHE", str(base / "cache"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(base / "triton"))
    store._our_source().remember()  # Or it would land in the cache of whichever test came first.


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """Some tests press Ctrl-C, which a shell's background job would ignore."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["ref", "cpu"])
def target(request):
    return request.param


@pytest.fixture
def no_gpu(monkeypatch):
    """A machine with the vendors' bindings missing, whatever it really has."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("graphkiln.targets.gpu.runtime.device._devices", {})
    for name in "cuda.bindings", "hip":
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def gpu(request, monkeypatch):
    """Makes the target "gpu" work: in Triton's interpreter, or with --hardware on the GPU."""
    from support.systems import require_triton

    require_triton()
    if not request.config.getoption("hardware"):
        import triton  # noqa: F401  Once it has been imported with the variable set, it cannot compile.

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr("graphkiln.targets.gpu.runtime.device._devices", {})


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GRAPHKILN_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def quick_tuning(empty_cache, monkeypatch):
    """The tuner runs small shapes, and its clock says that each trial's last value is twice as fast.

    It is a list, which grows by one with each trial.
    """
    from graphkiln.targets.cpu import tuner

    trials, timed = tuner.trials, []

    def in_turns(calls):
        timed.append([call() for call in calls])
        return np.array([[2.0] * (len(calls) - 1) + [1.0]])

    monkeypatch.setattr(tuner, "trials", lambda usual: [t._replace(shape=(3, 5, 7)) for t in trials(usual)])
    monkeypatch.setattr(tuner, "_in_turns", in_turns)
    return timed
