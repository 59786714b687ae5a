"""Times int8, int4 and 16-bit models in turns with their peers, and measures their accuracy."""

import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime_genai as genai
from onnxruntime.transformers.float16 import convert_float_to_float16

import graphkiln as gk
from benchmarks import engines, generation
from benchmarks.ceilings import peak_flops
from benchmarks.engines import Call, Feeds
from benchmarks.photos import CALIBRATION, HELD_OUT, OTHERS, photo_feeds
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table
from benchmarks.workloads import WORKLOADS
from benchmarks.zoo import model_path
from graphkiln.runtime.model import dispatcher_of

OURS, ORT, OPENVINO = "graphkiln", "ONNX Runtime", "OpenVINO"

PRODUCTS_A_LANE = {"int8": 4, "bf16": 2, "fp16": 1}
"""What a dot-product instruction does in a 32-bit lane. A ceiling is that of float32 times this."""
NONSENSE = 1.0
"""A relative error above this is a wrong answer, and no longer an imprecise one."""

TOPICS = "objects", "execmodel", "exceptions", "naming", "import"
"""Of Python's manual."""
PROSE = """\
The ferry left the harbour a little after six, when the fog had lifted enough for the captain to see the \
end of the breakwater. Most of the passengers stayed below with their coffee. A boy and his grandmother \
stood at the rail, and counted the fishing boats that were coming home from the night's work.

Bread needs only flour, water, salt and yeast. The yeast feeds on the sugars in the flour and gives off a \
gas, which the dough traps in thousands of small bubbles. If the kitchen is cold, the dough will take \
longer to rise, but many bakers say that the loaf tastes better for it.

When a program asks for more memory than the computer has, the operating system moves the pages that have \
not been used for a while to the disk. The program does not notice, except that it runs more slowly. This \
is why adding memory to an old machine often helps more than replacing its processor.

The town council met on Tuesday to discuss the new bridge. Several residents said that the old one could \
be repaired for half the cost, and asked why nobody had studied that option. The mayor promised to publish \
the engineers' report before the vote, which is now expected in March."""


@dataclass(frozen=True)
class Race:
    name: str
    times: dict[str, float]
    errors: dict[str, float]
    work: float
    """In operations of float32 that would take as long."""

    @property
    def ratio(self) -> float:
        """How many times as fast we are as the fastest peer."""
        return min(time for who, time in self.times.items() if who != OURS) / self.times[OURS]

    def rows(self, ceiling: float) -> Iterator[list[str]]:
        ours = self.times[OURS]
        for who, time in self.times.items():
            if who != OURS:
                speeds = milliseconds(ours), milliseconds(time), f"{time / ours:.2f}"
                errors = f"{self.errors[OURS]:.2%}", f"{self.errors[who]:.2%}"
                yield [f"{self.name}, beside {who}", *speeds, f"{self.work / ours / ceiling:.0%}", *errors]


def race(
    name: str, model: gk.Model, kind: str, peers: Mapping[str, Call], workload: str, threads: int, rounds: int
) -> Race:
    original, feeds, _ = WORKLOADS[workload]
    expected = engines.onnxruntime(model_path(original), feeds, threads)()
    calls = {OURS: lambda: list(model.run(feeds).values()), **peers}
    errors = {who: check(f"{name} on {who}", call(), expected, NONSENSE) for who, call in calls.items()}
    variant, arrays, sizes = dispatcher_of(model).bind(feeds)
    flops = sum(step.flops for step in variant.executable.profile(arrays, sizes))
    return Race(name, in_turns(calls, rounds), errors, flops / PRODUCTS_A_LANE[kind])


def int8(name: str, workload: str, threads: int, rounds: int) -> Race:
    """A file that ONNX Runtime's quantiser wrote."""
    path, feeds = model_path(name), WORKLOADS[workload].feeds
    peers = {ORT: engines.onnxruntime(path, feeds, threads), OPENVINO: engines.openvino(path, feeds, threads)}
    return race(name, gk.compile(path, threads=threads), "int8", peers, workload, threads, rounds)


def bf16(workload: str, threads: int, rounds: int) -> Race:
    path, feeds = model_path(WORKLOADS[workload].model), WORKLOADS[workload].feeds
    model = gk.compile(path, threads=threads, precision="bf16")
    peers = {OPENVINO: engines.openvino(path, feeds, threads, "bf16")}
    return race(f"{workload} in bf16", model, "bf16", peers, workload, threads, rounds)


def float16(name: str, workload: str, threads: int, rounds: int) -> Race:
    """A file that ONNX Runtime's converter wrote, beside the one that it started from."""
    path, feeds = model_path(name), WORKLOADS[workload].feeds
    model = gk.compile(convert_float_to_float16(onnx.load(path), keep_io_types=True), threads=threads)
    twin = {"the fp32 file": engines.graphkiln(path, feeds, threads)}
    return race(f"{workload} in float16", model, "fp16", twin, workload, threads, rounds)


def our_int8(threads: int, rounds: int) -> Race:
    """ResNet-50, calibrated on four photos and judged on others."""
    path, theirs = model_path("resnet50-legacy"), model_path("resnet50-qdq")
    quantized = gk.quantize(path, "int8", calibration=photo_feeds(CALIBRATION))
    peers = {"resnet50-qdq": engines.graphkiln(theirs, WORKLOADS["resnet50"].feeds, threads)}
    model = gk.compile(quantized, threads=threads)

    ours = quantized.SerializeToString()
    files = {
        "our int8": (ours, engines.graphkiln),
        f"our int8 on {ORT}": (ours, engines.onnxruntime),
        f"resnet50-qdq on {ORT}": (theirs.read_bytes(), engines.onnxruntime),
    }

    def agreement(
        file: bytes, engine: Callable[[bytes, Feeds, int], Call], names: Sequence[str]
    ) -> list[str]:
        photos = {"pixel_values": np.concatenate([each["pixel_values"] for each in photo_feeds(names)])}
        (expected,), (found,) = engines.onnxruntime(path, photos, threads)(), engine(file, photos, threads)()
        correlations = [np.corrcoef(pair)[0, 1] for pair in zip(found, expected)]
        return [f"{np.mean(correlations):.3f}", f"{min(correlations):.3f}"]

    print_table(
        [
            "correlation of logits with fp32's",
            "MB",
            "other photos: mean",
            "lowest",
            "held out: mean",
            "lowest",
        ],
        (
            [label, f"{len(run[0]) / 1e6:.1f}", *agreement(*run, OTHERS), *agreement(*run, HELD_OUT)]
            for label, run in files.items()
        ),
    )
    print()
    return race("our int8 of resnet50", model, "int8", peers, "resnet50", threads, rounds)


def int4(threads: int, rounds: int) -> None:
    path = model_path("smollm2-int4")
    tokenizer = genai.Tokenizer(genai.Model(str(path.parent)))
    # On one short text, the rounding of activations alone moves a perplexity by 1% either way.
    texts = [tokenizer.encode(text).tolist()[:250] for text in (PROSE, *(topics[name] for name in TOPICS))]
    ours, theirs = (
        statistics.geometric_mean(
            perplexity(engine(path, first_feeds(path, text), threads)()[0][0], text) for text in texts
        )
        for engine in (engines.graphkiln, engines.onnxruntime)
    )
    print(
        f"smollm2-int4 has a perplexity of {ours:.2f} on {sum(map(len, texts))} tokens, "
        f"which is {ours / theirs:.3f}× {ORT}'s {theirs:.2f}."
    )
    tokens = texts[0]
    rivals = [engine(path.parent, threads) for engine in (generation.graphkiln, generation.onnxruntime_genai)]
    for stream in rivals:
        list(stream(tokens[:128], 2))  # The first call may compile.
    generation.race(path.parent, rivals, tokens[:128], 64, threads, rounds)
    print()


def first_feeds(path: Path, tokens: list[int]) -> Feeds:
    """What a language model takes to read these tokens with nothing in its cache."""
    decoder = json.loads(path.with_name("genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    layers = range(decoder["num_hidden_layers"])
    cache = {f"past_key_values.{layer}.{part}": empty for layer in layers for part in ("key", "value")}
    return {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64), **cache}


def perplexity(logits: np.ndarray, tokens: list[int]) -> float:
    totals = np.logaddexp.reduce(logits[:-1], axis=1, dtype=np.float64)
    return float(np.exp(np.mean(totals - logits[np.arange(len(totals)), tokens[1:]])))


BF16 = {f"bf16-{name}": partial(bf16, name) for name in ("resnet50", "minilm-8x128", "bert-1x128", "vit")}
ROWS: dict[str, Callable[[int, int], Race | None]] = {
    "resnet50-qdq": partial(int8, "resnet50-qdq", "resnet50"),
    "minilm-int8": partial(int8, "minilm-int8", "minilm-8x128"),
    "smollm2-int4": int4,
    **BF16,
    "float16-resnet50": partial(float16, "resnet50-legacy", "resnet50"),
    "float16-minilm": partial(float16, "minilm", "minilm-8x128"),
    "our-int8": our_int8,
}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("rows", nargs="*", help=f"some of: bf16, {', '.join(ROWS)}")
    options = arguments.parse_args()
    names = [name for given in options.rows or ROWS for name in (BF16 if given == "bf16" else [given])]
    if unknown := set(names) - set(ROWS):
        arguments.error(f"unknown rows: {', '.join(sorted(unknown))}")
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    races, ceiling = {}, 0.0
    for name in names:
        if result := ROWS[name](options.threads, options.rounds):
            races[name] = result
        ceiling = max(ceiling, peak_flops(options.threads))  # One attempt may fall into a slow spell.
    header = ["workload", "graphkiln", "peer", "× peer", "of ceiling", "error", "peer's error"]
    print_table(header, (row for each in races.values() for row in each.rows(ceiling)))
    if races.keys() >= BF16.keys():
        ratios = [races[name].ratio for name in BF16]
        mean = statistics.geometric_mean(ratios)
        print(f"\nbf16, against {OPENVINO}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
