"""Ranks sentences against a question with MiniLM: one compilation, then texts of any length.

Run it with `make demo`, or ask your own question: `python examples/search.py "Who lives in the sea?"`
"""

import sys
import time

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


def main(question: str) -> None:
    print(f"Fetching {REPOSITORY} (90 MB, once)")
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    start = time.perf_counter()
    model = gk.compile(path)
    print(f"Compiled in {time.perf_counter() - start:.2f} s\n")

    wanted = embed(model, tokenizer.encode(question, padding=None).ids)
    ranking = []
    for sentence in SENTENCES:
        ids = tokenizer.encode(sentence, padding=None).ids
        start = time.perf_counter()
        vector = embed(model, ids)
        ranking.append((vector @ wanted, len(ids), 1000 * (time.perf_counter() - start), sentence))

    print(f"{question}\n\nscore  tokens  run time")
    for score, length, milliseconds, sentence in sorted(ranking, reverse=True):
        print(f"{score:5.2f}  {length:6}  {milliseconds:5.1f} ms  {sentence}")
    print(f"\nCompilations for all these lengths: {model.stats.compilations}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or QUESTION)
