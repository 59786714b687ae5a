"""The vendors' drivers, with graphs and tuning above them, against stand-ins for the bindings."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, normal, parse
from support.bindings import STREAM, Amd, Nvidia, Status

import graphkiln as gk
from graphkiln.targets.gpu.runtime import launcher
from graphkiln.targets.gpu.runtime.arrays import to_device
from graphkiln.targets.gpu.schedule import TileSchedule
from graphkiln.targets.gpu.source import SCRATCH_BYTES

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
    check(model, 4)
    waits = mock_gpu.calls["CtxSynchronize"] + mock_gpu.calls["DeviceSynchronize"]
    for rows in 4, 3, 3, 2, 2, 1, 1:
        check(model, rows)
    assert (mock_gpu.calls["GraphDestroy"], mock_gpu.calls["GraphExecDestroy"]) == (4, 2)
    assert mock_gpu.calls["CtxSynchronize"] + mock_gpu.calls["DeviceSynchronize"] == waits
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


@pytest.mark.parametrize(
    ("version", "arch", "edges"), [(13000, "sm_90", 1), (12020, "sm_90", 0), (13000, "sm_80", 0)]
)
def test_launches_overlap_where_the_gpu_and_its_driver_allow(no_gpu, monkeypatch, version, arch, edges):
    mock_gpu = Nvidia(monkeypatch)
    mock_gpu.version, mock_gpu.arch = version, arch
    model = gk.compile(LAYERS, target="gpu")
    for _ in range(3):
        check(model, 2)
    assert (mock_gpu.calls["GraphAddKernelNode"], mock_gpu.calls["GraphAddDependencies"]) == (2, edges)


def test_a_model_runs_on_the_device_that_it_is_given(mock_gpu, tmp_path):
    model = gk.compile(LAYERS, target="gpu", device=2)
    check(model, 3)
    assert mock_gpu.ordinals == {2}
    assert model.run({"x": to_device(normal(1, 8), 2)})["y"].__dlpack_device__() == (mock_gpu.dlpack_type, 2)
    model.save(tmp_path / "model.kiln")
    check(gk.load(tmp_path / "model.kiln", device=1), 3)
    assert mock_gpu.ordinals == {1, 2}
    with pytest.raises(gk.InputError, match="'x' is on GPU 1, but the model runs on GPU 2"):
        model.run({"x": to_device(normal(1, 8), 1)})


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"target": "gpu", "device": -1}, gk.InputError),
        ({"target": "gpu", "device": "0"}, gk.InputError),
        ({"device": 0}, gk.UnsupportedError),
    ],
)
def test_a_device_that_makes_no_sense(keywords, error):
    with pytest.raises(error, match="device"):
        gk.compile(LAYERS, **keywords)


def test_a_caller_does_not_wait_for_another_one(mock_gpu, monkeypatch):
    """The first one is held up in the middle of its call, until the second has its answer."""
    model, original = gk.compile(LAYERS, target="gpu"), mock_gpu.StreamSynchronize
    check(model, 5)

    def let_another_in(stream):
        monkeypatch.setattr(mock_gpu, "StreamSynchronize", original)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(check, model, 2, 1).result(timeout=60)
        original(stream)

    monkeypatch.setattr(mock_gpu, "StreamSynchronize", let_another_in)
    loads = mock_gpu.calls["ModuleLoadData"]
    check(model, 3)
    assert len(mock_gpu.queues) == 2 and mock_gpu.calls["ModuleLoadData"] == loads


def test_variants_share_their_weights(mock_gpu):
    weights = normal(300, 400)
    graph = "(float[2, 300] x, int64[N] axes) => (y) { p = MatMul(x, w)  y = Unsqueeze(p, axes) }"
    model, x = gk.compile(parse(graph, w=weights), target="gpu"), normal(2, 300)
    for axes in [0], [1, 3], [0]:
        y = model.run({"x": x, "axes": np.array(axes)})["y"]
        assert_close(y, np.expand_dims(x @ weights, axes), atol=1e-4)
    large = [block for block in mock_gpu.memory.values() if weights.nbytes <= block.size < SCRATCH_BYTES]
    assert model.stats.compilations == 2 and len(large) == 1


def test_checks_of_data_share_the_one_wait_of_a_call(mock_gpu):
    graph = """(float[1, 1, 48] x, float[1, 1, 4, 16] k, float[1, 1, 4, 16] v, int32[1] last)
    => (y, keys, values) {
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            x, "", "", k, v, last, total) }"""
    source = parse(graph, total=np.int32(4))
    model, feeds = gk.compile(source, target="gpu"), {"x": normal(1, 1, 48), "k": normal(1, 1, 4, 16)}
    feeds["v"] = -feeds["k"]
    for last, complaint in (2, None), (-1, "must not be negative"), (4, "beyond the cache"), (3, None):
        mock_gpu.calls.clear()
        feeds["last"] = np.int32([last])
        if complaint:
            with pytest.raises(gk.InputError, match=complaint):
                model.run(feeds)
        else:
            assert_close(model.run(feeds)["y"], gk.compile(source, target="ref").run(feeds)["y"])
    assert (mock_gpu.calls["StreamSynchronize"], mock_gpu.calls["GraphLaunch"]) == (1, 1)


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


def test_a_launch_is_planned_for_the_sms_that_its_own_gpu_has(mock_gpu, monkeypatch):
    mock_gpu.sms, seen, cycles = 7, set(), TileSchedule.cycles
    model = gk.compile(LAYERS, target="gpu")
    monkeypatch.setattr(TileSchedule, "cycles", lambda *args: seen.add(args[1].sms) or cycles(*args))
    check(model, 5)
    assert seen == {7}
