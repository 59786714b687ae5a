"""`graphkiln cache`"""

from typing import Annotated

import typer

from graphkiln.cli.terminal import printable, say, table
from graphkiln.storage.cache import capacity, entries, folder


def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False) -> None:
    """Show where the cache of compiled models is and what it holds, or clear it."""
    found = entries()
    total = _megabytes(sum(entry.size for entry in found))
    if clear:
        for entry in found:
            entry.path.unlink(missing_ok=True)
        say(f"Removed {len(found)} entries, {total} MB, from {printable(folder())}")
        return
    say(f"{printable(folder())} holds {total} MB, of at most {_megabytes(capacity())} MB")
    sizes: dict[str, list[int]] = {}
    for entry in found:
        sizes.setdefault(entry.kind, []).append(entry.size)
    if sizes:
        rows = ((kind, len(each), _megabytes(sum(each))) for kind, each in sorted(sizes.items()))
        table(["kind", "entries", "MB"], rows, numeric=["entries", "MB"])


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f}"
