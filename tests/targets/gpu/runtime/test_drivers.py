"""The vendors' drivers, with graphs and tuning above them, against stand-ins for the bindings."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, normal, parse
from support.bindings import STREAM, Amd, Nvidia, Status

import graphkiln as gk
from graphkiln.targets.gpu.runtime import launcher

WEIGHTS = normal(8, 8)
LAYERS = parse("(float[N, 8] x) => (y) { p = MatMul(x, w)  y = MatMul(p, w) }", w=WEIGHTS)


@pytest.fixture(params=[Nvidia, Amd])
def mock_gpu(request, no_gpu, monkeypatch):
    return request.param(monkeypatch)


def check(model, rows, seed=0):
    x = normal(rows, 8, seed=seed)
    assert_close(model.run({"x": x})["y"], x @ WEIGHTS @ WEIGHTS)


def launches(mock_gpu):
    return mock_gpu.calls["LaunchKernel"] + mock_gpu.calls["ModuleLaunchKernel"]


def test_a_shape_that_repeats_is_replayed(mock_gpu):
    model = gk.compile(LAYERS, target="gpu")
    for seed in range(2):
        check(model, 5, seed)
        check(model, 3, seed)
    mock_gpu.calls.clear()
    for rows in 5, 3, 5:
        check(model, rows, seed=7)
    assert (mock_gpu.calls["GraphLaunch"], mock_gpu.calls["StreamSynchronize"], launches(mock_gpu)) == (
        3,
        3,
        0,
    )
    assert mock_gpu.calls["MemcpyAsync"] == 6 and not mock_gpu.calls["MemAlloc"] + mock_gpu.calls["Malloc"]
    check(model, 100)  # The arena moves, so the old graphs would write to memory that is gone.
    check(model, 5)
    assert mock_gpu.calls["GraphLaunch"] == 3 and not mock_gpu.is_current


def test_all_that_is_taken_is_given_back(mock_gpu, monkeypatch):
    monkeypatch.setattr(launcher, "MAX_GRAPHS", 2)
    model = gk.compile(LAYERS, target="gpu")
    for rows in 4, 4, 3, 3, 2, 2, 1, 1:
        check(model, rows)
    assert (mock_gpu.calls["GraphDestroy"], mock_gpu.calls["GraphExecDestroy"]) == (4, 2)
    del model
    gc.collect()
    assert not mock_gpu.memory and mock_gpu.calls["GraphExecDestroy"] == 4
    assert mock_gpu.calls["ModuleUnload"] == mock_gpu.calls["ModuleLoadData"] > 0


def test_the_host_waits_before_it_reads(mock_gpu):
    graph = (
        "(float[N] x) => (y) { r = Relu(x)  at = NonZero(r)  g = Gather(x, at)  u = Unique(g)  y = Neg(u) }"
    )
    model = gk.compile(parse(graph), target="gpu")
    for _ in range(3):
        assert model.run({"x": [2, -1, 5, 2]})["y"].tolist() == [-2, -5]


def test_no_gpu(mock_gpu):
    mock_gpu.refusals["Init"] = Status.NO_DEVICE
    with pytest.raises(gk.UnsupportedError, match=f"no GPU.*{mock_gpu.prefix}Init with NO_DEVICE"):
        gk.compile(LAYERS, target="gpu")


def test_a_gpu_of_an_unknown_kind(mock_gpu):
    mock_gpu.arch = mock_gpu.arch[:3] + "35"
    with pytest.raises(gk.UnsupportedError, match=f"'{mock_gpu.arch}' is not supported"):
        gk.compile(LAYERS, target="gpu")


def test_code_for_another_gpu(mock_gpu, tmp_path):
    model = gk.compile(LAYERS, target="gpu", arch="sm_80")
    with pytest.raises(gk.UnsupportedError, match=f"compiled for sm_80, but a .* GPU is {mock_gpu.arch}"):
        check(model, 1)
    model.save(tmp_path / "model.kiln")
    with pytest.warns(UserWarning, match=r"another processor \(sm_80\)"):
        check(gk.load(tmp_path / "model.kiln"), 2)


def test_a_saved_model_and_a_cached_one_compile_nothing(mock_gpu, tmp_path, empty_cache):
    (path := tmp_path / "model.onnx").write_bytes(LAYERS.SerializeToString())
    gk.compile(path, target="gpu", arch=mock_gpu.arch).save(tmp_path / "model.kiln")
    gk.compile(path, target="gpu")
    built = len(mock_gpu.codes)
    check(gk.load(tmp_path / "model.kiln"), 2)
    check(gk.compile(path, target="gpu"), 2)
    assert len(mock_gpu.codes) == built


@pytest.mark.parametrize(
    ("functions", "status", "error", "message"),
    [
        (["MemAlloc", "Malloc"], Status.OUT_OF_MEMORY, gk.InputError, "GPU has no room for another"),
        (["GraphInstantiate", "GraphInstantiateWithFlags"], Status.OUT_OF_MEMORY, gk.InputError, "of memory"),
        (["LaunchKernel", "ModuleLaunchKernel"], Status.ILLEGAL_ADDRESS, gk.Error, "with ILLEGAL_ADDRESS"),
    ],
)
def test_the_model_outlives_a_refusal(mock_gpu, functions, status, error, message):
    model = gk.compile(LAYERS, target="gpu")
    check(model, 2)
    mock_gpu.refusals = dict.fromkeys(functions, status)
    with pytest.raises(error, match=message):
        check(model, 2)
        check(model, 50)
    mock_gpu.refusals = {}
    check(model, 2)
    check(model, 50)


def test_a_producer_is_told_our_stream_and_a_consumer_is_waited_for(mock_gpu):
    from graphkiln.targets.gpu.runtime.arrays import to_device

    model, x = gk.compile(LAYERS, target="gpu"), to_device(normal(2, 8))
    assert x.__dlpack_device__() == (mock_gpu.dlpack_type, 0)
    feed = SimpleNamespace(
        __dlpack_device__=x.__dlpack_device__, __dlpack__=lambda stream: stream == STREAM and x.__dlpack__()
    )
    model.run({"x": feed})["y"].__dlpack__()
    mock_gpu.calls.clear()
    model.run({"x": feed})
    assert mock_gpu.calls["CtxSynchronize"] + mock_gpu.calls["DeviceSynchronize"] == 1
    assert mock_gpu.calls["MemcpyAsync"] == 0


def test_tuning_takes_the_fastest_tile_and_remembers_it(mock_gpu, empty_cache, monkeypatch):
    def clock():
        """Each candidate but the last takes a second."""
        return sum(code != mock_gpu.codes[-1] for code in mock_gpu.launched)

    monkeypatch.setattr(launcher, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(launcher, "REPEATS", 1)
    monkeypatch.setattr(launcher, "TRIALS", 1)
    weights, x = normal(64, 64), normal(40, 64)
    source = parse("(float[N, 64] x) => (y) { y = MatMul(x, w) }", w=weights)
    assert_close(gk.compile(source, target="gpu", tune=True).run({"x": x})["y"], x @ weights)
    assert (
        len(set(mock_gpu.launched)) > 1 and mock_gpu.launched[-1] == mock_gpu.codes[-1] != mock_gpu.codes[0]
    )
    mock_gpu.launched.clear()
    gk.compile(source, target="gpu", tune=True).run({"x": np.vstack([x, x[:3]])})
    assert mock_gpu.launched == [mock_gpu.codes[-1]]
