"""All that the command prints passes through here, so that text from a model cannot steer the terminal."""

import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

UNLIMITED = 1 << 20


def printable(text: object) -> str:
    """The text on one line, with each control character spelt out as Python would."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: str = "") -> None:
    print(*map(printable, text.split("\n")), sep="\n")


def say_more(prose: str) -> None:
    """Show a piece of running text at once. It keeps its line breaks, tabs and invisible joiners."""
    kept = (c if c in "\n\t" or unicodedata.category(c) != "Cc" else printable(c) for c in prose)
    print(*kept, sep="", end="", flush=True)


def note(text: str) -> None:
    """Say something that is not part of the result."""
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> None:
    """The columns named in `numeric` are aligned to the right. In a pipe or a file, no row is wrapped."""
    columns = [
        Column(heading, justify="right", no_wrap=True)
        if heading in numeric
        else Column(heading, overflow="fold")
        for heading in headings
    ]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED)
    with console.capture() as capture:
        console.print(grid)
    print(*map(str.rstrip, capture.get().splitlines()), sep="\n")


@contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and nothing elsewhere. The function takes the steps done, and their total."""
    columns = TextColumn(activity), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
