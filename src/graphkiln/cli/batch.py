"""`graphkiln batch`"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Argument, Option

from graphkiln.cli.calls import load_or_compile, open_build
from graphkiln.cli.flags import Build, ModelName, Placement
from graphkiln.cli.terminal import note, printable, progress, say
from graphkiln.errors import InputError
from graphkiln.runtime.program import Program


def batch(
    model: ModelName,
    data: Annotated[str, Argument(metavar="INPUT", help="A Parquet file, or a folder of them.")],
    folder: Annotated[str, Argument(metavar="OUTPUT", help="A new or empty folder for the results.")],
    placement: Placement,
    feed: Annotated[
        list[str] | None,
        Option(metavar="INPUT=COLUMN,...", help="The columns for an input.", show_default="that of its name"),
    ] = None,
    fetch: Annotated[
        list[str] | None, Option(metavar="OUTPUT[=COLUMN]", help="An output to keep.", show_default="all")
    ] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="The most rows in one call.")] = 32,
    threads: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="How many threads to use.", show_default="all; 1 for a worker on Ray"
        ),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, auto or local.")
    ] = None,
) -> None:
    """Run a model over the rows of a Parquet data set, and keep their other columns."""
    from graphkiln.batch import Predictor
    from graphkiln.batch.parquet import Destination, ParquetSource

    source, destination = ParquetSource(data), Destination(folder)
    for file in source.skipped:
        note(f"Skipped {printable(file)}, which is not Parquet")
    graph, options = open_build(model, Build(**vars(placement), threads=threads))
    settings: dict[str, Any] = {
        "feed": {
            name: columns if columns in source.columns else columns.split(",")
            for name, columns in _pairs("--feed", feed).items()
        },
        "fetch": _pairs("--fetch", fetch) or None,
        "batch_size": batch_size,
    }
    if ray is None:
        predictor = Predictor(load_or_compile(model, graph, options), **settings)
        with destination, _counting(source.rows) as advance:
            destination.commit([destination.draft(p, predictor, advance) for p in source.pieces(source.rows)])
    else:
        from graphkiln.batch.cluster import drafts_from_ray

        if options.device is not None:
            raise InputError("Ray gives each worker its GPU, so --device cannot be used with --ray")
        settings |= {
            "model": Program(graph.serialized()),
            "precision": options.precision,
            "target": options.target,
        }
        with destination, _counting(source.rows) as advance:
            destination.commit(drafts_from_ray(ray, source, destination, settings, threads or 1, advance))
    say(f"Wrote {source.rows:,} rows to {printable(folder)}")


@contextmanager
def _counting(total: int) -> Iterator[Callable[[int], None]]:
    """A progress bar, and the function that adds rows to it."""
    done = 0

    def advance(rows: int) -> None:
        nonlocal done
        show(done := done + rows, total)

    with progress("Rows") as show:
        advance(0)
        yield advance


def _pairs(flag: str, words: Sequence[str] | None) -> dict[str, str]:
    pairs = [word.partition("=") for word in words or ()]
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise InputError(f"{flag} is given twice for the same name")
    return {name: column or name for name, _, column in pairs}
