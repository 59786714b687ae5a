"""The parts of `make gpu-check` that need neither a GPU nor PyTorch."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.gpu import check, networks, verdicts
from graphkiln.runtime.options import Options
from graphkiln.storage.files import ModelFiles
from graphkiln.targets.gpu.runtime.arrays import to_device


@pytest.mark.parametrize(
    ("batch", "theirs", "expected"),
    [(1, 2.5, ["1.25", "1.2, met"]), (1, 2.2, ["1.10", "1.2, missed"]), (32, 2.2, ["1.10", "1.0, met"])],
)
def test_a_goal_depends_on_the_batch(batch, theirs, expected):
    row = verdicts.row("bert", batch, 1e-3, {"graphkiln": 2e-3, "torch.compile": theirs / 1000})
    assert row[-2:] == expected
    assert dict(zip(verdicts.HEADER, row, strict=True))["ONNX Runtime, ms"] == "not run"


def test_the_decoder_keeps_its_cache_in_place_and_agrees_with_the_cpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "_decoder_step", lambda *_: None)
    network = networks.decoder(path := tmp_path / "model.onnx", "cpu", tiny=True)
    model = gk.Model(ModelFiles.open(path), Options("gpu", precision="fp16", donations=network.donations))
    feeds = network.feeds(1)
    placed = {name: to_device(x) for name, x in feeds.items()}
    cache = placed["keys0"]
    logits, expected = np.asarray(check.ours(model, network, placed)()), gk.compile(path).run(feeds)
    check.check("decoder", [logits, np.asarray(cache)], [expected["logits"], expected["new_keys0"]], 1e-2)
    assert placed["keys0"] is cache and model.stats.host_steps == 0


def test_a_network_that_fails_does_not_hold_up_the_others(monkeypatch):
    monkeypatch.setattr(check, "prepare", lambda *_: sys.exit("wrong"))
    arrived = []
    with pytest.raises(SystemExit, match="wrong"):
        check.measure("bert", False, 1, threading.Barrier(1, lambda: arrived.append(True)), threading.Lock())
    assert arrived


def test_it_starts_without_two_of_our_dependencies_and_stops_without_a_gpu():
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["loky", "platformdirs", "cuda", "hip"]))
        from benchmarks.gpu import check
        check.Options().thread_count
        check.main()"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, cwd=Path(__file__).parents[1], env=environment
    )
    assert done.returncode == 1 and done.stderr.startswith(b"the target 'gpu' found no GPU")
