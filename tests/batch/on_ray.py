"""Tests on a real local cluster. `test_cluster.py` runs them, in a network that has only loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.batch import Predictor
from graphkiln.runtime.model import dispatcher_of

COMMAND = [sys.executable, "-c", "from graphkiln.cli import main; main()", "batch"]
TABLE = normal(50, 8)
EMBED = parse("(int64[N, S] ids) => (y) { y = Gather(table, ids) }", table=TABLE)
SENTENCES = [[(row + n) % 50 for n in range(row % 5 + 1)] for row in range(1024)]


@pytest.fixture(scope="module")
def address():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this file through test_cluster.py"
    os.environ["TRITON_INTERPRET"] = "1"  # That is the workers' GPU.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # The path of a socket must be short.
        context = ray.init(
            num_cpus=4,
            num_gpus=1,
            include_dashboard=False,
            object_store_memory=200 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield context.address_info["gcs_address"]
        ray.shutdown()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wait_for(condition, process):
    while not (found := condition()):
        assert process.poll() is None
        time.sleep(0.01)
    return found


def writers():
    """The processes that have a draft open. This namespace holds only processes of our own."""
    found = set()
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with suppress(OSError):
            if "/out/_drafts" in os.readlink(link):
                found.add(int(link.parts[2]))
    return found


def test_the_command_loses_and_doubles_no_row_when_a_worker_is_killed(address):
    wide = normal(50, 4096)
    onnx.save(parse("(int64[N, S] ids) => (y) { y = Gather(table, ids) }", table=wide), "model.onnx")
    pq.write_table(pa.table({"key": range(1024), "ids": SENTENCES}), "in.parquet", row_group_size=300)
    words = ["model.onnx", "in.parquet", "out", "--ray", address, "--threads", "2"]
    command = subprocess.Popen(
        [*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    wait_for(lambda: len(list(Path("out").glob("_drafts*/*"))) >= 4, command)
    os.kill(wait_for(writers, command).pop(), signal.SIGKILL)
    assert len(list(Path("out").glob("_drafts*/*"))) < 32
    assert command.communicate()[0].endswith("Wrote 1,024 rows to out\n")

    assert sorted(os.listdir("out")) == [f"part-{n:05}.parquet" for n in range(32)]
    result = pq.read_table("out")
    assert (result["key"].to_pylist(), result["ids"].to_pylist()) == (list(range(1024)), SENTENCES)
    found = result["y"].combine_chunks().flatten().flatten().to_numpy()
    assert_close(found, wide[np.concatenate(SENTENCES)].ravel())


def test_the_command_reads_what_ray_wrote_and_names_a_bad_row(address):
    onnx.save(parse("(int64[N, H, W] ids) => (y) { y = Gather(table, ids) }", table=TABLE), "model.onnx")
    ids = np.ones((100, 2, 3), np.int64)
    ids[71, 1, 1] = 50
    ray.data.from_numpy(ids).write_parquet(os.path.abspath("in"))
    for flags in [], ["--ray", address]:
        words = ["model.onnx", "in", "out", "--feed", "ids=data", *flags]
        done = subprocess.run([*COMMAND, *words], capture_output=True, text=True)
        assert done.returncode == 2 and "Traceback" not in done.stderr and os.listdir("out") == []
        assert done.stderr.splitlines()[-1].startswith(f"graphkiln: row 71 of '{os.getcwd()}/in/")


def test_the_command_on_a_gpu(address):
    onnx.save(EMBED, "model.onnx")
    pq.write_table(pa.table({"ids": SENTENCES[:20]}), "in.parquet")
    subprocess.run([*COMMAND, "model.onnx", "in.parquet", "out", "--ray", address, "--gpu"], check=True)
    assert pq.read_table("out")["y"].to_pylist() == [TABLE[ids].tolist() for ids in SENTENCES[:20]]


@pytest.mark.parametrize("batch_format", ["numpy", "pyarrow"])
def test_the_callable_in_a_pipeline_of_ones_own(address, batch_format):
    class Watched(Predictor):
        def __call__(self, table):
            assert (dispatcher_of(self.model).options.thread_count, self.model.stats.compilations) == (3, 1)
            return super().__call__(table)

    rows = ray.data.from_arrow(pa.table({"key": range(100), "ids": SENTENCES[:100]}))
    arguments = {
        "fn_constructor_args": [gk.parse_onnx(EMBED)],
        "batch_size": 33,
        "batch_format": batch_format,
    }
    results = rows.map_batches(Watched, num_cpus=3, **arguments).take_all()
    assert sorted(row["key"] for row in results) == list(range(100))
    for row in results:
        assert_close(np.float32(row["y"]), TABLE[SENTENCES[row["key"]]])


def post(body):
    try:
        with urllib.request.urlopen("http://127.0.0.1:8000", body.encode()) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return None if error.code == 404 else (error.code, json.load(error))
    except OSError:
        return None


def test_the_example_of_a_server(address):
    onnx.save(EMBED, "model.onnx")
    words = [sys.executable, Path(__file__).parents[2] / "examples/http_server.py", "model.onnx"]
    with subprocess.Popen(words, env=os.environ | {"RAY_ADDRESS": address}) as server:
        try:
            assert wait_for(lambda: post('{"ids": [[3, 4]]}'), server) == (200, {"y": [TABLE[3:5].tolist()]})
            for body, complaint in ('{"id": [[3]]}', "the model has no input 'id'"), ("{", "Expecting"):
                status, answer = post(body)
                assert status == 400 and complaint in answer["error"]
        finally:
            server.kill()
