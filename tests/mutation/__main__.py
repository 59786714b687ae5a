"""Tries numbered mutants under caps on memory and processor time, and fails if any ends badly."""

import argparse
import enum
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import onnx

import graphkiln as gk
import graphkiln.runtime.pipeline  # Imported once, and not by each worker.
from mutation import damage

MEMORY = 1 << 30
"""What a worker may map, beyond what it starts with."""
COMPILE_SECONDS, RUN_SECONDS, STOP_SECONDS = 20, 1, 30
"""Of processor time. A run may well be endless, so it is interrupted, and then it must stop."""
SIBLINGS = 10
"""So many mutants in a row come from one model, and those that damage only its feeds share a compilation."""


class Outcome(enum.IntEnum):
    UNTRIED, REFUSED_MODEL, REFUSED_FEEDS, RAN, INTERRUPTED, FAILED = range(6)


NATIVE = 0x80
"""Is added to an outcome if machine code was generated for the mutant and called."""


class TimeUp(KeyboardInterrupt):
    pass


def mutant(corpus, number):
    family, rng = random.Random(f"family {number // SIBLINGS}"), random.Random(number)
    contents, feeds = family.choice(family.choice(corpus))
    model, feeds = onnx.ModelProto.FromString(contents), dict(feeds)
    if family.random() < 0.4:
        damage.sizes_made_symbolic(family, model, feeds)
    if (kind := rng.random()) < 0.12:
        return damage.damage_bytes(rng, model.SerializeToString()), feeds
    if kind < 0.32:
        return model.SerializeToString(), damage.damage_feeds(rng, feeds)
    before, changes = model.SerializeToString(), rng.choice([1, 1, 1, 2, 3])
    while changes > 0 or model.SerializeToString() == before:
        changes -= 1
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # Earlier damage can be in the way.
            rng.choice(damage.FIELD_DAMAGE)(rng, model, feeds)
    return model.SerializeToString(), feeds


@lru_cache(SIBLINGS)
def compiled(contents, target):
    return gk.compile(contents, target=target, threads=1, seed=0)


def attempt(contents, feeds, target):
    """The outcome, and the model if there is one."""
    model = None
    try:
        signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
        model = compiled(contents, target)
        signal.setitimer(signal.ITIMER_PROF, RUN_SECONDS)
        model.run(feeds)
        return Outcome.RAN, model
    except gk.Error:
        return Outcome.REFUSED_FEEDS if model else Outcome.REFUSED_MODEL, model
    except TimeUp:
        if model is None:
            raise
        return Outcome.INTERRUPTED, model
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def judge(corpus, number, share):
    contents, feeds = mutant(corpus, number)
    outcome, model = attempt(contents, feeds, "ref")
    if model is None or random.Random(number // SIBLINGS).random() >= share:
        return outcome
    outcome, model = attempt(contents, feeds, "cpu")
    return outcome + NATIVE * bool(model and model.stats.native_steps)


def work(corpus, numbers, share, outcomes):
    def time_up(*_):
        raise TimeUp

    signal.signal(signal.SIGPROF, time_up)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY,) * 2)
    for at in range(outcomes.find(bytes([Outcome.UNTRIED]), 0), len(numbers)):
        outcomes[at] = Outcome.FAILED
        signal.setitimer(signal.ITIMER_VIRTUAL, STOP_SECONDS)  # Its signal kills the worker.
        try:
            outcomes[at] = judge(corpus, numbers[at], share)
        except (Exception, TimeUp):
            print(f"mutant {numbers[at]}: {traceback.format_exc()}", flush=True)
        if at % 2000 == 1999:
            return  # The next worker starts with all of its memory.


def main():
    parser = argparse.ArgumentParser("python -m mutation", description=__doc__)
    parser.add_argument("corpus", type=Path, help="the file that `python -m mutation.corpus` wrote")
    parser.add_argument("numbers", help="as in 0:1000, or 17:18 to repeat one mutant")
    parser.add_argument(
        "--native", type=float, default=1, help="the share of models to try on `cpu` after `ref`"
    )
    arguments = parser.parse_args()
    corpus, numbers = (
        pickle.loads(arguments.corpus.read_bytes()),
        range(*map(int, arguments.numbers.split(":"))),
    )
    warnings.simplefilter("ignore")
    outcomes = mmap.mmap(-1, len(numbers))  # The workers share it.
    while outcomes[-1] == Outcome.UNTRIED:
        if (worker := os.fork()) == 0:
            work(corpus, numbers, arguments.native, outcomes)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
            at = outcomes.rfind(bytes([Outcome.FAILED]), 0)
            print(f"mutant {numbers[at]}: the worker ended with the status {status}\n", flush=True)
    counts = Counter(outcomes[:])
    for outcome in list(Outcome)[1:]:
        total, native = counts[outcome] + counts[outcome + NATIVE], counts[outcome + NATIVE]
        print(f"{outcome.name.lower().replace('_', ' '):14}{total:7}, of which {native} with machine code")
    return counts[Outcome.FAILED] > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("GRAPHKILN_CACHE", folder)
        sys.exit(main())
