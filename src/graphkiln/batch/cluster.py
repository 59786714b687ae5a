"""Has Ray Data do the pieces of a data set. Ray deals them out, and deals them again if a worker dies."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.batch.parquet import Destination, ParquetSource
from graphkiln.batch.predictor import Predictor
from graphkiln.errors import Error, InputError, needs_extra

with needs_extra("ray", "running on Ray"):
    import ray
    import ray.data

PIECES_PER_WORKER = 16
MIN_ROWS, MAX_ROWS = 32, 100_000
"""In a piece. It is also the work that is lost with a worker."""


def drafts_from_ray(
    address: str,
    source: ParquetSource,
    destination: Destination,
    settings: Mapping[str, Any],
    threads: int,
    advance: Callable[[int], None],
) -> list[str]:
    """`settings` are the arguments of each worker's `Predictor`."""
    with _connected(address):
        needs = {"CPU": threads, "GPU": 1} if settings["target"] == "gpu" else {"CPU": threads}
        workers = _room_for_workers(needs)
        rows = -(-source.rows // (PIECES_PER_WORKER * workers))
        pieces = source.pieces(min(max(rows, MIN_ROWS), MAX_ROWS))
        numbers = ray.data.from_items(range(len(pieces)), override_num_blocks=len(pieces))
        results = numbers.map_batches(
            _Worker,
            fn_constructor_args=[[ray.put((pieces, destination, settings))]],
            compute=ray.data.ActorPoolStrategy(initial_size=min(workers, len(pieces)), max_size=len(pieces)),
            num_cpus=threads,
            num_gpus=needs.get("GPU"),
            batch_size=1,
        )
        drafts = {}
        for result in results.iter_rows():
            if result["error"]:
                raise InputError(result["error"])
            drafts[result["item"]] = result["draft"]
            advance(len(pieces[result["item"]].rows))
    return [drafts[number] for number in range(len(pieces))]


@contextmanager
def _connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # It matters if the address starts a cluster.
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot reach Ray at {address!r}: {error}") from None
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        yield
    except ray.exceptions.RayError as error:
        raise Error(f"Ray gave up: {error}") from None
    finally:
        ray.shutdown()


def _room_for_workers(needs: Mapping[str, int]) -> int:
    """A cluster with no CPUs at all is one that will grow on demand."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for kind, count in needs.items():
        most, noun = max(int(node.get(kind, 0)) for node in nodes), kind if count == 1 else f"{kind}s"
        if most < count and any(node.get("CPU") for node in nodes):
            raise InputError(f"no node has {count} {noun} for a worker: the largest has {most}")
    rooms = (min(int(node.get(kind, 0)) // count for kind, count in needs.items()) for node in nodes)
    return max(sum(rooms), 1)


class _Worker:
    """It sends a complaint back as a result, since Ray would wrap an exception in tracebacks."""

    def __init__(self, job: list[Any]) -> None:
        self._pieces, self._destination, self._settings = ray.get(job[0])

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(**self._settings)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        draft = complaint = ""
        try:
            draft = self._destination.draft(self._pieces[batch["item"][0]], self._predictor, lambda _: None)
        except Error as error:
            complaint = str(error)
        return {**batch, "draft": np.array([draft], object), "error": np.array([complaint], object)}
