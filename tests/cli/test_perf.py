import json

import numpy as np
import pytest
from support import normal

LAYERS = """(int64[N] ids, float[2, 2] square) => (z, d) {
    [embed] x = Gather(table, ids)
    [project] p = MatMul(x, w)
    [activate] y = Relu(p)
    [attend] z = Softmax(y)
    [rare] d = Det(square) }"""


@pytest.fixture
def layers(save):
    save(LAYERS, table=normal(5000, 16), w=normal(16, 8))


def test_the_report_for_programs(graphkiln, layers):
    status, out, _ = graphkiln("perf model.onnx --batch 4 -n 7 --json --threads 1")
    report = json.loads(out)
    assert (status, report["iterations"]) == (0, 7)
    assert list(report["ms"]) == ["fastest", "median", "p90", "p95", "p99"]
    assert list(report["ms"].values()) == sorted(report["ms"].values())
    for rows in (report["steps"], report["kinds"]):
        assert sum(row["share"] for row in rows) == pytest.approx(1)

    steps = [(step["kind"], *(node["name"] for node in step["nodes"])) for step in report["steps"]]
    assert steps[:4] == [
        ("pointwise", "embed"),
        ("matmul", "project", "activate"),
        ("reduce", "attend"),
        ("host", "rare"),
    ]
    gather, product = report["steps"][:2]
    assert product["gflop_per_s"] * product["ms"] * 1e6 == pytest.approx(2 * 4 * 16 * 8)
    assert gather["gb_per_s"] * gather["ms"] * 1e6 == pytest.approx(4 * 8 + 2 * 4 * 16 * 4)


def test_the_report_for_people(graphkiln, layers):
    lines = graphkiln("perf model.onnx -n 3 --batch 99").out.splitlines()
    assert lines[0].split() == ["ms", "share", "rate", "kind", "detail", "nodes"]
    assert any("GFLOP/s  matmul" in line and "MatMul project, Relu activate" in line for line in lines)
    assert any("GB/s  reduce" in line for line in lines)
    assert lines[-2].startswith("3 runs") and "median" in lines[-1]


def test_the_work_in_a_loop_covers_all_its_trips(graphkiln, save):
    body = "g (int64 i, bool c, float[4, 16] v) => (c, u) { u = MatMul(v, w) }"
    graph = f"(float[4, 16] x) => (y) {{ y = Loop(n, yes, x) <body = {body}> }}"
    save(graph, n=np.array(100), yes=np.True_, w=np.eye(16, dtype=np.float32))
    kinds = {kind["kind"]: kind for kind in json.loads(graphkiln("perf model.onnx -n 1 --json").out)["kinds"]}
    assert kinds["matmul"]["gflop_per_s"] * kinds["matmul"]["ms"] * 1e6 == pytest.approx(
        100 * 2 * 4 * 16 * 16
    )


def test_time_gives_only_the_whole_runs(graphkiln, layers, target):
    count, times = graphkiln(f"time model.onnx -n 3 --{target}").out.splitlines()
    assert count.startswith("3 runs") and times.split()[::3] == ["fastest", "median", "p90", "p95", "p99"]
