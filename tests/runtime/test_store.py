import gc
import importlib.metadata
import subprocess
import sys
import threading
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest
from support import assert_close, normal, parse
from support.processors import HOST_TRIPLE
from support.systems import needs_to_overwrite_mapped_files, not_on_windows

import graphkiln as gk
from graphkiln.runtime import pipeline, store
from graphkiln.storage import cache
from graphkiln.storage.files import MappedFile
from graphkiln.targets.cpu.llvm.linker import can_link
from graphkiln.targets.cpu.target import CpuTarget

pytestmark = pytest.mark.usefixtures("empty_cache")

LAYER = "(float[N, 512] x) => (y) { y = MatMul(x, w) }"
X, W = normal(3, 512), normal(512, 512) / 16


@pytest.fixture
def imports():
    """Counts the times that the compiler is started."""
    with mock.patch.object(pipeline, "import_model", wraps=pipeline.import_model) as spy:
        yield spy


@pytest.fixture
def save(tmp_path):
    def write(graph, name="model.onnx", external=False, **constants):
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(parse(graph, **constants), tmp_path / name, save_as_external_data=external, location="data")
        return tmp_path / name

    return write


def start_process(path, setup="pass"):
    program = f"""
import sys, numpy, graphkiln
{setup}
y = graphkiln.compile(sys.argv[1], threads=1).run({{"x": numpy.ones((1, 512), "f")}})["y"]
print(y[0, 0], *sys.modules)
"""
    return subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE, text=True)


def modules_of(process):
    answer, *modules = process.communicate()[0].split()
    assert float(answer) == pytest.approx(W[:, 0].sum(), abs=1e-4)
    return set(modules)


def test_processes_race_and_are_killed_and_the_next_imports_no_compiler(save):
    path = save(LAYER, external=True, w=W)
    die_before_publishing = "graphkiln.storage.cache._publish = lambda *_: __import__('os')._exit(9)"
    assert start_process(path, die_before_publishing).wait() == 9
    for process in [start_process(path), start_process(path)]:
        modules_of(process)
    slow = {"onnx", "ml_dtypes", "loky", "typer", "graphkiln.frontends.onnx", "graphkiln.passes"}
    slow |= {"huggingface_hub", "psutil", "secrets", *(["llvmlite"] if can_link(HOST_TRIPLE) else [])}
    slow |= {"importlib.metadata", "graphkiln.ops", "graphkiln.planner.ir.kernels"}
    slow |= {"graphkiln.planner.scheduler", "graphkiln.targets.cpu.compile", "graphkiln.targets.cpu.kernels"}
    assert not modules_of(start_process(path)) & slow


@pytest.mark.parametrize(
    ("graph", "constants", "feeds"),
    [
        (LAYER, {"w": W}, {"x": X}),
        (
            "(float[N] x) => (y, z) { y = Identity(c) i = NonZero(x) z = Unique(i) }",
            {"c": W[:9, :9]},
            {"x": np.float32([1, 0, 2])},
        ),
        (
            '(string[N] x) => (y, z) { y = StringConcat(x, c) z = RegexFullMatch<pattern="a.">(y) }',
            {"c": np.array(["!"], object)},
            {"x": np.array(["a", "bc"], object)},
        ),
        ("(float[N] x) => (y) { y = RandomUniformLike(x) }", {}, {"x": X[0]}),
        ("(float[N] x) => (y) { y = Cast<to=16>(x) }", {}, {"x": X[0]}),
        (
            "(float[N] x, int64[M] axes) => (y) { y = Unsqueeze(x, axes) }",
            {},
            {"x": X[0], "axes": np.array([0, 2])},
        ),
    ],
    ids=["packed", "host step", "strings", "random", "bfloat16", "needs feeds"],
)
def test_a_warm_model_is_the_cold_one(save, imports, graph, constants, feeds):
    path = save(graph, **constants)
    cold = gk.compile(path, seed=1)
    expected = cold.run(feeds)
    imports.reset_mock()
    warm = gk.compile(path, seed=1)
    for name, array in warm.run(feeds).items():
        assert_close(array, expected[name], rtol=0, atol=0)
        assert array.flags.writeable
    assert (warm.inputs, warm.outputs, warm.stats) == (cold.inputs, cold.outputs, cold.stats)
    assert not imports.called


def test_a_warm_model_still_blames_the_node(save):
    path = save("(int64[N] i) => (y) { [lookup] y = Gather(w, i) }", w=W)
    for _ in range(2):
        with pytest.raises(gk.InputError, match=r"Gather 'lookup'.*512"):
            gk.compile(path).run({"i": [512]})


def test_each_variant_is_found_by_its_guards(save, imports):
    path = save("(float[N] a, float[M] b) => (y) { y = Add(a, b) }")
    calls = [{"a": X[0, :n], "b": X[1, :m]} for n, m in ((4, 4), (4, 1), (1, 4))]
    model = gk.compile(path)
    for feeds in calls:
        model.run(feeds)
    imports.reset_mock()
    for feeds in reversed(calls):
        assert_close(gk.compile(path).run(feeds)["y"], feeds["a"] + feeds["b"])
    assert model.stats.compilations > 1 and not imports.called


def test_variants_that_differ_only_in_a_compiled_probe_are_told_apart(save, imports):
    nodes = "p = MatMul(x, w) axes = ArgMax(p) y = Unsqueeze(x, axes)"
    path = save(f"(float[2] x) => (y) {{ {nodes} }}", w=np.eye(2, dtype=np.float32)[::-1])
    for _ in ("cold", "warm"):
        imports.reset_mock()
        model = gk.compile(path)
        assert [model.run({"x": x})["y"].shape for x in ([0, 1], [1, 0])] == [(1, 2), (2, 1)]
        assert model.stats.compilations == 2
    assert not imports.called


def test_the_key_is_the_content_and_not_the_path(save, imports):
    gk.compile(save(LAYER, w=W), threads=1)
    gk.compile(save(LAYER, "copy.onnx", w=W), threads=2, seed=3)
    gk.compile(parse(LAYER, w=W))
    assert imports.call_count == 1


@pytest.mark.parametrize("external", [pytest.param(False, marks=needs_to_overwrite_mapped_files), True])
def test_new_weights_give_new_answers_and_leave_an_old_model_alone(save, external):
    models = [gk.compile(save(LAYER, external=external, w=scale * W)) for scale in (1, 2)]
    for scale, model in zip((1, 2), models):
        assert_close(model.run({"x": X})["y"], scale * X @ W, atol=1e-4)


def test_all_that_decides_the_code_is_in_the_key(save, imports, monkeypatch):
    path = save(LAYER, w=W)
    gk.compile(path)
    assert gk.compile(path, dims={"N": 3}).inputs[0].shape == (3, 512)
    monkeypatch.setenv("GRAPHKILN_SKIP", "batching")
    gk.compile(path)
    monkeypatch.setattr(CpuTarget, "__str__", lambda _: "another processor")
    gk.compile(path)
    monkeypatch.setattr(store, "release", lambda: "another release")
    gk.compile(path)
    assert imports.call_count == 5


def test_a_dump_is_printed_every_time(save, monkeypatch, capsys):
    monkeypatch.setenv("GRAPHKILN_DUMP", "1")
    for _ in range(2):
        gk.compile(save(LAYER, w=W))
        assert "---- after" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["manifest", "variant", "weights"])
def test_a_damaged_entry_is_made_again(save, imports, empty_cache, kind):
    gk.compile(path := save(LAYER, w=W))
    (entry,) = empty_cache.glob(f"graphkiln-{kind}-*")
    entry.write_bytes(entry.read_bytes()[::-1])
    assert_close(gk.compile(path).run({"x": X})["y"], X @ W, atol=1e-4)
    imports.reset_mock()
    gk.compile(path)
    assert not imports.called


@pytest.mark.parametrize("variable", ["GRAPHKILN_CACHE", "GRAPHKILN_CACHE_MB"])
def test_a_model_runs_where_nothing_can_be_written(save, empty_cache, monkeypatch, variable):
    path = save(LAYER, w=W)
    monkeypatch.setenv(variable, "0" if variable.endswith("MB") else str(path / "inside a file"))
    assert_close(gk.compile(path).run({"x": X})["y"], X @ W, atol=1e-4)
    assert not empty_cache.exists()


@not_on_windows("has no limit on the size of a file")
def test_a_model_runs_when_the_disk_fills_up_amid_its_weights(save):
    import resource

    path, before = save(LAYER, w=W), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (W.nbytes // 2, before[1]))
    try:
        model = gk.compile(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_close(model.run({"x": X})["y"], X @ W, atol=1e-4)
    assert {entry.kind for entry in cache.entries()} <= {"kernel", "manifest"}


TWO_VARIANTS = "(float[N, 512] x, float[M, 512] b) => (y) { p = MatMul(x, w) y = Add(p, b) }"


def test_a_later_variant_needs_no_file(save, tmp_path):
    model = gk.compile(path := save(TWO_VARIANTS, external=True, w=W))
    path.unlink(), (tmp_path / "data").unlink()
    assert_close(model.run({"x": X, "b": X[:1]})["y"], X @ W + X[:1], atol=1e-4)
    assert model.stats.compilations == 2


@needs_to_overwrite_mapped_files
def test_a_later_variant_is_never_made_from_other_weights(save):
    model = gk.compile(save(TWO_VARIANTS, w=W))
    save(TWO_VARIANTS, w=2 * W)
    with pytest.raises(gk.ModelError, match="has changed since it was opened"):
        model.run({"x": X, "b": X[:1]})
    assert_close(model.run({"x": X, "b": X})["y"], X @ W + X, atol=1e-4)


@pytest.mark.parametrize(("megabytes", "copies"), [("100", 0), ("0", 1)], ids=["mapped", "in memory"])
def test_a_model_holds_each_weight_once(save, monkeypatch, megabytes, copies):
    """The siblings are merged into a copy, and both the check and the host step come after them."""
    monkeypatch.setenv("GRAPHKILN_CACHE_MB", megabytes)
    weights = {name: normal(512, 4096, seed=seed) for seed, name in enumerate("vw")}
    nodes = "a = MatMul(x, v) b = MatMul(x, w) s = Add(a, b) g = Gather(s, i) y = Unique(g)"
    path = save(f"(float[N, 512] x, int64[M] i) => (y) {{ {nodes} }}", **weights)
    tracemalloc.start()
    try:
        model = gk.compile(path)
        gc.collect()
        # An import may happen to grow Python's table of interned strings.
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "<frozen *")]).traces
        held = sum(trace.size for trace in traces if trace.size > 10**6)
    finally:
        tracemalloc.stop()
    assert model.stats.host_steps == 1
    assert held / sum(array.nbytes for array in weights.values()) == pytest.approx(copies, abs=0.01)


def test_without_a_cache_the_sources_of_the_weights_make_room_for_them(save, monkeypatch):
    """Each pair of siblings is merged into a copy."""
    monkeypatch.setenv("GRAPHKILN_CACHE_MB", "0")
    weights = {f"{name}{n}": normal(1024, 1024) for name in "vw" for n in range(9)}
    layer = "a{0} = MatMul(x{0}, v{0}) b{0} = MatMul(x{0}, w{0}) x{1} = Max(a{0}, b{0})"
    nodes = " ".join(layer.format(n, n + 1) for n in range(9))
    path, held = save(f"(float[N, 1024] x0) => (x9) {{ {nodes} }}", external=True, **weights), []

    def join(size, pieces, join=store.join):
        return join(size, (held.append(tracemalloc.get_traced_memory()[0] - size) or x for x in pieces))

    monkeypatch.setattr(store, "join", join)
    tracemalloc.start()
    try:
        gk.compile(path, threads=1)
    finally:
        tracemalloc.stop()
    assert held[0] - held[-1] > 0.8 * sum(array.nbytes for array in weights.values())


def test_a_new_models_data_is_hashed_while_it_is_compiled(save, imports, monkeypatch):
    path, is_compiling, hashed = save(LAYER, external=True, w=W), threading.Event(), []
    imports.side_effect = lambda *_: is_compiling.set() or mock.DEFAULT

    def hash_file(file, hash_file=MappedFile._hash):
        hashed.append(is_compiling.wait(20))
        return hash_file(file)

    monkeypatch.setattr(MappedFile, "_hash", hash_file)
    gk.compile(path, threads=2)
    assert hashed == [True]
    gk.compile(path, threads=2)
    assert imports.call_count == 1


def test_the_versions_of_the_dependencies_are_in_the_key():
    for name in "llvmlite", "ml_dtypes", "numpy", "onnx":
        assert f"{name}-{importlib.metadata.version(name)}.dist-info" in store._dependencies()
