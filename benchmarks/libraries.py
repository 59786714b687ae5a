"""Checks that large libraries give the same results on graphkiln as on ONNX Runtime: `make libraries`.

Their models are exported here, with random weights. Some of them download files and report usage by default,
so this runs only where there is no network.
"""

import argparse
import multiprocessing
import os
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.clients import TOLERANCE, Job, Result

SENTENCES = ["a kiln fires shaped clay", "the potter waits for a whole day while it cools"]


def _picture(height: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def _export_network(layers: list[Any], side: int, path: Path) -> None:
    import torch

    network, example = torch.nn.Sequential(*layers).eval(), torch.zeros(1, 3, side, side)
    torch.onnx.export(network, example, path, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)


# Each function exports its model unless the folder has it already, loads it, and returns a job.


def optimum(folder: Path) -> Job:
    """T5 generates 12 tokens"""
    import torch
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import T5Config, T5ForConditionalGeneration

    if not (folder / "onnx").exists():
        sizes = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        config = T5Config(**sizes, decoder_start_token_id=0, tie_word_embeddings=False)
        T5ForConditionalGeneration(config).save_pretrained(folder)
        ORTModelForSeq2SeqLM.from_pretrained(folder, export=True).save_pretrained(folder / "onnx")
    model, prompt = ORTModelForSeq2SeqLM.from_pretrained(folder / "onnx"), torch.arange(2, 11)[None]

    def job() -> Result:
        lengths = {"min_new_tokens": 12, "max_new_tokens": 12}
        found = model.generate(prompt, **lengths, output_logits=True, return_dict_in_generate=True)
        return Result(found.sequences.tolist(), [torch.stack(found.logits).numpy()])

    return job


def sentence_transformers(folder: Path) -> Job:
    """BERT embeds two sentences"""
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizerFast

    if not (folder / "saved").exists():
        pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
        (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))
        BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder)
        BertModel(BertConfig(64, 64, 2, 4, 128)).save_pretrained(folder)
        SentenceTransformer(str(folder), backend="onnx").save_pretrained(str(folder / "saved"))
    model = SentenceTransformer(str(folder / "saved"), backend="onnx")
    return lambda: Result([], [model.encode(SENTENCES)])


def faster_whisper(folder: Path) -> Job:
    """its own voice detector hears four seconds"""
    from faster_whisper.vad import get_vad_model

    seconds = np.arange(128 * 512) / 16000
    vowel = sum(np.sin(2 * np.pi * 120 * k * (seconds + np.sin(5 * seconds) / 50)) / k for k in range(1, 20))
    model, audio = get_vad_model(), (vowel * np.sin(6 * seconds).clip(0) / 4).astype(np.float32)
    return lambda: Result([], [model(audio.copy())])


def rembg(folder: Path) -> Job:
    """a small network masks a picture"""
    os.environ["U2NET_HOME"] = str(folder)
    from rembg import new_session, remove
    from torch import nn

    if not (path := folder / "model.onnx").exists():
        down = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
        up = [nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(8, 1, 3, padding=1), nn.Sigmoid()]
        _export_network([*down, *up], 320, path)
    session = new_session("u2net_custom", model_path=str(path))
    return lambda: Result([], [remove(_picture(200, 300), session=session, only_mask=True)])


def insightface(folder: Path) -> Job:
    """a small network embeds two faces"""
    from insightface.model_zoo import get_model
    from torch import nn

    if not (path := folder / "model.onnx").exists():
        stem = [nn.Conv2d(3, 8, 3, 4), nn.PReLU(8), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, 4)]
        _export_network([*stem, nn.Flatten(), nn.Linear(8 * 7 * 7, 512)], 112, path)
    model = get_model(str(path), providers=["CPUExecutionProvider"])
    return lambda: Result([model.taskname], [model.get_feat([_picture(112, 112), _picture(150, 130)])])


def ultralytics(folder: Path) -> Job:
    """YOLO11n looks at a picture"""
    os.environ |= {"YOLO_CONFIG_DIR": str(folder), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    os.environ["YOLO_VERBOSE"] = "false"
    import torch
    from ultralytics import YOLO

    if not (folder / "model.onnx").exists():
        untrained = YOLO("yolo11n.yaml")
        with torch.no_grad():
            for _ in range(100):  # Without statistics to normalise by, every box would get the same score.
                untrained.model.train()(torch.rand(2, 3, 160, 160))
        untrained.save(folder / "model.pt")
        YOLO(folder / "model.pt").export(format="onnx", imgsz=160, simplify=False)
    model = YOLO(folder / "model.onnx", task="detect")

    def job() -> Result:
        boxes = model.predict(_picture(160, 160), imgsz=160, conf=0, max_det=5)[0].boxes
        assert len(boxes) == 5
        return Result(boxes.cls.tolist(), [boxes.xyxy.numpy(), boxes.conf.numpy()])

    return job


LIBRARIES: dict[str, Callable[[Path], Job]] = {
    library.__name__: library
    for library in (optimum, sentence_transformers, faster_whisper, rembg, insightface, ultralytics)
}


def _run(name: str, folder: Path, stands_in: bool) -> tuple[Result, list[float]]:
    """The seconds of the first job, and of the second."""
    if stands_in:
        from graphkiln.compat.onnxruntime import install

        install()
    import torch

    torch.manual_seed(0)
    job, times = LIBRARIES[name](folder), []
    for _ in range(2):
        start, result = time.perf_counter(), job()
        times.append(time.perf_counter() - start)
    assert ("onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()) != stands_in
    return result, times


def _compare(name: str, folder: Path, theirs: ProcessPoolExecutor, ours: ProcessPoolExecutor) -> list[str]:
    folder.mkdir()
    expected, their_times = theirs.submit(_run, name, folder, False).result()
    found, our_times = ours.submit(_run, name, folder, True).result()
    if found.decisions != expected.decisions:
        raise SystemExit(f"{name}: found {found.decisions}, not {expected.decisions}")
    error = timing.check(name, found.numbers, expected.numbers, TOLERANCE)
    times = map(timing.milliseconds, (their_times[1], our_times[1], our_times[0]))
    return [f"{name}: {LIBRARIES[name].__doc__}", *times, f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LIBRARY", help=f"some of {', '.join(LIBRARIES)}")
    names = parser.parse_args().names or LIBRARIES
    if unknown := set(names) - set(LIBRARIES):
        parser.error(f"unknown libraries: {', '.join(unknown)}")
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        parser.error("there is a network here. Run this under `unshare --map-root-user --net`")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"GRAPHKILN_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:
            jobs = "job, ONNX Runtime (ms)", "job, graphkiln (ms)", "first job, graphkiln (ms)"
            rows = (_compare(name, Path(scratch, name), theirs, ours) for name in names)
            timing.print_table(["library and job", *jobs, "relative error"], rows)


if __name__ == "__main__":
    main()
