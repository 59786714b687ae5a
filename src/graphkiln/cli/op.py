"""`graphkiln op`"""

from collections.abc import Iterator
from typing import Annotated

import typer

from graphkiln.cli.terminal import say
from graphkiln.ir.module import Op


def op(
    _: Annotated[bool, typer.Option("--list", "-l", help="List them, which is the default.")] = False,
) -> None:
    """List the compiler's own operations, as `read` spells them."""
    say("\n".join(sorted({kind.__name__.lower() for kind in _concrete(Op)})))


def _concrete(family: type[Op]) -> Iterator[type[Op]]:
    """A base class counts only if it has both a type rule and a meaning of its own."""
    for kind in family.__subclasses__():
        if not kind.__subclasses__() or {"infer", "evaluate"} <= set(vars(kind)):
            yield kind
        yield from _concrete(kind)
