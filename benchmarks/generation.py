"""Times text generation beside onnxruntime-genai: a prompt, and then one token at a time."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

import graphkiln as gk
from benchmarks.ceilings import memory_bandwidth
from benchmarks.timing import PAUSE, describe_machine, parser, print_table, steadied
from benchmarks.zoo import model_path

TEXT = (
    "A compiler reads a program, works out what it means, and writes another program that means the same "
    "but suits a machine. It does so in stages. The first finds the structure of the text, the next ones "
    "simplify it, and the last chooses instructions and registers. "
)

Stream = Callable[[list[int], int], Iterator[int]]
"""Takes a prompt and a number of tokens, and gives that many by greedy decoding."""


def graphkiln(folder: Path, threads: int) -> Stream:
    """Every round has the same prompt, which the cache of prefixes would spare it."""
    generator = gk.Generator(folder, threads=threads, prefix_cache_bytes=0)
    return lambda prompt, count: (token.id for token in generator.stream(prompt, count, stop=()))


def onnxruntime_genai(folder: Path, threads: int) -> Stream:
    """It gets a cache that is just long enough, which it makes before the clock starts."""
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def tokens(generator: genai.Generator, prompt: list[int], count: int) -> Iterator[int]:
        generator.append_tokens(np.array(prompt, np.int32))
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, max_length=len(prompt) + count)
        return tokens(genai.Generator(model, settings), prompt, count)

    return stream


def speeds(stream: Stream, prompt: list[int], more: int) -> tuple[float, float]:
    """Tokens a second: of the prompt until the first new token comes, and of those after that one."""
    tokens = stream(prompt, 1 + more)
    time.sleep(PAUSE)
    start = time.perf_counter()
    times = [time.perf_counter() for _ in tokens]
    return len(prompt) / (times[0] - start), more / (times[-1] - times[0])


def race(folder: Path, rivals: list[Stream], prompt: list[int], more: int, threads: int, rounds: int) -> None:
    """Print the speeds of graphkiln and of its peer."""
    turns, bandwidths = [], []
    for _ in range(rounds):
        turns.append([speeds(stream, prompt, more) for stream in rivals])
        time.sleep(PAUSE)
        bandwidths.append(memory_bandwidth(threads))
    (prompt_speed, peer_prompt), (decode_speed, peer_decode) = map(steadied, np.transpose(turns))
    # Each token reads every weight once. The embedding is the output matrix, and is stored only once.
    bandwidth, weights = np.median(bandwidths), (folder / "model.onnx.data").stat().st_size
    ceiling = bandwidth / weights
    print(f"{weights / 1e6:.0f} MB at {bandwidth / 1e9:.1f} GB/s allow {ceiling:.1f} tokens a second.\n")
    rows = [
        [name, f"{first:.0f}", f"{second:.1f}", f"{second / ceiling:.0%}"]
        for name, first, second in [
            ("graphkiln", prompt_speed, decode_speed),
            ("onnxruntime-genai", peer_prompt, peer_decode),
        ]
    ]
    ratios = ["ratio", f"{prompt_speed / peer_prompt:.2f}", f"{decode_speed / peer_decode:.2f}", ""]
    header = ["tokens a second", f"prompt of {len(prompt)}", f"{more} more", "share of the ceiling"]
    print_table(header, [*rows, ratios])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--prompt", type=int, default=128, help="tokens in the prompt")
    arguments.add_argument("--more", type=int, default=64, help="tokens to decode one at a time")
    options = arguments.parse_args()
    folder = model_path("smollm2").parent
    prompt = (
        genai.Tokenizer(genai.Model(str(folder))).encode(TEXT * options.prompt)[: options.prompt].tolist()
    )
    rivals = [engine(folder, options.threads) for engine in (graphkiln, onnxruntime_genai)]
    ours, theirs = (list(stream(prompt, 1 + options.more)) for stream in rivals)
    if ours != theirs:
        raise SystemExit(f"The greedy tokens differ:\n{ours}\n{theirs}")
    print(f"{describe_machine(options.threads)}. All {len(ours)} greedy tokens agree.")
    race(folder, rivals, prompt, options.more, options.threads, options.rounds)


if __name__ == "__main__":
    main()
