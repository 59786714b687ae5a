"""Unmodified clients of ONNX Runtime, on the real package and on graphkiln. It needs the extra `clients`.

Each engine has a process of its own. A client chooses its own number of threads.
"""

import argparse
import multiprocessing
import os
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
EMBEDDER = "Xenova/all-MiniLM-L6-v2"
SPEECH = (
    "A kiln fires shaped clay until it hardens. The potter waits for a whole day while it cools. "
    "Then she opens the door, and sees which of her bowls have survived."
)
TOLERANCE = 1e-3


class Result(NamedTuple):
    decisions: list[Any]
    """They must be equal."""
    numbers: list[np.ndarray]
    """They must be close."""


Job = Callable[[], Result]


def fastembed(folder: Path) -> Job:
    """128 paragraphs of Python's manual, in batches of 32"""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(EMBEDDER, PoolingType.MEAN, True, ModelSource(hf=EMBEDDER), dim=384)
    model = TextEmbedding(EMBEDDER, specific_model_path=str(folder))
    paragraphs = [text for text in "".join(topics.values()).split("\n\n") if 100 < len(text) < 600][:128]
    return lambda: Result([], list(model.embed(paragraphs, batch_size=32)))


def piper_tts(folder: Path) -> Job:
    """three sentences, without noise"""
    from piper import PiperVoice, SynthesisConfig

    voice, plain = PiperVoice.load(folder / "voice.onnx"), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: Result([], [chunk.audio_float_array for chunk in voice.synthesize(SPEECH, plain)])


def magika(folder: Path) -> Job:
    """100 files of Python's library"""
    from magika import Magika

    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.glob("[a-r]*/*.*") if path.is_file())
    model, files = Magika(), files[:: len(files) // 100][:100]

    def job() -> Result:
        found = model.identify_paths(files)
        return Result([str(each.output.label) for each in found], [np.array([each.score for each in found])])

    return job


def silero_vad(folder: Path) -> Job:
    """a minute of speech and silence"""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(np.load(folder / "speech.npy"))

    def job() -> Result:
        spans = get_speech_timestamps(audio, model)
        assert spans, "no speech was found"
        return Result(spans, [model._state.numpy()])

    return job


CLIENTS = {"fastembed": fastembed, "piper-tts": piper_tts, "magika": magika, "silero-vad": silero_vad}


def _gather(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    (folder / "onnx").mkdir()
    for name in (
        "onnx/model.onnx",
        "config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        (folder / name).symlink_to(hf_hub_download(EMBEDDER, name))
    for suffix in "", ".json":
        (folder / f"voice.onnx{suffix}").symlink_to(hf_hub_download(VOICE[0], VOICE[1] + suffix))
    speech = np.concatenate([np.pad(sentence, 11025) for sentence in piper_tts(folder)().numbers])
    resampled = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
    np.save(folder / "speech.npy", np.resize(resampled, 60 * 16000).astype(np.float32))


# ---------------------------------------------------------------- in an engine's process

_job: Job


def _start(client: str, folder: Path, stands_in: bool) -> tuple[float, Result]:
    """The seconds from the first import to the first result."""
    global _job
    start = time.perf_counter()
    if stands_in:
        from graphkiln.compat.onnxruntime import install

        install()
    _job = CLIENTS[client](folder)
    result = _job()
    seconds = time.perf_counter() - start
    assert ("onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()) != stands_in
    return seconds, result


def _repeat() -> None:
    _job()


# ---------------------------------------------------------------- in the main process


def _measure(client: str, folder: Path, rounds: int) -> list[str]:
    with ExitStack() as stack:

        def start(stands_in: bool) -> tuple[Callable[[], None], float, Result]:
            worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            return lambda: worker.submit(_repeat).result(), *worker.submit(
                _start, client, folder, stands_in
            ).result()

        start(False)  # Brings the client's files into memory.
        _, cold, _ = start(True)
        (theirs, their_start, expected), (ours, our_start, found) = start(False), start(True)
        if found.decisions != expected.decisions:
            raise SystemExit(f"{client}: found {found.decisions}, not {expected.decisions}")
        error = timing.check(client, found.numbers, expected.numbers, TOLERANCE)
        jobs = timing.in_turns({"theirs": theirs, "ours": ours}, rounds)
    return [
        f"{client}: {CLIENTS[client].__doc__}",
        *map(timing.milliseconds, jobs.values()),
        *(f"{seconds:.2f}" for seconds in (their_start, our_start, cold)),
        f"{error:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"some of {', '.join(CLIENTS)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.clients) - set(CLIENTS):
        parser.error(f"unknown clients: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GRAPHKILN_CACHE"] = f"{scratch}/cache"
        _gather(folder := Path(scratch))
        print(timing.describe_machine(len(os.sched_getaffinity(0))), end="\n\n")
        jobs = "job, ONNX Runtime (ms)", "job, graphkiln (ms)"
        starts = "start, ONNX Runtime (s)", "start, graphkiln (s)", "first start, graphkiln (s)"
        rows = (_measure(client, folder, arguments.rounds) for client in arguments.clients or CLIENTS)
        timing.print_table(["client and job", *jobs, *starts, "relative error"], rows)


if __name__ == "__main__":
    main()
