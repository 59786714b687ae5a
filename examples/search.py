"""Ranks sentences against a question with MiniLM: one compilation, then texts of any length.

Run it with `make demo`, or ask your own question: `python examples/search.py "Who lives in the sea?"`
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphkiln as gk

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How is clay turned into pottery?"
SENTENCES = [
    "Whales sing.",
    "A kiln fires shaped clay until it hardens into ceramic.",
    "A compiler turns a program into machine code.",
    "The night train to Vienna leaves at ten, and has no dining car on Sundays or public holidays.",
    "The potter centres a wet lump on the wheel, draws up its walls, and leaves the bowl to dry for a "
    "week before she glazes it.",
]


def fetch(folder: str | None, file: str) -> Path:
    return Path(folder, Path(file).name) if folder else Path(hf_hub_download(REPOSITORY, file))


def load_tokenizer(path: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(path.read_bytes()) | {"padding": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in tokenizers 1.0.


def embed(model: gk.Model, ids: list[int]) -> np.ndarray:
    """A unit vector for a text: the mean of its tokens' vectors."""
    tokens = np.array([ids])
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }
    vector = model.run(feeds)["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


def main(question: str, folder: str | None) -> None:
    if folder is None:
        print(f"Fetching {REPOSITORY} (90 MB, once)")
    path, tokenizer = fetch(folder, "onnx/model.onnx"), load_tokenizer(fetch(folder, "tokenizer.json"))

    start = time.perf_counter()
    model = gk.compile(path)
    print(f"Compiled in {time.perf_counter() - start:.2f} s\n")

    wanted = embed(model, tokenizer.encode(question).ids)
    ranking = []
    for sentence in SENTENCES:
        ids = tokenizer.encode(sentence).ids
        start = time.perf_counter()
        vector = embed(model, ids)
        ranking.append((vector @ wanted, len(ids), 1000 * (time.perf_counter() - start), sentence))

    print(f"{question}\n\nscore  tokens  run time")
    for score, length, milliseconds, sentence in sorted(ranking, reverse=True):
        print(f"{score:5.2f}  {length:6}  {milliseconds:5.1f} ms  {sentence}")
    print(f"\nCompilations for all these lengths: {model.stats.compilations}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="*")
    parser.add_argument("--model", metavar="FOLDER", help="one with model.onnx and tokenizer.json")
    arguments = parser.parse_args()
    main(" ".join(arguments.question) or QUESTION, arguments.model)
